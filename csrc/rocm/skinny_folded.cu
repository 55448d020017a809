// One token's GEMM with its neighbours folded in: the residual add and RMS norm before it, and
// SiLU times the up projection after it. Each would be a launch that takes longer than its work.
//
// A workgroup takes a few rows, with k spread over its threads. So it sees all of x, and finds the
// norm's divisor by itself. That is a factor of the whole sum, and so can wait until the end.
#include "skinny.h"

// Mirrored in kernels/native/skinny_folded.py. Strides count numbers.
struct FoldedArgs {
  const uint16_t* x;            // [k]
  const uint16_t* residual;     // [k], or null
  const uint16_t* norm_weight;  // [k]
  uint16_t* stream;             // [k]: takes x + residual
  const void* weight;           // [n, k]
  const float* weight_scales;   // [n / block_rows, groups], dense; null for a 16-bit weight
  const uint16_t* bias;         // [n], or null
  uint16_t* out;                // [n], or [n / 2] if gated
  int64_t weight_stride;
  int32_t n, k, block_rows, groups, gated, dtype, format;
  float eps, norm_offset;
};

namespace {

using FoldedThreads = Threads<256, 512>;
constexpr int kColumns = 16;  // of a thread, in one turn
constexpr int kLoads = 8;     // of weights, that a thread has in flight
constexpr int kResident = 3;  // caps the registers: workgroups a unit, or on AMD waves a SIMD

// Half of them lie in each half of the weight, so that a gate meets its up projection.
template <typename Number>
constexpr int kRows = kLoads / sizeof(Number);

// Eight columns of what makes the GEMM's input.
struct Input {
  Chunk x, residual, weights;
};

DEVICE Chunk load_input(const FoldedArgs& a, const uint16_t* from, int k) {
  return from && k < a.k ? load_chunk(from + k) : Chunk{};
}

// That input, but for the norm's divisor. Returns the sum of squares.
template <typename T>
DEVICE float prepare(const FoldedArgs& a, int k, Input in, float* numbers) {
  if (a.residual) {
    UNROLL for (int w = 0; w < 4; ++w) in.x.at[w] = add_pairs(T{}, in.x.at[w], in.residual.at[w]);
    if (blockIdx.x == 0 && k < a.k) *(Chunk*)(a.stream + k) = in.x;
  }
  float squares = 0;
  UNROLL for (int e = 0; e < kChunk; ++e) {
    const float x = widen(T{}, element(in.x, e));
    squares = fmaf(x, x, squares);
    numbers[e] = x * (widen(T{}, element(in.weights, e)) + a.norm_offset);
  }
  return squares;
}

template <typename T, typename Number>
__global__ void __launch_bounds__(FoldedThreads::kMost, kResident)
    skinny_folded(const FoldedArgs a) {
  constexpr bool kFp8 = sizeof(Number) == 1;
  constexpr int kOwnRows = kRows<Number>, kParts = sizeof(Number);
  constexpr int kRun = kOwnRows / 2;
  const auto first_row = [&](int r) -> int { return blockIdx.x * kRun + (r < kRun ? 0 : a.n / 2); };
  // A wave's loads of the weight lie side by side.
  const auto column = [](int start, int half) -> int {
    return start + (kFp8 ? threadIdx.x * 2 + half : half * blockDim.x + threadIdx.x) * kChunk;
  };

  float sums[kOwnRows] = {}, squares[1] = {};
  for (int start = 0; start < a.k; start += blockDim.x * kColumns) {
    Chunk weights[kOwnRows][kParts];
    float scales[kOwnRows];
    UNROLL for (int part = 0; part < kParts; ++part) {
      // Past the end, x is zero, and any numbers of the row will do.
      const int k = column(start, part) < a.k ? column(start, part) : 0;
      UNROLL for (int r = 0; r < kOwnRows; ++r) {
        const Number* run = (const Number*)a.weight + first_row(r) * a.weight_stride + k;
        weights[r][part] = load_once<4>(run + r % kRun * a.weight_stride);
        if constexpr (kFp8) {
          const int block = a.block_rows == 1 ? first_row(r) + r % kRun : first_row(r) / kBlock;
          scales[r] = *past(a.weight_scales, block * a.groups + min(k / kBlock, a.groups - 1));
        }
      }
    }
    Input inputs[2];  // the norm's weights come from memory, and the rest from a cache
    UNROLL for (int half = 0; half < 2; ++half) {
      inputs[half].weights = load_input(a, a.norm_weight, column(start, half));
    }
    if (start == 0) wait_for_inputs();

    UNROLL for (int half = 0; half < 2; ++half) {
      inputs[half].x = load_input(a, a.x, column(start, half));
      inputs[half].residual = load_input(a, a.residual, column(start, half));
    }
    float x[kColumns];
    UNROLL for (int half = 0; half < 2; ++half) {
      squares[0] += prepare<T>(a, column(start, half), inputs[half], x + half * kChunk);
    }
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      if constexpr (kFp8) {
        sums[r] += fp8_dot(weights[r][0], x) * scales[r];
      } else {
        float sum = 0;
        UNROLL for (int e = 0; e < kColumns; ++e) {
          sum = fmaf(widen(T{}, element(weights[r][e / kChunk], e % kChunk)), x[e], sum);
        }
        sums[r] += sum;
      }
    }
  }

