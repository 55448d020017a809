// The skinny GEMMs for an FP8 weight. x is FP8 too, or has 16 bits.
#include "skinny.h"

// Mirrored in kernels/native/skinny_fp8.py. Strides count numbers.
struct Fp8GemmArgs {
  const void* x;               // [tokens, k]
  const float* x_scales;       // [groups, tokens], or null for a 16-bit x
  const uint8_t* weight;       // [n, k]
  const float* weight_scales;  // [n / block_rows, groups], dense
  const uint16_t* bias;        // [n], or null
  uint16_t* out;               // [tokens, n], dense
  int64_t x_stride, x_scales_stride, weight_stride;
  int32_t tokens, n, k, block_rows, groups, dtype, format;
};

namespace {

constexpr int kPerChunk = 16;

// Streaming, for one token: a workgroup takes a few rows, with k spread over its threads.

constexpr int kStreamRows = 4;
using StreamThreads = Threads<256, 512>;
constexpr int kStreamResident = 4;  // caps the registers, so that enough loads are in flight

// X_BYTES is the size of a number of x.
template <typename T, int X_BYTES>
__global__ void __launch_bounds__(StreamThreads::kMost, kStreamResident)
    skinny_fp8_stream(const Fp8GemmArgs a) {
  const int first_row = blockIdx.x * kStreamRows;
  float sums[kStreamRows] = {};
  for (int k = threadIdx.x * kPerChunk; k < a.k; k += blockDim.x * kPerChunk) {
    const int group = min(k / kBlock, a.groups - 1);
    Chunk weights[kStreamRows], x[X_BYTES];
    float scales[kStreamRows];
    UNROLL for (int r = 0; r < kStreamRows; ++r) {
      weights[r] = load_once<4>(a.weight + min(first_row + r, a.n - 1) * a.weight_stride + k);
    }
    const int first_scale = a.block_rows == 1 ? first_row : first_row / kBlock;
    scales[0] = a.weight_scales[first_scale * a.groups + group];
    UNROLL for (int r = 1; r < kStreamRows; ++r) {
      const int row = min(first_row + r, a.n - 1);
      scales[r] = a.block_rows == 1 ? a.weight_scales[row * a.groups + group] : 0;
    }
    if (k == threadIdx.x * kPerChunk) wait_for_inputs();
    UNROLL for (int part = 0; part < X_BYTES; ++part) {
      x[part] = load_chunk((const char*)a.x + k * X_BYTES + part * sizeof(Chunk));
    }
    float x_scale = kFp8Unit;
    if (X_BYTES == 1) x_scale *= a.x_scales[group * a.x_scales_stride] * kFp8Unit;
    if (X_BYTES == 1 && loses_nan(x[0])) x_scale = __builtin_nanf("");

    float numbers[kPerChunk];
    UNROLL for (int e = 0; e < kPerChunk; ++e) {
      const uint16_t wide = element(x[e / kChunk % X_BYTES], e % kChunk);
      numbers[e] = X_BYTES == 1 ? fp8_number(x[0], e) : widen(T{}, wide);
    }
    UNROLL for (int r = 0; r < kStreamRows; ++r) {
      const float scale = a.block_rows == 1 ? scales[r] : scales[0];
      sums[r] = fmaf(fp8_dot(weights[r], numbers), scale * x_scale, sums[r]);
    }
  }
  store_sums<T, StreamThreads::kMostWaves, kStreamRows>(a, first_row, sums);
}

// On matrix cores: a workgroup's waves take turns at the 128 columns that share a scale. Beside a
// 16-bit x, the weight is widened first.

#if HAS_TILE

template <typename T, int X_BYTES>
DEVICE void multiply_rows(const Fp8GemmArgs& a) {
  constexpr int kSteps = kBlock / (tile::kGroups * kPerChunk);
  const int stride = MatrixThreads::waves() * kBlock, row_bits = __ffs(a.block_rows) - 1;
  const TileRows rows(a);
  const auto column = [](int start, int step) {
    return start + (step * tile::kGroups + tile::group()) * kPerChunk;
  };
  // Only the weights are fetched a turn ahead. More would take registers, and so whole waves.
  struct Weights {
    tile::Operand at[kSteps];
  } next;
  const auto load = [&](int start) {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int k = column(start, step);
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        const uint8_t* row = a.weight + rows.at(tile::row(i)) * a.weight_stride;
        next.at[step].rows[i] = k < a.k ? load_once<4>(row + k) : Chunk{};
      }
    }
  };
  const auto x_at = [&](int k, int part) {
    tile::Operand x;
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const char* from = (const char*)a.x + (tile::row(i) * a.x_stride + k) * X_BYTES;
      x.rows[i] = k < a.k && tile::row(i) < a.tokens ? load_chunk((Chunk*)from + part) : Chunk{};
    }
    return x;
  };

  tile::Sums total = {};
  int start = uniform(wave_id()) * kBlock;
  load(start);
  wait_for_inputs();
  for (; start < a.k; start += stride) {
    const Weights weights = next;
    const int group = min(start / kBlock, a.groups - 1);
    tile::Operand x[kSteps][X_BYTES];
    float x_scales[tile::kRows], weight_scales[tile::kColumns];
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int part = 0; part < X_BYTES; ++part) {
        x[step][part] = x_at(column(start, step), part);
      }
    }
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const int token = min(tile::row(i), a.tokens - 1);
      const float* scale = a.x_scales + group * a.x_scales_stride + token;
      x_scales[i] = X_BYTES == 1 ? *scale : 1;
    }
    UNROLL for (int e = 0; e < tile::kColumns; ++e) {
      const int block = rows.at(tile::column(e)) >> row_bits;
      weight_scales[e] = *past(a.weight_scales + group, block * a.groups);
    }
    load(start + stride);

    tile::Sums sums = {};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      if constexpr (X_BYTES == 2) {
        UNROLL for (int part = 0; part < 2; ++part) {
          tile::Operand wide = weights.at[step];
          UNROLL for (Chunk& row : wide.rows) row = widen_fp8_half<T>(row, part);
          tile::multiply<T>(sums, x[step][part], wide);
        }
      } else {
#if HAS_FP8_TILE
        tile::multiply_fp8(sums, x[step][0], weights.at[step]);
#endif
      }
    }
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      UNROLL for (int e = 0; e < tile::kColumns; ++e) {
        total.at[i][e] = fmaf(sums.at[i][e], x_scales[i] * weight_scales[e], total.at[i][e]);
      }
    }
  }
  store_tile<T>(a, rows, total);
}

