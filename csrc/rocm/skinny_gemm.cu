// out = x * weight^T + bias for a few tokens, where reading the weights is all the work.
#include "skinny.h"

// Mirrored in kernels/native/skinny_gemm.py. Strides count numbers.
struct GemmArgs {
  const uint16_t* x;       // [tokens, k]
  const uint16_t* weight;  // [n, k]
  const uint16_t* bias;    // [n], or null
  uint16_t* out;           // [tokens, n], dense
  int64_t x_stride, weight_stride;
  int32_t tokens, n, k, dtype;
};

namespace {

// Rows and tokens past the end repeat the last one, and are not stored.
DEVICE const uint16_t* weight_row(const GemmArgs& a, int row) {
  return a.weight + min(row, a.n - 1) * a.weight_stride;
}

DEVICE const uint16_t* x_row(const GemmArgs& a, int token) {
  return a.x + min(token, a.tokens - 1) * a.x_stride;
}

// Streaming: a workgroup takes a few rows, with k spread over its threads.

// More tokens share the work on x among more rows, and the final sum among fewer threads.
template <int TOKENS>
constexpr int kStreamRows = TOKENS == 4 ? 8 : 4;
template <int TOKENS>
using StreamThreads = Threads<TOKENS == 4 ? 64 : 256, 512>;

template <typename T, int TOKENS>
__global__ void __launch_bounds__(StreamThreads<TOKENS>::kMost) skinny_stream(const GemmArgs a) {
  constexpr int kRows = kStreamRows<TOKENS>, kSums = TOKENS * kRows;
  const int first_row = blockIdx.x * kRows, stride = blockDim.x * kChunk;
  struct Turn {
    Chunk weights[kRows], x[TOKENS];
  } next;
  const auto load_weights = [&](int k) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      next.weights[r] = load_once<4>(weight_row(a, first_row + r) + k);
    }
  };
  const auto load_x = [&](int k) {
    UNROLL for (int token = 0; token < TOKENS; ++token) {
      next.x[token] = load_chunk(x_row(a, token) + k);
    }
  };

  float sums[kSums] = {};
  int k = threadIdx.x * kChunk;
  if (k < a.k) load_weights(k);
  wait_for_inputs();
  if (k < a.k) load_x(k);
  for (; k < a.k; k += stride) {
    const Turn turn = next;
    if (k + stride < a.k) load_weights(k + stride), load_x(k + stride);
    UNROLL for (int w = 0; w < 4; ++w) {
      UNROLL for (int at = 0; at < kSums; ++at) {
        sums[at] = dot(T{}, turn.weights[at % kRows].at[w], turn.x[at / kRows].at[w], sums[at]);
      }
    }
  }
  store_sums<T, StreamThreads<TOKENS>::kMostWaves, kRows>(a, first_row, sums);
}

// On matrix cores: k is spread over a workgroup's waves.

// The columns of a wave's turn. CDNA needs the most loads in flight.
__host__ __device__ constexpr int matrix_turn(int wave) { return wave == 64 ? 128 : 64; }

template <typename T>
__global__ void __launch_bounds__(MatrixThreads::kMost) skinny_matrix(const GemmArgs a) {
#if HAS_TILE
  constexpr int kTurn = matrix_turn(kWave), kSteps = kTurn / tile::kDepth;
  const int stride = blockDim.x / kWave * kTurn;
  const TileRows rows(a);
  struct Turn {
    tile::Operand weights[kSteps], x[kSteps];
  } next;
  const auto load = [&](int start, bool weights, bool x) {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int k = start + step * tile::kDepth + tile::group() * kChunk;
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        const uint16_t* row = a.weight + rows.at(tile::row(i)) * a.weight_stride;
        if (weights) next.weights[step].rows[i] = k < a.k ? load_once<4>(row + k) : Chunk{};
        const bool real = k < a.k && tile::row(i) < a.tokens;
        if (x) next.x[step].rows[i] = real ? load_chunk(x_row(a, tile::row(i)) + k) : Chunk{};
      }
    }
  };

  tile::Sums sums = {};
  int start = uniform(wave_id()) * kTurn;  // matrix instructions need the whole wave
  load(start, true, false);
  wait_for_inputs();
  for (load(start, false, true); start < a.k; start += stride) {
    const Turn turn = next;
    load(start + stride, true, true);
    UNROLL for (int step = 0; step < kSteps; ++step) {
      tile::multiply<T>(sums, turn.x[step], turn.weights[step]);
    }
  }
  store_tile<T>(a, rows, sums);
#endif
}

bool takes(const GemmArgs& a, int max_tokens) {
  const bool whole_chunks = (a.k | a.x_stride | a.weight_stride) % kChunk == 0;
  return a.tokens >= 1 && a.tokens <= max_tokens && a.n > 0 && a.k > 0 && whole_chunks &&
         is_aligned(a.x) && is_aligned(a.weight) && is_16_bit(a.dtype);
}

template <int TOKENS>
int launch_stream(const GemmArgs& a, cudaStream_t stream) {
  const auto kernel =
      a.dtype == kHalf ? skinny_stream<Half, TOKENS> : skinny_stream<BFloat16, TOKENS>;
  Card card;
  if (const int error = current_card(card)) return error;
  const int count = workgroups(a, kStreamRows<TOKENS>);
  const int threads = StreamThreads<TOKENS>::filling(card, count, a.k / kChunk);
  return launch_early(kernel, count, threads, stream, a);
}

}  // namespace

EXPORT int vllm_rocm_skinny_stream(const GemmArgs* a, cudaStream_t stream) {
  if (!takes(*a, 4)) return kBadShape;
  if (a->tokens == 1) return launch_stream<1>(*a, stream);
  return a->tokens == 2 ? launch_stream<2>(*a, stream) : launch_stream<4>(*a, stream);
}

EXPORT int vllm_rocm_skinny_matrix(const GemmArgs* a, cudaStream_t stream) {
  if (!takes(*a, 16)) return kBadShape;
  Card card;
  if (const int error = require_tile(card, a->dtype)) return error;
  const auto kernel = a->dtype == kHalf ? skinny_matrix<Half> : skinny_matrix<BFloat16>;
  return launch_matrix(kernel, card, matrix_turn(card.wave), stream, *a);
}
