// What differs between vendors, matrix instructions aside: wave width, shuffles, loads, rounding.
// The sources are spelt for CUDA, and hipify renames the runtime's calls for AMD.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>
#include <string.h>

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// Only device code may depend on this: one library serves cards of both widths.
#if defined(__GFX9__)
constexpr int kWave = 64;
#else
constexpr int kWave = 32;
#endif

DEVICE int lane_id() { return threadIdx.x % kWave; }
DEVICE int wave_id() { return threadIdx.x / kWave; }

// N 32-bit words. Each holds two 16-bit numbers, the first in its low half.
template <int N>
struct alignas(4 * N) Words {
  uint32_t at[N];
};
using Chunk = Words<4>;  // eight numbers: the widest load
constexpr int kChunk = 8;

struct Half {};
struct BFloat16 {};

#if defined(__HIP_PLATFORM_AMD__)

template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor(value, mask, kWave);
}

// For data that is read once, and so should not push anything out of the caches.
template <int N>
DEVICE Words<N> load_once(const uint16_t* from) {
  using Vector = uint32_t __attribute__((ext_vector_type(N)));
  return __builtin_bit_cast(Words<N>, __builtin_nontemporal_load((const Vector*)from));
}

// Half `which` of the first word, then the same half of the second.
DEVICE uint32_t interleave(uint32_t first, uint32_t second, int which) {
  return which ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

DEVICE float widen(Half, uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE uint16_t narrow(Half, float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

DEVICE uint16_t narrow(BFloat16, float x) {
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

#else

template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

template <int N>
DEVICE Words<N> load_once(const uint16_t* from) {
  static_assert(N == 4, "no kernel takes narrower loads on NVIDIA");
  Words<N> words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from));
  return words;
}

// Not with shifts and masks: nvcc 13.0 has been seen to mistake one of those for another.
DEVICE uint32_t interleave(uint32_t first, uint32_t second, int which) {
  return __byte_perm(first, second, which ? 0x7632 : 0x5410);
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

#endif

DEVICE float widen(BFloat16, uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }

template <int N>
DEVICE uint16_t element(const Words<N>& words, int index) {
  return words.at[index / 2] >> (index % 2 * 16);
}

DEVICE uint32_t pair(uint16_t first, uint16_t second) { return first | (uint32_t)second << 16; }

DEVICE Chunk load_chunk(const uint16_t* from) { return *(const Chunk*)from; }
