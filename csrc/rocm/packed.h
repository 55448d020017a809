// What the kernels for packed weights share. kernels/encodings/packed.py describes the layout.
//
// Integers are widened with an offset, and FP8 without its scale. A group's sum is put right
// afterwards, in float32, so no weight is ever rounded. FP4 times its scale fits 16 bits as it is.
#pragma once

#include "../common/abi.h"
#include "../common/codes.h"
#include "gates.h"

// All mirrored in kernels/native/packed.py.
enum Code : int32_t { kInt4, kInt8, kFp4, kFp8 };

// For experts, the weight's tensors and the bias are stacks, and a token is a (token, expert) pair.
struct PackedArgs {
  const uint16_t* x;            // [tokens / pairs_per_row, k]
  const uint16_t* residual;     // [k], or null
  const uint16_t* norm_weight;  // [k], or null
  uint16_t* stream;             // [k]: takes x + residual
  const Chunk* codes;           // [slabs, plane_rows, 4]
  const uint32_t* scales;       // [blocks, plane_rows, 1 or 2]
  const uint32_t* zeros;        // [blocks, plane_rows], or null
  const float* factors;         // [n]
  const uint16_t* bias;         // [n], or null
  const int32_t* routes;        // null, or each pair's expert, or tiles: (expert, first, end)
  const int32_t* order;         // of the pairs, with tiles
  uint16_t* out;                // [tokens, n], or [tokens, n / 2] with a gate
  int64_t x_stride;
  int32_t tokens, tiles, pairs_per_row, experts, n, k, plane_rows, code, group, gate, dtype, format;
  float eps, norm_offset, limit, alpha, shift, up_limit;
};

constexpr int kBlock = 128, kSteps = 4, kParts = 4;  // a lane's part of a step is 8 columns

static __host__ __device__ inline int blocks_of(const PackedArgs& a) {
  return (a.k + kBlock - 1) / kBlock;
}

// One matrix.
struct Planes {
  const Chunk* codes;
  const uint32_t *scales, *zeros;
  int first_row;  // of its factors and its bias
};

// A lane's part of one block of one row.
template <typename T, Code CODE, int GROUP>
struct Piece {
  using Type = T;
  static constexpr bool kIsFp4 = CODE == kFp4, kHasZeros = CODE == kInt4 || CODE == kInt8;
  static constexpr int kSlabs = CODE == kInt4 || kIsFp4 ? 1 : 2;
  static constexpr int kScaleWords = GROUP == (kIsFp4 ? 32 : kBlock) ? 1 : 2;
  // The runs of steps whose sums are scaled together.
  static constexpr int kRuns = kIsFp4 ? 1 : kBlock / GROUP, kRunSteps = kSteps / kRuns;
  static constexpr float kUnit = kIsFp4 ? kFp4Unit : 1;  // is left to the row's factor
  static constexpr int kLdsBytes = kIsFp4 ? 256 * sizeof(Chunk) : 0;  // at most, for `prepare`

  Chunk codes[kSlabs];
  Words<kScaleWords> scales;
  uint32_t zeros;

  DEVICE void prepare() {
    if constexpr (kIsFp4) prepare_fp4(T{});
  }

  DEVICE Planes planes_of(const PackedArgs& a, int expert) {
    const int64_t before = (int64_t)expert * blocks_of(a) * a.plane_rows;
    return {a.codes + before * kSlabs * kParts, a.scales + before * kScaleWords, a.zeros + before,
            expert * a.n};
  }

  // `block` is the same for the whole wave.
  template <bool ONCE = true>
  METHOD void load(const PackedArgs& a, const Planes& from, int block, int row, int part) {
    const int at = block * a.plane_rows + row;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const int in_slabs = (block * kSlabs + slab) * a.plane_rows + row;
      const Chunk* own = past(from.codes, in_slabs * kParts + part);
      codes[slab] = ONCE ? load_once<4>(own) : *own;
    }
    scales = *past((const Words<kScaleWords>*)from.scales, at);
    if constexpr (kHasZeros && GROUP < kBlock) {
      zeros = a.zeros ? *past(from.zeros, at) : CODE == kInt4 ? 0x08080808 : 0x80808080;
    }
  }

  METHOD Chunk numbers(int step, int part) const {
    const Chunk& words = codes[step * kSlabs / kSteps];
    Chunk wide;
    if constexpr (kIsFp4) {
      const uint32_t picks = part < 2 ? 0x6420 : 0x7531, last = scales.at[kScaleWords - 1];
      const uint32_t own = GROUP == 32 ? last : pick_bytes(scales.at[0], last, picks);
      wide = fp4_numbers(T{}, words, own, step);
    } else {
      UNROLL for (int w = 0; w < 4; ++w) {
        const uint32_t word = words.at[w];
        wide.at[w] = CODE == kInt4   ? int4_pair(T{}, word, step)
                     : CODE == kInt8 ? int8_pair(T{}, word, step % 2)
                                     : fp8_neighbours(T{}, pick_bytes(word, 0, 0x3120), step % 2);
      }
    }
    return wide;
  }

  // From the sum of a run's `numbers` times x, and the sum of that x. It is added to `total`.
  METHOD float scaled(int run, float sum, float x_sum, float total) const {
    if (kIsFp4) return total + sum;
    if constexpr (kHasZeros) {
      const float zero =
          GROUP == kBlock ? widen(Half{}, element(scales, 1)) : zeros >> 8 * run & 0xff;
      sum = fmaf(-(CODE == kInt4 ? kInt4Offset<T> : kInt8Offset<T>) - zero, x_sum, sum);
    }
    return fmaf(widen(Half{}, element(scales, run)), sum, total);
  }
};

