// The 16-bit or FP8 experts of a few tokens, which are too few to share one, in two launches.
//
// In the first, a workgroup takes some rows of one route's gate and up projection. In the second,
// it takes the same rows of the down projections of all a token's routes, as if those lay side by
// side. So it also makes their weighted sum.
#include "gates.h"
#include "skinny.h"

// Mirrored in kernels/native/skinny_experts.py. Strides count numbers.
struct ExpertArgs {
  const uint16_t* x;           // with a gate [tokens, k], and else [tokens, top_k, k]
  const void* weight;          // [experts, n, k]
  const float* weight_scales;  // [experts, n / block_rows, groups], dense; null for 16 bits
  const int32_t* routes;       // [tokens, top_k]. An id past the last is another rank's expert.
  const float* shares;         // [tokens, top_k]
  uint16_t* out;               // with a gate [tokens, top_k, n / 2], and else [tokens, n]
  int64_t expert_stride, weight_stride;
  int32_t tokens, top_k, experts, n, k, block_rows, groups, gate, dtype, format;
  float limit, alpha, shift, up_limit;
};

namespace {

constexpr int kRows = 8, kRun = kRows / 2;  // a run in each half of the weight
constexpr int kMostRoutes = 64;
template <bool DOWN>
using ExpertThreads = Threads<DOWN ? 512 : 256, 512>;

DEVICE int row_at(const ExpertArgs& a, int nth) {
  const uint32_t half = (uint32_t)a.n / 2;
  return blockIdx.x * kRun % half + nth % kRun + nth / kRun * half;
}

// Adds one load of each row, times x and a share. `arrive` comes between the weights and x.
template <typename T, typename Number, typename Arrive>
DEVICE void add_turn(const ExpertArgs& a, int expert, int k, const uint16_t* from, float share,
                     float (&sums)[kRows], Arrive arrive) {
  constexpr bool kFp8 = sizeof(Number) == 1;
  const Number* matrix = (const Number*)a.weight + expert * a.expert_stride + k;
  const int blocks = a.block_rows == 1 ? a.n : (a.n + kBlock - 1) / kBlock;
  const int first_scale = expert * blocks * a.groups + min(k / kBlock, a.groups - 1);
  Chunk weights[kRows];
  float scales[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) {
    const int row = row_at(a, r), block = a.block_rows == 1 ? row : row / kBlock;
    weights[r] = load_once<4>(matrix + row * a.weight_stride);
    if (kFp8) scales[r] = *past(a.weight_scales, first_scale + block * a.groups);
  }
  arrive();
  if constexpr (kFp8) {
    const Chunk x[] = {load_chunk(from), load_chunk(from + kChunk)};
    float wide[2 * kChunk];
    UNROLL for (int e = 0; e < 2 * kChunk; ++e) {
      wide[e] = widen(T{}, element(x[e / kChunk], e % kChunk));
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      sums[r] += fp8_dot(weights[r], wide) * (scales[r] * share * kFp8Unit);
    }
  } else {
    const Chunk x = load_chunk(from);
    UNROLL for (int r = 0; r < kRows; ++r) {
      float sum = 0;
      UNROLL for (int w = 0; w < 4; ++w) sum = dot(T{}, weights[r].at[w], x.at[w], sum);
      sums[r] += sum * share;
    }
  }
}

template <typename T, typename Number, bool DOWN>
__global__ void __launch_bounds__(ExpertThreads<DOWN>::kMost) skinny_experts(const ExpertArgs a) {
  constexpr int kColumns = sizeof(Chunk) / sizeof(Number), kLanesPerSum = kWave / kRows;
  const int line = blockIdx.x / (a.n / kRows), stride = blockDim.x * kColumns;  // of `out`
  float sums[kRows] = {};
  if constexpr (DOWN) {
    __shared__ int experts[kMostRoutes];
    __shared__ float shares[kMostRoutes];
    if (const int route = line * a.top_k + threadIdx.x; threadIdx.x < a.top_k) {
      // The first launch has waited for these, but this unit's cache may be older.
      experts[threadIdx.x] = ((const volatile int32_t*)a.routes)[route];
      shares[threadIdx.x] = ((const volatile float*)a.shares)[route];
    }
    __syncthreads();
    const uint16_t* x = a.x + (int64_t)line * a.top_k * a.k;
    for (uint32_t at = threadIdx.x * kColumns; at < a.top_k * a.k; at += stride) {
      const int route = at / (uint32_t)a.k, expert = experts[route];
      if (expert >= a.experts) continue;
      add_turn<T, Number>(a, expert, at - route * a.k, x + at, shares[route], sums,
                          [] { wait_for_inputs(); });
    }
    wait_for_inputs();
  } else {
    wait_before_the_next_starts();  // so that it can load its experts' weights meanwhile
    const int expert = uniform(a.routes[line]);
    if (expert >= a.experts) return;
    const uint16_t* x = a.x + (int64_t)(line / a.top_k) * a.k;
    for (int k = threadIdx.x * kColumns; k < a.k; k += stride) {
      add_turn<T, Number>(a, expert, k, x + k, 1, sums, [] {});
    }
  }

  __shared__ float by_wave[ExpertThreads<DOWN>::kMostWaves][kRows];
  const float wave_sum = transposing_sum(sums);
  if (lane_id() % kLanesPerSum == 0) by_wave[wave_id()][lane_id() / kLanesPerSum] = wave_sum;
  __syncthreads();
  const int r = threadIdx.x;
  if (r >= (DOWN ? kRows : kRun)) return;
  const float sum = sum_over_waves(by_wave, r);
  a.out[(int64_t)line * (DOWN ? a.n : a.n / 2) + row_at(a, r)] =
      narrow(T{}, DOWN ? sum : gated(a, sum, sum_over_waves(by_wave, r + kRun)));
}

bool takes(const ExpertArgs& a) {
  const bool sizes = a.n > 0 && a.n % kRows == 0 && a.k > 0 && a.tokens > 0 &&
                     (a.k | a.weight_stride | a.expert_stride) % (2 * kChunk) == 0;
  const bool weight = a.weight_scales ? takes_scales(a) : a.format == a.dtype;
  return sizes && weight && a.top_k > 0 && a.top_k <= kMostRoutes && is_aligned(a.x) &&
         is_aligned(a.weight) && is_16_bit(a.dtype);
}

template <typename Number, bool DOWN>
int run(const ExpertArgs& a, cudaStream_t stream) {
  const auto kernel = a.dtype == kHalf ? skinny_experts<Half, Number, DOWN>
                                       : skinny_experts<BFloat16, Number, DOWN>;
  Card card;
  if (const int error = require_format(card, a.format)) return error;
  const int count = a.tokens * (DOWN ? 1 : a.top_k) * workgroups(a, kRows);
  const int useful = (DOWN ? a.top_k : 1) * a.k * sizeof(Number) / sizeof(Chunk);
  return launch_early(kernel, count, ExpertThreads<DOWN>::filling(card, count, useful), stream, a);
}

}  // namespace

// Without a gate, it must follow the launch with one.
EXPORT int vllm_rocm_skinny_experts(const ExpertArgs* a, cudaStream_t stream) {
  if (!takes(*a)) return kBadShape;
  if (a->weight_scales) return (a->gate ? run<uint8_t, false> : run<uint8_t, true>)(*a, stream);
  return (a->gate ? run<uint16_t, false> : run<uint16_t, true>)(*a, stream);
}
