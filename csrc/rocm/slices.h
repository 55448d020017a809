// The keys and values of a turn fit in a wave's registers up to 128 dimensions. A wider head is cut
// into slices, and a team of neighbouring waves takes the same tokens, one wave for each slice.
// They meet only to add up their scores.
#pragma once

#include "../common/tile.h"

template <int SIZE>
struct Slices {
  static constexpr int kSize = SIZE < 128 ? SIZE : 128, kCount = SIZE / kSize;
};

// A wave's scores of one turn, in the LDS.
template <int ROWS>
struct SliceScores {
  Chunk at[ROWS][kChunk / 4][kWave];
};

// Each wave brings the scores of its slice, and gets those of the whole head. All waves of the
// workgroup must come, and `by_wave` is free again afterwards.
template <int SLICES, int RUNS, int ROWS>
DEVICE void add_over_team(tile::Sums (&scores)[RUNS], SliceScores<ROWS>* by_wave) {
  const auto own = [&](int i, int n) -> float& {
    return scores[n / tile::kColumns].at[i][n % tile::kColumns];
  };
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (int c = 0; c < kChunk / 4; ++c) {
      Chunk four;
      UNROLL for (int e = 0; e < 4; ++e) four.at[e] = __float_as_uint(own(i, 4 * c + e));
      by_wave[wave_id()].at[i][c][lane_id()] = four;
    }
  }
  __syncthreads();
  UNROLL for (int other = 1; other < SLICES; ++other) {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int c = 0; c < kChunk / 4; ++c) {
        const Chunk four = by_wave[wave_id() ^ other].at[i][c][lane_id()];
        UNROLL for (int e = 0; e < 4; ++e) own(i, 4 * c + e) += __uint_as_float(four.at[e]);
      }
    }
  }
  __syncthreads();
}
