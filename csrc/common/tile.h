// One 16 x 16 matrix product, as MFMA, WMMA or mma.sync:
//
//   sums[i][e] += the sum over k of x[row(i)][k] * y[column(e)][k]
//
// Both operands are 16 rows of kDepth numbers, and a lane holds the same part of each: for each of
// its kRows rows, the one chunk numbered group(). Hardware orders k otherwise, but alike in x and
// y, which leaves the sum unchanged. A lane's sums belong to its own rows of x, so they can become
// the x of another product without leaving the lane.
#pragma once

#include "numbers.h"

// HAS_TILE is 0 for a target without these instructions. Its kernels are then empty stubs, which
// keep every symbol resolvable, and `has_tile` keeps the host from launching them.
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define TILE_MFMA 1
#elif defined(__GFX11__)
#define TILE_WMMA_GFX11 1
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define TILE_WMMA_GFX12 1
#elif defined(__CUDA_ARCH__) && !defined(__HIP_PLATFORM_AMD__)
#define TILE_MMA 1
#endif
#if TILE_MFMA || TILE_WMMA_GFX11 || TILE_WMMA_GFX12 || TILE_MMA
#define HAS_TILE 1
#else
#define HAS_TILE 0
#endif
// Likewise for `multiply_fp8`, whose chunks hold 16 numbers of the device's own `fp8_format`.
#if defined(__gfx942__) || defined(__gfx950__) || TILE_WMMA_GFX12 || \
    (TILE_MMA && __CUDA_ARCH__ >= 890)
#define HAS_FP8_TILE 1
#else
#define HAS_FP8_TILE 0
#endif

namespace tile {

// The rows of an operand that a lane holds. Host code needs it too.
#if defined(__HIP_PLATFORM_AMD__)
constexpr int kRows = 1;
#else
constexpr int kRows = 2;
#endif
constexpr int kRowLanes = 16 / kRows;       // lanes that hold different rows
constexpr int kGroups = kWave / kRowLanes;  // lanes that hold the same rows
constexpr int kDepth = kGroups * kChunk;
constexpr int kColumns = 16 / kGroups;  // sums that a lane has for each of its rows

// gfx90a takes a half below the first for zero. The second is a factor for inputs between 0 and 1.
#if defined(__gfx90a__)
constexpr float kLeastHalf = 0x1p-14f, kFractionLift = 0x1p15f;
#else
constexpr float kLeastHalf = 0, kFractionLift = 1;
#endif

struct Operand {
  Chunk rows[kRows];
};

struct Sums {
  float at[kRows][kColumns];
};

#if defined(__HIP_PLATFORM_AMD__)

constexpr int kGroupStride = 16;  // from a lane to the next that holds the same rows
DEVICE int row(int) { return lane_id() % 16; }
DEVICE int group() { return lane_id() / 16; }

inline bool is_a(const cudaDeviceProp& device, const char* family) {
  return strncmp(device.gcnArchName, family, strlen(family)) == 0;
}

inline Dtype fp8_format(const cudaDeviceProp& device) {
  if (is_a(device, "gfx942")) return kFp8Fnuz;
  const bool rdna4 = is_a(device, "gfx1200") || is_a(device, "gfx1201");
  return is_a(device, "gfx950") || rdna4 ? kFp8Fn : kNoDtype;
}

inline bool has_tile(const cudaDeviceProp& device) {
  return is_a(device, "gfx90a") || is_a(device, "gfx11") || fp8_format(device) != kNoDtype;
}

#else

constexpr int kGroupStride = 1;
DEVICE int row(int i) { return lane_id() / 4 + 8 * i; }
DEVICE int group() { return lane_id() % 4; }

inline Dtype fp8_format(const cudaDeviceProp& device) {
  return device.major * 10 + device.minor >= 89 ? kFp8Fn : kNoDtype;
}

inline bool has_tile(const cudaDeviceProp& device) { return device.major >= 8; }

#endif

// AMD's instructions leave a lane with one column of their result, so there y is A and x is B.
#if TILE_MFMA

DEVICE int column(int e, int g = group()) { return 4 * g + e; }

#if defined(__gfx950__)

DEVICE Vector<float, 4> mfma(Half, Chunk a, Chunk b, Vector<float, 4> c) {
  using Input = Vector<_Float16, 8>;
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(as<Input>(a), as<Input>(b), c, 0, 0, 0);
}

DEVICE Vector<float, 4> mfma(BFloat16, Chunk a, Chunk b, Vector<float, 4> c) {
  using Input = Vector<__bf16, 8>;
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(as<Input>(a), as<Input>(b), c, 0, 0, 0);
}

#else

DEVICE Vector<float, 4> mfma(Half, Words<2> a, Words<2> b, Vector<float, 4> c) {
  using Input = Vector<_Float16, 4>;
  return __builtin_amdgcn_mfma_f32_16x16x16f16(as<Input>(a), as<Input>(b), c, 0, 0, 0);
}

DEVICE Vector<float, 4> mfma(BFloat16, Words<2> a, Words<2> b, Vector<float, 4> c) {
  using Input = Vector<short, 4>;
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as<Input>(a), as<Input>(b), c, 0, 0, 0);
}

