// Widens short integers and FP4, exactly. A word has two 16-bit halves, and a half has fields.
//
// int4_pair(T, word, j)               field j of both halves, plus kInt4Offset<T>
// int8_pair(T, word, j)               likewise, plus kInt8Offset<T>
// fp4_numbers(T, words, scales, j)    field j of eight halves, times the scale in byte j, kFp4Unit
//                                     times too small. `prepare_fp4` and a barrier must come first.
//
// A scale's byte is a float16 without its sign and its last 7 bits, times 2^-14.
#pragma once

#include <type_traits>

#include "fp8.h"

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, Half>;

template <typename T>
constexpr uint32_t kOnes = kIsHalf<T> ? 0x3c003c00 : 0x3f803f80;

// The number whose last bit is worth 1, so that a code can simply become its last bits.
template <typename T>
constexpr float kInt4Offset = kIsHalf<T> ? 1024 : 128;
template <typename T>
constexpr float kInt8Offset = kIsHalf<T> ? 1024 : 0;  // a bfloat16 has too few bits for that

template <typename T>
DEVICE uint32_t int4_pair(T, uint32_t word, int j) {
  return and_or(word >> 4 * j, 0x000f000f, kIsHalf<T> ? 0x64006400 : 0x43004300);
}

DEVICE uint32_t int8_pair(Half, uint32_t word, int j) {
  return pick_bytes(word, 0x64, j ? 0x4341 : 0x4240);
}

DEVICE uint32_t int8_pair(BFloat16, uint32_t word, int j) {
  const auto wide = [&](int byte) {
#if defined(__HIP_PLATFORM_AMD__)
    return __float_as_uint(word >> 8 * byte & 0xff);
#else  // where a conversion is slow
    return __float_as_uint(__uint_as_float(pick_bytes(word, 0x4b000000, 0x7440 + byte)) - 0x1p23f);
#endif
  };
  return interleave(wide(j), wide(2 + j), 1);
}

#if defined(__gfx950__)

constexpr float kFp4Unit = 0x1p-11f;

template <typename T>
DEVICE void prepare_fp4(T) {}

template <int BYTE>
DEVICE Vector<float, 2> fp4_byte(uint32_t word) {
  return __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1, BYTE);
}

// An instruction widens two fields, and the compiler keeps the other one for its own step.
template <typename T>
DEVICE Chunk fp4_numbers(T, const Chunk& words, uint32_t scales, int j) {
  const auto scale = [&](int byte) {
    return __uint_as_float(((scales >> 8 * byte & 0xff) << 20) + ((127 - 15 - 3) << 23));
  };
  const Vector<float, 2> both = {scale(j & 2), scale(j | 1)};
  Chunk wide;
  UNROLL for (int w = 0; w < 4; ++w) {
    const auto first = (j < 2 ? fp4_byte<0>(words.at[w]) : fp4_byte<1>(words.at[w])) * both;
    const auto second = (j < 2 ? fp4_byte<2>(words.at[w]) : fp4_byte<3>(words.at[w])) * both;
    wide.at[w] = exact_pair(T{}, first[j % 2], second[j % 2]);
  }
  return wide;
}

#elif defined(__HIP_PLATFORM_AMD__)

// The largest numbers just fit a float16, so that gfx90a flushes none that matters.
constexpr float kFp4Unit = 0x1p-11f;

// For each scale, its products with the eight magnitudes: their upper bytes, then their lower.
DEVICE Chunk* fp4_products() {
  __shared__ Chunk products[256];
  return products;
}

template <typename T>
DEVICE void prepare_fp4(T) {
  for (int byte = threadIdx.x; byte < 256; byte += blockDim.x) {
    const float scale = widen(Half{}, byte << 7) / 8;
    const auto two = [&](float a, float b) { return exact_pair(T{}, a * scale, b * scale); };
    const uint32_t pairs[] = {two(0, 0.5), two(1, 1.5), two(2, 3), two(4, 6)};
    UNROLL for (int w = 0; w < 4; ++w) {
      const uint32_t first = pairs[w % 2 * 2], second = pairs[w % 2 * 2 + 1];
      fp4_products()[byte].at[w] = pick_bytes(first, second, w < 2 ? 0x7531 : 0x6420);
    }
  }
}

// One instruction looks up four bytes in a table of eight.
template <typename T>
DEVICE Chunk fp4_numbers(T, const Chunk& words, uint32_t scales, int j) {
  const Chunk table = fp4_products()[scales >> 8 * j & 0xff];
  Chunk wide;
  UNROLL for (int w = 0; w < 4; w += 2) {
    const uint32_t four = pick_bytes(words.at[w], words.at[w + 1], j < 2 ? 0x6420 : 0x7531);
    const uint32_t sizes = four >> j % 2 * 4 & 0x07070707;
    const uint32_t lower = __builtin_amdgcn_perm(table.at[3], table.at[2], sizes);
    uint32_t upper = __builtin_amdgcn_perm(table.at[1], table.at[0], sizes);
    upper = and_or(j % 2 ? four : four << 4, 0x80808080, upper);
    wide.at[w] = pick_bytes(lower, upper, 0x5140);
    wide.at[w + 1] = pick_bytes(lower, upper, 0x7362);
  }
  return wide;
}

#else

constexpr float kFp4Unit = 1;

template <typename T>
DEVICE void prepare_fp4(T) {}

// The bits move below the wider exponent, and the product with the scale mends its bias.
template <typename T>
DEVICE Chunk fp4_numbers(T, const Chunk& words, uint32_t scales, int j) {
  constexpr int kLowest = kIsHalf<T> ? 9 : 6;
  const uint32_t twice = pick_bytes(scales, 0, 0x4040 + 0x0101 * j);
  const uint32_t scale = kIsHalf<T> ? twice << 7 : twice * 16 + 0x70007000;
  Chunk wide;
  UNROLL for (int w = 0; w < 4; ++w) {
    const uint32_t word = words.at[w];
    const uint32_t moved = kLowest > 4 * j ? word << (kLowest - 4 * j) : word >> (4 * j - kLowest);
    wide.at[w] = and_or(word << (12 - 4 * j), 0x80008000, moved & 0x00070007 << kLowest);
    if constexpr (kIsHalf<T>) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide.at[w]) : "r"(scale));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(wide.at[w]) : "r"(scale), "r"(0x80008000));
    }
  }
  return wide;
}

#endif