  constexpr int kLanesPerSum = kWave / kOwnRows;
  __shared__ float by_wave[FoldedThreads::kMostWaves][kOwnRows + 1];  // the last: the squares
  const float wave_sum = transposing_sum(sums), wave_squares = transposing_sum(squares);
  if (lane_id() % kLanesPerSum == 0) by_wave[wave_id()][lane_id() / kLanesPerSum] = wave_sum;
  if (lane_id() == 0) by_wave[wave_id()][kOwnRows] = wave_squares;
  __syncthreads();

  const int r = threadIdx.x;
  if (r >= (a.gated ? kRun : kOwnRows)) return;
  const float unit = kFp8 ? kFp8Unit : 1;
  const float factor = unit * rsqrtf(sum_over_waves(by_wave, kOwnRows) / a.k + a.eps);
  const auto result = [&](int own) {
    const float bias = a.bias ? widen(T{}, a.bias[first_row(own) + own % kRun]) : 0;
    return fmaf(sum_over_waves(by_wave, own), factor, bias);
  };
  const float y = result(r);
  a.out[first_row(r) + r % kRun] = narrow(T{}, a.gated ? y / (1 + expf(-y)) * result(r + kRun) : y);
}

bool takes(const FoldedArgs& a) {
  const bool sizes = a.n > 0 && a.n % kLoads == 0 && a.k > 0 &&
                     (a.k | a.weight_stride) % kColumns == 0;
  const bool aligned = is_aligned(a.x) && is_aligned(a.residual) && is_aligned(a.norm_weight) &&
                       is_aligned(a.stream) && is_aligned(a.weight);
  const bool stream = !a.residual || (a.stream && a.stream != a.residual && a.stream != a.x);
  const bool weight = a.weight_scales ? takes_scales(a) : a.format == a.dtype;
  return sizes && aligned && stream && weight && a.norm_weight && is_16_bit(a.dtype);
}

template <typename Number>
int run(const FoldedArgs& a, cudaStream_t stream) {
  const auto kernel =
      a.dtype == kHalf ? skinny_folded<Half, Number> : skinny_folded<BFloat16, Number>;
  Card card;
  if (const int error = require_format(card, a.format)) return error;
  const int count = workgroups(a, kRows<Number>);
  const int resident = sizeof(Number) == 1 ? kResident : 0;  // an FP8 row gives each thread little
  const int threads = FoldedThreads::filling(card, count, a.k / kColumns, resident);
  return launch_early(kernel, count, threads, stream, a);
}

}  // namespace

EXPORT int vllm_rocm_skinny_folded(const FoldedArgs* a, cudaStream_t stream) {
  if (!takes(*a)) return kBadShape;
  return a->weight_scales ? run<uint8_t>(*a, stream) : run<uint16_t>(*a, stream);
}