template <typename T>
DEVICE Vector<float, 4> mfma(T, Chunk a, Chunk b, Vector<float, 4> c) {
  c = mfma(T{}, Words<2>{{a.at[0], a.at[1]}}, Words<2>{{b.at[0], b.at[1]}}, c);
  return mfma(T{}, Words<2>{{a.at[2], a.at[3]}}, Words<2>{{b.at[2], b.at[3]}}, c);
}

#endif

template <typename T>
DEVICE void multiply(Sums& sums, const Operand& x, const Operand& y) {
  sums = as<Sums>(mfma(T{}, y.rows[0], x.rows[0], as<Vector<float, 4>>(sums)));
}

#if HAS_FP8_TILE
DEVICE void multiply_fp8(Sums& sums, const Operand& x, const Operand& y) {
  const auto a = as<Vector<long, 2>>(y), b = as<Vector<long, 2>>(x);
  auto c = as<Vector<float, 4>>(sums);
  c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a[0], b[0], c, 0, 0, 0);
  sums = as<Sums>(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a[1], b[1], c, 0, 0, 0));
}
#endif

#elif TILE_WMMA_GFX11

DEVICE int column(int e, int g = group()) { return 2 * e + g; }

// Here both halves of the wave must hold all 16 numbers of a row, so they swap their chunks.
DEVICE Words<8> whole_row(const Chunk& own) {
  Words<8> both;
  UNROLL for (int w = 0; w < 4; ++w) {
    const uint32_t other = shuffle_xor(own.at[w], 16);
    both.at[w] = group() ? other : own.at[w];
    both.at[w + 4] = group() ? own.at[w] : other;
  }
  return both;
}

DEVICE Words<8> reused(const Operand& x) { return whole_row(x.rows[0]); }

template <int ROWS>
DEVICE Words<8> from_lds(const Chunk (&x)[ROWS][kWave]) {
  const Chunk both[] = {x[0][lane_id() % 16], x[0][lane_id() % 16 + 16]};
  return as<Words<8>>(both);
}

template <typename ChunkOf>
DEVICE Words<8> gathered(ChunkOf chunk_of) {
  const Chunk both[] = {chunk_of(0, 0), chunk_of(0, 1)};
  return as<Words<8>>(both);
}

DEVICE Vector<float, 8> wmma(Half, Words<8> a, Words<8> b, Vector<float, 8> c) {
  using Input = Vector<_Float16, 16>;
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as<Input>(a), as<Input>(b), c);
}

DEVICE Vector<float, 8> wmma(BFloat16, Words<8> a, Words<8> b, Vector<float, 8> c) {
  using Input = Vector<short, 16>;
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as<Input>(a), as<Input>(b), c);
}

template <typename T>
DEVICE void multiply(Sums& sums, const Words<8>& x, const Operand& y) {
  sums = as<Sums>(wmma(T{}, whole_row(y.rows[0]), x, as<Vector<float, 8>>(sums)));
}

template <typename T>
DEVICE void multiply(Sums& sums, const Operand& x, const Words<8>& y) {
  sums = as<Sums>(wmma(T{}, y, reused(x), as<Vector<float, 8>>(sums)));
}

template <typename T>
DEVICE void multiply(Sums& sums, const Operand& x, const Operand& y) {
  multiply<T>(sums, reused(x), y);
}

#elif TILE_WMMA_GFX12

DEVICE int column(int e, int g = group()) { return 8 * g + e; }

DEVICE Vector<float, 8> wmma(Half, Chunk a, Chunk b, Vector<float, 8> c) {
  using Input = Vector<_Float16, 8>;
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as<Input>(a), as<Input>(b), c);
}

DEVICE Vector<float, 8> wmma(BFloat16, Chunk a, Chunk b, Vector<float, 8> c) {
  using Input = Vector<short, 8>;
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as<Input>(a), as<Input>(b), c);
}

template <typename T>
DEVICE void multiply(Sums& sums, const Operand& x, const Operand& y) {
  sums = as<Sums>(wmma(T{}, y.rows[0], x.rows[0], as<Vector<float, 8>>(sums)));
}

DEVICE void multiply_fp8(Sums& sums, const Operand& x, const Operand& y) {
  const auto a = as<Vector<int, 4>>(y), b = as<Vector<int, 4>>(x);
  auto c = as<Vector<float, 8>>(sums);
  c = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a.xy, b.xy, c);
  sums = as<Sums>(__builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a.zw, b.zw, c));
}

#elif TILE_MMA

DEVICE int column(int e, int g = group()) { return e / 2 * 8 + 2 * g + e % 2; }

