// Arithmetic on 16-bit numbers, with each target's own instructions.
#pragma once

#include "device.h"

// Mirrored in kernels/native/library.py.
enum Dtype : int32_t { kNoDtype = -1, kHalf, kBFloat16, kFp8Fn, kFp8Fnuz, kFloat };

struct Half {};
struct BFloat16 {};

template <int N>
DEVICE uint16_t element(const Words<N>& words, int index) {
  return words.at[index / 2] >> (index % 2 * 16);
}

DEVICE uint32_t pair(uint16_t first, uint16_t second) { return first | (uint32_t)second << 16; }

// Half `which` of the first word, then the same half of the second.
DEVICE uint32_t interleave(uint32_t first, uint32_t second, int which) {
  return pick_bytes(first, second, which ? 0x7632 : 0x5410);
}

DEVICE float widen(BFloat16, uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }

// For numbers that need no rounding.
DEVICE uint32_t exact_pair(BFloat16, float first, float second) {
  return interleave(__float_as_uint(first), __float_as_uint(second), 1);
}

#if defined(__HIP_PLATFORM_AMD__)

DEVICE uint32_t exact_pair(Half, float first, float second) {
  return as<uint32_t>(__builtin_amdgcn_cvt_pkrtz(first, second));
}

DEVICE float widen(Half, uint16_t bits) { return as<_Float16>(bits); }

DEVICE uint32_t narrow_pair(Half, float first, float second) {
  return as<uint32_t>(Vector<_Float16, 2>{(_Float16)first, (_Float16)second});
}

#if defined(__gfx950__)
DEVICE uint32_t narrow_pair(BFloat16, float first, float second) {
  return as<uint32_t>(__builtin_convertvector(Vector<float, 2>{first, second}, Vector<__bf16, 2>));
}
#else
// In the upper half: to nearest, ties to even. A NaN with bits in its lower half may be lost.
DEVICE uint32_t rounded(float x) { return as<uint32_t>(x) + 0x7fff + (as<uint32_t>(x) >> 16 & 1); }

DEVICE uint32_t narrow_pair(BFloat16, float first, float second) {
  const auto or_nan = [](float x) { return x != x ? 0x7fff0000 : rounded(x); };
  return interleave(or_nan(first), or_nan(second), 1);
}

// The NaN of such a sum has no bits in its lower half.
DEVICE uint32_t add_pairs(BFloat16 type, uint32_t a, uint32_t b) {
  const auto sum = [&](int shift) { return widen(type, a >> shift) + widen(type, b >> shift); };
  return interleave(rounded(sum(0)), rounded(sum(16)), 1);
}
#endif

template <typename T>
DEVICE uint16_t narrow(T, float x) {
  return narrow_pair(T{}, x, 0);
}

// A result below 2^-126 is zero. Keeping those would take four more instructions.
DEVICE float power_of_2(float x) { return __builtin_amdgcn_exp2f(x); }

#else

DEVICE uint32_t exact_pair(Half, float first, float second) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

DEVICE float widen(Half, uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE uint16_t narrow(Half, float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE uint16_t narrow(BFloat16, float x) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

template <typename T>
DEVICE uint32_t narrow_pair(T, float first, float second) {
  return pair(narrow(T{}, first), narrow(T{}, second));
}

DEVICE float power_of_2(float x) { return exp2f(x); }

#endif

template <typename T>
DEVICE uint32_t add_pairs(T, uint32_t a, uint32_t b) {
  return narrow_pair(T{}, widen(T{}, a) + widen(T{}, b), widen(T{}, a >> 16) + widen(T{}, b >> 16));
}

// The sum, plus the products of two pairs. The overloads below take one instruction for it.
template <typename T>
DEVICE float dot(T, uint32_t a, uint32_t b, float sum) {
  sum = fmaf(widen(T{}, a), widen(T{}, b), sum);
  return fmaf(widen(T{}, a >> 16), widen(T{}, b >> 16), sum);
}

#if defined(__HIP_PLATFORM_AMD__) && !defined(__gfx90a__)  // which would flush subnormal halves
DEVICE float dot(Half, uint32_t a, uint32_t b, float sum) {
  return __builtin_amdgcn_fdot2(as<Vector<_Float16, 2>>(a), as<Vector<_Float16, 2>>(b), sum, false);
}
#endif

#if defined(__gfx950__) || defined(__GFX11__) || defined(__GFX12__)
DEVICE float dot(BFloat16, uint32_t a, uint32_t b, float sum) {
  using Pair = Vector<short, 2>;
  return __builtin_amdgcn_fdot2_f32_bf16(as<Pair>(a), as<Pair>(b), sum, false);
}
#endif
