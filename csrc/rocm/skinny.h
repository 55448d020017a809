// What the skinny GEMMs share. Their Args name like things alike.
#pragma once

#include "../common/abi.h"
#include "../common/fp8.h"

constexpr int kBlock = 128;  // of FP8 numbers that share a scale

template <typename Args>
bool takes_scales(const Args& a) {
  return is_fp8(a.format) && (a.block_rows == 1 || a.block_rows == kBlock) &&
         (a.groups == 1 || a.groups == (a.k + kBlock - 1) / kBlock);
}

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

// The threads of a workgroup. A CDNA card has so many SIMDs that a short weight would leave some
// idle, so there they may grow.
template <int USUAL, int MOST>
struct Threads {
  static constexpr int kMost = kWave == 64 ? MOST : USUAL, kMostWaves = kMost / kWave;

  // The waves that take turns along k. If fewer were launched, there is no second turn.
  DEVICE int waves() { return kWave == 64 ? blockDim.x / kWave : kMostWaves; }

  // `useful` threads would cover k in one turn. If only so many workgroups are `resident` on a
  // unit, and more are due, they get half the threads: fewer then wait, and each adds up less.
  static int filling(const Card& card, int workgroups, int useful, int resident = 0) {
    constexpr int kPerUnit = 4 * 2 * 64;  // two waves on each SIMD
    int threads = USUAL;
    if (card.wave == 64) {
      while (threads < MOST && (int64_t)workgroups * threads < card.units * kPerUnit) threads *= 2;
    } else if (resident && workgroups > card.units * resident) {
      threads /= 2;
    }
    return useful < threads ? (useful + 63) / 64 * 64 : threads;  // whole waves, at either width
  }
};

// Sums N values over the wave. Each round halves the values that a lane is left with, so lane l
// ends with the total of value l / (kWave / N).
template <int N>
DEVICE float transposing_sum(float (&values)[N]) {
  UNROLL for (int half = N / 2; half > 0; half /= 2) {
    const int mask = half * (kWave / N);
    const bool upper = lane_id() & mask;
    UNROLL for (int i = 0; i < N / 2; ++i) {
      if (i >= half) continue;
      const float low = values[i], high = values[i + half];  // or clang picks among addresses
      values[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, mask);
    }
  }
  UNROLL for (int mask = kWave / N / 2; mask > 0; mask /= 2) {
    values[0] += shuffle_xor(values[0], mask);
  }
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
template <typename T, int WAVES, int ROWS, typename Args, int N>
DEVICE void store_sums(const Args& a, int first_row, float (&sums)[N]) {
  constexpr int kLanesPerSum = kWave / N;
  __shared__ float by_wave[WAVES][N];
  const float wave_sum = transposing_sum(sums);
  if (lane_id() % kLanesPerSum == 0) by_wave[wave_id()][lane_id() / kLanesPerSum] = wave_sum;
  __syncthreads();
  if (threadIdx.x >= N) return;
  const float sum = sum_over_waves(by_wave, threadIdx.x);
  store<T>(a, threadIdx.x / ROWS, first_row + threadIdx.x % ROWS, sum);
}

using MatrixThreads = Threads<256, 1024>;

// On matrix cores a workgroup takes 16 rows, and a wave `turn` columns at a time. On CDNA it takes
// 8 rows if two thirds of the units would otherwise get none.
template <typename Args>
int launch_matrix(void (*kernel)(Args), const Card& card, int turn, cudaStream_t stream,
                  const Args& a) {
  const bool is_short = card.wave == 64 && workgroups(a, 16) < card.units / 3;
  const int count = workgroups(a, is_short ? 8 : 16);
  const int threads = MatrixThreads::filling(card, count, (a.k + turn - 1) / turn * card.wave);
  return launch_early(kernel, count, threads, stream, a);
}

#if HAS_TILE

struct TileRows {
  int first, count;

  template <typename Args>
  METHOD explicit TileRows(const Args& a) {
    const int each = kWave == 64 && gridDim.x * 8 >= a.n ? 8 : 16;  // as `launch_matrix` chose
    first = blockIdx.x * each, count = min(each, a.n - first);
  }

  // Rows past the end repeat the last one, and are not stored.
  METHOD int at(int nth) const { return first + min(nth, count - 1); }
};

// Adds up the waves' sums for 16 tokens and their rows of the weight.
template <typename T, typename Args>
DEVICE void store_tile(const Args& a, const TileRows& rows, const tile::Sums& sums) {
  __shared__ float by_wave[MatrixThreads::kMostWaves][16 * 17];  // the odd pitch spreads the banks
  UNROLL for (int i = 0; i < tile::kRows; ++i) {
    UNROLL for (int e = 0; e < tile::kColumns; ++e) {
      by_wave[wave_id()][tile::row(i) * 17 + tile::column(e)] = sums.at[i][e];
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < a.tokens * 16; at += blockDim.x) {
    const int token = at / 16, nth = at % 16;
    const float sum = sum_over_waves(by_wave, token * 17 + nth);
    if (nth < rows.count) store<T>(a, token, rows.first + nth, sum);
  }
}

#endif
