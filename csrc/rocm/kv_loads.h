// Loads keys and values from the paged cache straight into the operands of tile.h. A cache's
// Number is uint16_t for the model's own type T, or uint8_t for FP8, which is widened to T.
#pragma once

#include "../common/fp8.h"
#include "../common/tile.h"
#include "slices.h"

#if HAS_TILE

// A wave's turn covers tile::kDepth tokens, in runs of 16. Runs are aligned, so each lies in one
// block.
constexpr int kRuns = tile::kDepth / 16;

struct Blocks {
  int32_t at[kRuns];
};

// The tokens [first, end) of one sequence and one KV head.
template <typename Number>
struct PagedKeys {
  const Number* keys;  // at this KV head of block 0, and at the wave's slice
  const int32_t* table;
  int64_t block_stride;
  int block_bits, first, end;

  __device__ __forceinline__ Blocks blocks_at(int start) const {
    Blocks blocks;
    UNROLL for (int r = 0; r < kRuns; ++r) {
      blocks.at[r] = table[min(start + 16 * r, end - 1) >> block_bits];
    }
    return blocks;
  }
};

// Where the keys of a turn are. In place of a token outside the range, it gives one inside: unused
// places may hold NaN, which even a weight of zero would spread.
template <typename Number, int SIZE>
struct Turn {
  const Number* runs[kRuns];
  int lowest[kRuns], highest[kRuns];

  __device__ __forceinline__ Turn(const PagedKeys<Number>& cache, int start, Blocks blocks) {
    UNROLL for (int r = 0; r < kRuns; ++r) {
      const int base = min(start + 16 * r, (cache.end - 1) & ~15);
      const int offset = base & ((1 << cache.block_bits) - 1);
      runs[r] = cache.keys + uniform(blocks.at[r]) * cache.block_stride + offset * SIZE;
      lowest[r] = cache.first - base, highest[r] = cache.end - 1 - base;
    }
  }

  __device__ __forceinline__ const Number* token(int run, int nth, int dimension) const {
    return past(runs[run], min(max(nth, lowest[run]), highest[run]) * SIZE + dimension);
  }

  __device__ __forceinline__ void prefetch_all(int64_t values_offset) const {
    constexpr int kLine = 128 / sizeof(Number);
    UNROLL for (const Number* run : runs) {
      for (int at = lane_id() * kLine; at < 16 * SIZE; at += kWave * kLine) {
        prefetch(run + at), prefetch(run + values_offset + at);
      }
    }
  }
};

// A row is a token, and k counts dimensions. A load of FP8 serves two steps along k.
template <typename T, typename Number, int SIZE>
struct Keys {
  static constexpr int kPerLoad = sizeof(Chunk) / sizeof(Number), kStepsPerLoad = kPerLoad / kChunk;
  static constexpr int kLoads = Slices<SIZE>::kSize / tile::kDepth / kStepsPerLoad;
  tile::Operand at[kRuns][kLoads];

  template <typename Tokens>  // a Turn, or another with its `token`
  __device__ __forceinline__ explicit Keys(const Tokens& turn) {
    UNROLL for (int r = 0; r < kRuns; ++r) {
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        const Number* key = turn.token(r, tile::row(i), dimension(0));
        UNROLL for (int l = 0; l < kLoads; ++l) {
          at[r][l].rows[i] = load_once<4>(key + l * tile::kGroups * kPerLoad);
        }
      }
    }
  }

  __device__ __forceinline__ tile::Operand operand(int run, int step) const {
    tile::Operand y = at[run][step / kStepsPerLoad];
    if constexpr (sizeof(Number) == 1) {
      UNROLL for (Chunk& row : y.rows) row = widen_fp8_half<T>(row, step % 2);
    }
    return y;
  }

  __device__ __forceinline__ bool any_loses_nan() const {
    bool found = false;
    UNROLL for (int r = 0; r < kRuns; ++r) {
      UNROLL for (const Chunk& row : at[r][0].rows) found |= loses_nan(row);
    }
    return found;
  }

  // Where this lane's chunk of a step begins.
  DEVICE int dimension(int step) {
    const int load = step / kStepsPerLoad * tile::kGroups + tile::group();
    return load * kPerLoad + step % kStepsPerLoad * kChunk;
  }
};

// A row is a dimension, and k counts tokens. A lane loads whole vectors of the eight tokens whose
// scores it holds, and regroups them, so the cache needs no transposed layout.
template <typename T, typename Number, int SIZE>
struct Values {
  static constexpr int kPerLane = Slices<SIZE>::kSize / tile::kRowLanes;
  static constexpr int kPerWord = 4 / sizeof(Number);
  static constexpr int kVector = kPerLane < 4 * kPerWord ? kPerLane : 4 * kPerWord;
  static constexpr int kLoads = kPerLane / kVector;
  Words<kVector / kPerWord> at[kChunk][kLoads];

  __device__ __forceinline__ Values(Turn<Number, SIZE> turn, int64_t values_offset) {
    UNROLL for (const Number*& run : turn.runs) run += values_offset;
    UNROLL for (int n = 0; n < kChunk; ++n) {
      const int nth = tile::column(n % tile::kColumns);
      const Number* value = turn.token(n / tile::kColumns, nth, tile::row(0) * kVector);
      UNROLL for (int l = 0; l < kLoads; ++l) {
        at[n][l] = load_once<kVector / kPerWord>(value + l * tile::kRowLanes * kVector);
      }
    }
  }

  // Tile t of the slice, which has one for every 16 dimensions.
  __device__ __forceinline__ tile::Operand operand(int t) const {
    tile::Operand y;
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const int nth = t * tile::kRows + i, l = nth / kVector;
      const int word = nth % kVector / kPerWord, place = nth % kPerWord;
      UNROLL for (int w = 0; w < 4; ++w) {
        const uint32_t even = at[2 * w][l].at[word], odd = at[2 * w + 1][l].at[word];
        y.rows[i].at[w] = sizeof(Number) == 1 ? fp8_pair(T{}, even, odd, place)
                                              : interleave(even, odd, place);
      }
    }
    return y;
  }

  // The dimension in a row of that tile.
  DEVICE int dimension(int t, int row) {
    const int nth = t * tile::kRows + row / tile::kRowLanes;
    return (nth / kVector * tile::kRowLanes + row % tile::kRowLanes) * kVector + nth % kVector;
  }
};

#endif