// Words w and w + 1 of x, times the same of row i of y: 16 x 8 x 16, or x 32 in FP8.
#define DEFINE_MMA(Type, k, name)                                                           \
  DEVICE void mma(Type, Sums& sums, const Operand& x, const Operand& y, int i, int w) {     \
    asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." name "." name ".f32 "                  \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : "+f"(sums.at[0][2 * i]), "+f"(sums.at[0][2 * i + 1]), "+f"(sums.at[1][2 * i]),    \
          "+f"(sums.at[1][2 * i + 1])                                                       \
        : "r"(x.rows[0].at[w]), "r"(x.rows[1].at[w]), "r"(x.rows[0].at[w + 1]),             \
          "r"(x.rows[1].at[w + 1]), "r"(y.rows[i].at[w]), "r"(y.rows[i].at[w + 1]));        \
  }
DEFINE_MMA(Half, 16, "f16")
DEFINE_MMA(BFloat16, 16, "bf16")
#if HAS_FP8_TILE
struct Fp8 {};
DEFINE_MMA(Fp8, 32, "e4m3")
#endif

template <typename T>
DEVICE void multiply(Sums& sums, const Operand& x, const Operand& y) {
  UNROLL for (int w = 0; w < 4; w += 2) {
    UNROLL for (int i = 0; i < kRows; ++i) mma(T{}, sums, x, y, i, w);
  }
}

#if HAS_FP8_TILE
DEVICE void multiply_fp8(Sums& sums, const Operand& x, const Operand& y) {
  multiply<Fp8>(sums, x, y);
}
#endif

#endif

// More forms of an operand, which spare gfx11 its swaps: an x for several products, an x from the
// LDS, where each lane has put its first ROWS rows, and a y from `chunk_of(i, group)`.
#if TILE_WMMA_GFX11
using Gathered = Words<8>;
#else
using Gathered = Operand;

template <typename ChunkOf>
DEVICE Operand gathered(ChunkOf chunk_of) {
  Operand own;
  UNROLL for (int i = 0; i < kRows; ++i) own.rows[i] = chunk_of(i, group());
  return own;
}

DEVICE Operand reused(const Operand& x) { return x; }

template <int ROWS>
DEVICE Operand from_lds(const Chunk (&x)[ROWS][kWave]) {
  Operand own = {};
  UNROLL for (int i = 0; i < ROWS; ++i) own.rows[i] = x[i][lane_id()];
  return own;
}
#endif

#if HAS_TILE

// An x in the LDS that any thread may fill. Its words lie in the order of mma.sync's registers.
struct Shared {
  Chunk at[kRows][kWave];

  METHOD uint32_t& word(int row, int group, int w) {
    const int lane = row % kRowLanes * (kGroupStride > 1 ? 1 : kGroups) + group * kGroupStride;
    return at[w * kRows / 4][lane].at[w * kRows % 4 + row / kRowLanes];
  }

  METHOD Gathered read() const {
    Gathered x = from_lds(at);
#if TILE_MMA
    const Operand stored = x;
    UNROLL for (int n = 0; n < 8; ++n) x.rows[n % 2].at[n / 2] = stored.rows[n / 4].at[n % 4];
#endif
    return x;
  }
};

// Turns kDepth rows into k, in the order that sums have, by a product with ones and zeros. Row
// column(e) of the result is number `piece * kColumns + e` of this group's chunks.
template <typename T>
DEVICE Operand transposed(const Operand (&runs)[kDepth / 16], int piece) {
  Operand picks = {}, turned;
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int e = 0; e < kColumns; e += 2) {
      const uint32_t two = exact_pair(T{}, row(i) == column(e), row(i) == column(e + 1));
      picks.rows[i].at[(piece * kColumns + e) / 2] = two;
    }
  }
  UNROLL for (int r = 0; r < kDepth / 16; ++r) {
    Sums sums = {};
#if TILE_MMA  // the other words are zeros
    UNROLL for (int i = 0; i < kRows; ++i) mma(T{}, sums, picks, runs[r], i, 2 * piece);
#else
    multiply<T>(sums, picks, runs[r]);
#endif
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int e = 0; e < kColumns; e += 2) {
        uint32_t& word = turned.rows[i].at[(r * kColumns + e) / 2];
        settle(word = exact_pair(T{}, sums.at[i][e], sums.at[i][e + 1]));  // or it keeps both
      }
    }
  }
  return turned;
}

#endif

// Over the lanes that hold the same rows.
DEVICE float max_over_groups(float x) {
  UNROLL for (int g = 1; g < kGroups; g *= 2) x = fmaxf(x, shuffle_xor(x, g * kGroupStride));
  return x;
}

DEVICE float sum_over_groups(float x) {
  UNROLL for (int g = 1; g < kGroups; g *= 2) x += shuffle_xor(x, g * kGroupStride);
  return x;
}

}  // namespace tile
