// Widens FP8, exactly. A target reads one format: e4m3fnuz on gfx942, and e4m3fn on all others.
//
// fp8_number(word, index)           byte `index` as a float, kFp8Unit times too small
// fp8_pair(T, even, odd, index)     that byte of two words, as two 16-bit numbers
// fp8_neighbours(T, word, which)    the same for the first or the last two bytes of one word
//
// No 16-bit result is subnormal, so an MI250's matrix cores flush none.
#pragma once

#include "numbers.h"

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)

constexpr float kFp8Unit = 1;

// One instruction widens both bytes of a half.
DEVICE float fp8_number(uint32_t word, int index) {
  return (index < 2 ? __builtin_amdgcn_cvt_pk_f32_fp8(word, false)
                    : __builtin_amdgcn_cvt_pk_f32_fp8(word, true))[index % 2];
}

template <typename T>
DEVICE uint32_t fp8_pair(T, uint32_t even, uint32_t odd, int index) {
  return exact_pair(T{}, fp8_number(even, index), fp8_number(odd, index));
}

#if defined(__gfx950__)
DEVICE uint32_t fp8_neighbours(Half, uint32_t word, int which) {
  return as<uint32_t>(which ? __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, true)
                            : __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1, false));
}

DEVICE uint32_t fp8_neighbours(BFloat16, uint32_t word, int which) {
  return as<uint32_t>(which ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, true)
                            : __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1, false));
}
#else
template <typename T>
DEVICE uint32_t fp8_neighbours(T, uint32_t word, int which) {
  return exact_pair(T{}, fp8_number(word, 2 * which), fp8_number(word, 2 * which + 1));
}
#endif

DEVICE bool loses_nan(const Chunk&) { return false; }

#else

// Without such instructions, the bits move below the wider exponent, and a product mends its bias.
// These take the bytes at the top of both halves of a word, and ignore the two others.

#if defined(__HIP_PLATFORM_AMD__)

// Halves that are 256 times too small. The shift repeats the sign.
DEVICE uint32_t small_halves(uint32_t bytes) {
  return as<uint32_t>(as<Vector<short, 2>>(bytes) >> 1) & 0xbf80bf80;
}

DEVICE uint32_t widen_tops(Half, uint32_t bytes) {
  return as<uint32_t>(as<Vector<_Float16, 2>>(small_halves(bytes)) * (_Float16)256);
}

DEVICE uint32_t widen_tops(BFloat16, uint32_t bytes) {
  const uint32_t small = small_halves(bytes);
  const auto scaled = [](uint16_t half) { return fmaf(widen(Half{}, half), 256, 0); };  // one step
  return exact_pair(BFloat16{}, scaled(small), scaled(small >> 16));
}

#else

DEVICE uint32_t small_halves(uint32_t bytes) {
  return (bytes & 0x80008000) | (bytes >> 1 & 0x3f803f80);
}

DEVICE uint32_t widen_tops(Half, uint32_t bytes) {
  uint32_t word = small_halves(bytes);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(0x5c005c00));  // 2^8
  return word;
}

DEVICE uint32_t widen_tops(BFloat16, uint32_t bytes) {
  uint32_t word = (bytes & 0x80008000) | (bytes >> 4 & 0x07f007f0);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(0x7b807b80), "r"(0));  // 2^120
  return word;
}

#endif

#if __CUDA_ARCH__ >= 890 && !defined(__HIP_PLATFORM_AMD__)
constexpr float kFp8Unit = 1;
DEVICE float fp8_number(uint32_t word, int index) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16_t)(word >> index / 2 * 16)));
  return widen(Half{}, halves >> (index % 2 * 16));
}
#else
constexpr float kFp8Unit = 256;
DEVICE float fp8_number(uint32_t word, int index) {
  return widen(Half{}, small_halves(word << (index % 2 ? 0 : 8)) >> (index / 2 * 16));
}
#endif

template <typename T>
DEVICE uint32_t fp8_pair(T, uint32_t even, uint32_t odd, int index) {
  return widen_tops(T{}, pick_bytes(even, odd, index << 4 | (4 + index) << 12));
}

template <typename T>
DEVICE uint32_t fp8_neighbours(T, uint32_t word, int which) {
  return widen_tops(T{}, pick_bytes(word, word, which ? 0x7020 : 0x5000));
}

#if defined(__HIP_PLATFORM_AMD__)
// By way of floats, the bytes need not be picked first.
DEVICE uint32_t fp8_neighbours(BFloat16, uint32_t word, int which) {
  const auto scaled = [&](int index) { return fmaf(fp8_number(word, index), kFp8Unit, 0); };
  return exact_pair(BFloat16{}, scaled(2 * which), scaled(2 * which + 1));
}
#endif

// Whether widening makes a number of NaN. A token that has one has nothing else, so a sample tells.
DEVICE bool loses_nan(const Chunk& bytes) { return (bytes.at[0] & 0x7f) == 0x7f; }

#endif

DEVICE float fp8_number(const Chunk& bytes, int index) {
  return fp8_number(bytes.at[index / 4], index % 4);
}

// Sixteen bytes times sixteen floats, kFp8Unit times too small.
DEVICE float fp8_dot(const Chunk& bytes, const float (&x)[16]) {
#if defined(__gfx942__) || defined(__gfx950__)  // which multiply two floats in one instruction
  using Two = Vector<float, 2>;
  Two sums = {};
  UNROLL for (int e = 0; e < 16; e += 2) {
    const Two numbers = {fp8_number(bytes, e), fp8_number(bytes, e + 1)};
    sums = __builtin_elementwise_fma(numbers, Two{x[e], x[e + 1]}, sums);
  }
  return sums[0] + sums[1];
#else
  float sum = 0;
  UNROLL for (int e = 0; e < 16; ++e) sum = fmaf(fp8_number(bytes, e), x[e], sum);
  return sum;
#endif
}

// The first or the second eight of sixteen.
template <typename T>
DEVICE Chunk widen_fp8_half(const Chunk& bytes, int which) {
  Chunk wide;
  UNROLL for (int w = 0; w < 4; ++w) {
    wide.at[w] = fp8_neighbours(T{}, bytes.at[2 * which + w / 2], w % 2);
  }
  return wide;
}