// A workgroup's rows. Half of them lie in each half of the weight, so that a gate meets its up
// projection. Those past the end repeat the last one, and are not stored.
template <int ROWS>
struct Rows {
  static constexpr int kHalf = ROWS / 2;

  static __host__ __device__ int tiles(const PackedArgs& a) { return (a.n + ROWS - 1) / ROWS; }

  DEVICE int unclamped(const PackedArgs& a, int tile, int nth) {
    return a.gate ? tile * kHalf + nth % kHalf + nth / kHalf * (a.n / 2) : tile * ROWS + nth;
  }

  DEVICE int at(const PackedArgs& a, int tile, int nth) {
    return min(unclamped(a, tile, nth), a.n - 1);
  }

  DEVICE bool is_stored(const PackedArgs& a, int tile, int nth) {
    return unclamped(a, tile, nth) < (a.gate ? a.n / 2 : a.n);
  }
};

// What follows a row's sum.
template <typename P>
struct Ending {
  float factor;
  uint16_t bias;

  DEVICE Ending of(const PackedArgs& a, const Planes& planes, int row) {
    const int at = planes.first_row + row;
    return {a.factors[at], a.bias ? a.bias[at] : uint16_t{}};
  }

  METHOD float applied(float sum) const {
    return fmaf(sum * P::kUnit, factor, widen(typename P::Type{}, bias));
  }
};

template <typename T>
DEVICE void store(const PackedArgs& a, int token, int row, float y) {
  a.out[(int64_t)token * (a.gate ? a.n / 2 : a.n) + row] = narrow(T{}, y);
}

inline bool takes_weight(const PackedArgs& a) {
  const bool sizes = a.n > 0 && a.n <= a.plane_rows && a.k > 0 && a.k % kChunk == 0;
  const bool is_short = (int64_t)a.plane_rows * blocks_of(a) * kBlock <= UINT32_MAX;  // see `past`
  return sizes && is_short && is_aligned(a.codes) && (a.code != kFp8 || is_fp8(a.format));
}

inline bool takes_input(const PackedArgs& a) {
  const bool sizes = a.tokens > 0 && a.pairs_per_row > 0 && (!a.gate || a.n % 2 == 0);
  return sizes && takes_weight(a) && a.x_stride % kChunk == 0 && is_aligned(a.x);
}

// Returns `run(Piece<...>{})`, for the piece that the arguments describe.
template <typename T, typename Run>
int with_piece_in(const PackedArgs& a, Run run) {
  if (a.code == kInt4 && a.group == kBlock) return run(Piece<T, kInt4, kBlock>{});
  if (a.code == kInt4 && a.group == 32) return run(Piece<T, kInt4, 32>{});
  if (a.code == kInt8 && a.group == kBlock) return run(Piece<T, kInt8, kBlock>{});
  if (a.code == kInt8 && a.group == 32) return run(Piece<T, kInt8, 32>{});
  if (a.code == kFp4 && a.group == 32) return run(Piece<T, kFp4, 32>{});
  if (a.code == kFp4 && a.group == 16) return run(Piece<T, kFp4, 16>{});
  if (a.code == kFp8 && a.group == 32) return run(Piece<T, kFp8, 32>{});
  return kBadShape;
}

template <typename Run>
int with_piece(const PackedArgs& a, Run run) {
  if (!is_16_bit(a.dtype)) return kBadShape;
  return a.dtype == kHalf ? with_piece_in<Half>(a, run) : with_piece_in<BFloat16>(a, run);
}
