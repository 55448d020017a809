// Loads keys and values from the paged cache straight into the operands of tile.h.
#pragma once

#include "../common/tile.h"

#if HAS_TILE

// A wave's turn covers tile::kDepth tokens, in runs of 16. Runs are aligned, so each lies in one
// block.
constexpr int kRuns = tile::kDepth / 16;

struct Blocks {
  int32_t at[kRuns];
};

// The tokens [first, end) of one sequence and one KV head.
struct PagedKeys {
  const uint16_t* keys;  // at this KV head of block 0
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
template <int SIZE>
struct Turn {
  const uint16_t* runs[kRuns];
  int lowest[kRuns], highest[kRuns];

  __device__ __forceinline__ Turn(const PagedKeys& cache, int start, const Blocks& blocks) {
    UNROLL for (int r = 0; r < kRuns; ++r) {
      const int base = min(start + 16 * r, (cache.end - 1) & ~15);
      const int offset = base & ((1 << cache.block_bits) - 1);
      runs[r] = cache.keys + blocks.at[r] * cache.block_stride + offset * SIZE;
      lowest[r] = cache.first - base, highest[r] = cache.end - 1 - base;
    }
  }

  __device__ __forceinline__ const uint16_t* token(int run, int nth) const {
    return runs[run] + min(max(nth, lowest[run]), highest[run]) * SIZE;
  }
};

// A row is a token, and k counts dimensions.
template <int SIZE>
struct Keys {
  tile::Operand at[kRuns][SIZE / tile::kDepth];

  __device__ __forceinline__ explicit Keys(const Turn<SIZE>& turn) {
    UNROLL for (int r = 0; r < kRuns; ++r) {
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        const uint16_t* key = turn.token(r, tile::row(i)) + tile::group() * kChunk;
        UNROLL for (int d = 0; d < SIZE / tile::kDepth; ++d) {
          at[r][d].rows[i] = load_once<4>(key + d * tile::kDepth);
        }
      }
    }
  }
};

// A row is a dimension, and k counts tokens. A lane loads whole vectors of the eight tokens whose
// scores it holds, and regroups them, so the cache needs no transposed layout.
template <int SIZE>
struct Values {
  static constexpr int kPerLane = SIZE / tile::kRowLanes;
  static constexpr int kVector = kPerLane < kChunk ? kPerLane : kChunk;
  static constexpr int kLoads = kPerLane / kVector;
  Words<kVector / 2> at[kChunk][kLoads];

  __device__ __forceinline__ Values(const Turn<SIZE>& turn, int64_t values_offset) {
    UNROLL for (int n = 0; n < kChunk; ++n) {
      const uint16_t* key = turn.token(n / tile::kColumns, tile::column(n % tile::kColumns));
      const uint16_t* value = key + values_offset + tile::row(0) * kVector;
      UNROLL for (int l = 0; l < kLoads; ++l) {
        at[n][l] = load_once<kVector / 2>(value + l * tile::kRowLanes * kVector);
      }
    }
  }

  // Tile t of the SIZE / 16.
  __device__ __forceinline__ tile::Operand operand(int t) const {
    tile::Operand y;
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const int nth = t * tile::kRows + i, l = nth / kVector, word = nth % kVector / 2;
      UNROLL for (int w = 0; w < 4; ++w) {
        y.rows[i].at[w] = interleave(at[2 * w][l].at[word], at[2 * w + 1][l].at[word], nth % 2);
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