#endif

constexpr int kMatrixResident = 3;  // caps the registers, as `kStreamResident` does

template <typename T>
__global__ void __launch_bounds__(MatrixThreads::kMost, kMatrixResident)
    skinny_fp8(const Fp8GemmArgs a) {
#if HAS_FP8_TILE
  multiply_rows<T, 1>(a);
#endif
}

template <typename T>
__global__ void __launch_bounds__(MatrixThreads::kMost) skinny_widening(const Fp8GemmArgs a) {
#if HAS_TILE
  multiply_rows<T, 2>(a);
#endif
}

bool takes(const Fp8GemmArgs& a, int max_tokens) {
  const bool whole_chunks = (a.k | a.x_stride | a.weight_stride) % kPerChunk == 0;
  const bool sizes = a.tokens >= 1 && a.tokens <= max_tokens && a.n > 0 && a.k > 0;
  return sizes && whole_chunks && takes_scales(a) && is_aligned(a.x) && is_aligned(a.weight) &&
         is_16_bit(a.dtype);
}

template <typename T>
auto stream_for(const Fp8GemmArgs& a) {
  return a.x_scales ? skinny_fp8_stream<T, 1> : skinny_fp8_stream<T, 2>;
}

template <typename T>
auto matrix_for(const Fp8GemmArgs& a) {
  return a.x_scales ? skinny_fp8<T> : skinny_widening<T>;
}

}  // namespace

EXPORT int vllm_rocm_skinny_fp8_stream(const Fp8GemmArgs* a, cudaStream_t stream) {
  if (!takes(*a, 1)) return kBadShape;
  Card card;
  if (const int error = require_format(card, a->format)) return error;
  const auto kernel = a->dtype == kHalf ? stream_for<Half>(*a) : stream_for<BFloat16>(*a);
  const int count = workgroups(*a, kStreamRows);
  const int threads = StreamThreads::filling(card, count, a->k / kPerChunk, kStreamResident);
  return launch_early(kernel, count, threads, stream, *a);
}

EXPORT int vllm_rocm_skinny_fp8_matrix(const Fp8GemmArgs* a, cudaStream_t stream) {
  if (!takes(*a, 16)) return kBadShape;
  Card card;
  if (const int error = require_tile(card, a->format)) return error;
  if (a->x_scales && !card.has_fp8_tile) return kNoFp8Tile;
  const auto kernel = a->dtype == kHalf ? matrix_for<Half>(*a) : matrix_for<BFloat16>(*a);
  return launch_matrix(kernel, card, kBlock, stream, *a);
}
