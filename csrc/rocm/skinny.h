// What the skinny GEMMs share. Their Args name like things alike.
#pragma once

#include "../common/abi.h"

constexpr int kMatrixThreads = 256;
constexpr int kMatrixWaves = kMatrixThreads / kWave;

constexpr int kBlock = 128;  // of FP8 numbers that share a scale

template <typename Args>
bool takes_scales(const Args& a) {
  return is_fp8(a.format) && (a.block_rows == 1 || a.block_rows == kBlock) &&
         (a.groups == 1 || a.groups == (a.k + kBlock - 1) / kBlock);
}

// What a byte is worth beside the same byte in e4m3fn, as which it is widened.
DEVICE float byte_value(int32_t format) { return format == kFp8Fnuz ? 0.5f : 1.0f; }

inline bool small_fp8_reads(int32_t format) { return format == kFp8Fn || kReadsFnuz; }

DEVICE float small_fp8_unit(int32_t format) { return kSmallFp8 * byte_value(format); }

template <typename Args>
int workgroups(const Args& a, int rows) {
  return (a.n + rows - 1) / rows;
}

template <typename T, typename Args>
DEVICE void store(const Args& a, int token, int row, float sum) {
  if (token >= a.tokens || row >= a.n) return;
  if (a.bias) sum += widen(T{}, a.bias[row]);
  a.out[(int64_t)token * a.n + row] = narrow(T{}, sum);
}

// Whole waves, at either width.
inline int useful_threads(int chunks, int most) {
  return chunks < most ? (chunks + 63) / 64 * 64 : most;
}

// Sums N values over the wave. Each round halves the values that a lane is left with, so lane l
// ends with the total of value l / (kWave / N).
template <int N>
DEVICE float transposing_sum(float (&values)[N]) {
  int mask = kWave / 2;
  UNROLL for (int half = N / 2; half > 0; half /= 2, mask /= 2) {
    const bool upper = lane_id() & mask;
    UNROLL for (int i = 0; i < N / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? values[i + half] : values[i];
      values[i] = kept + shuffle_xor(upper ? values[i] : values[i + half], mask);
    }
  }
  UNROLL for (; mask > 0; mask /= 2) values[0] += shuffle_xor(values[0], mask);
  return values[0];
}

template <int WAVES, int N>
DEVICE float sum_over_waves(const float (&by_wave)[WAVES][N], int index) {
  float sum = 0;
  UNROLL for (int wave = 0; wave < WAVES; ++wave) {
    const float own = by_wave[wave][index];
    sum += wave * kWave < blockDim.x ? own : 0;
  }
  return sum;
}

// Adds up the threads' sums, which are [tokens, ROWS of the weight].
template <typename T, int THREADS, int ROWS, typename Args, int N>
DEVICE void store_sums(const Args& a, int first_row, float (&sums)[N]) {
  constexpr int kLanesPerSum = kWave / N;
  __shared__ float by_wave[THREADS / kWave][N];
  const float wave_sum = transposing_sum(sums);
  if (lane_id() % kLanesPerSum == 0) by_wave[wave_id()][lane_id() / kLanesPerSum] = wave_sum;
  __syncthreads();
  if (threadIdx.x >= N) return;
  const float sum = sum_over_waves(by_wave, threadIdx.x);
  store<T>(a, threadIdx.x / ROWS, first_row + threadIdx.x % ROWS, sum);
}

#if HAS_TILE

// Adds up the waves' sums for 16 tokens and 16 rows of the weight.
template <typename T, typename Args>
DEVICE void store_tile(const Args& a, int first_row, const tile::Sums& sums) {
  __shared__ float by_wave[kMatrixWaves][16][17];  // the odd pitch spreads tokens over banks
  UNROLL for (int i = 0; i < tile::kRows; ++i) {
    UNROLL for (int e = 0; e < tile::kColumns; ++e) {
      by_wave[wave_id()][tile::row(i)][tile::column(e)] = sums.at[i][e];
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < a.tokens * 16; at += kMatrixThreads) {
    float sum = 0;
    UNROLL for (int wave = 0; wave < kMatrixWaves; ++wave) sum += by_wave[wave][at / 16][at % 16];
    store<T>(a, at / 16, first_row + at % 16, sum);
  }
}

#endif
