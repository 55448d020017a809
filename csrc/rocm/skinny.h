// How the skinny GEMMs end. Their Args have `tokens`, `n`, `bias` and a dense `out`.
#pragma once

#include "../common/abi.h"

constexpr int kMatrixThreads = 256;
constexpr int kMatrixWaves = kMatrixThreads / kWave;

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
