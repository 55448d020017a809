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

// Mirrored in kernels/native/library.py.
enum Dtype : int32_t { kNoDtype = -1, kHalf, kBFloat16, kFp8Fn, kFp8Fnuz, kFloat };

struct Half {};
struct BFloat16 {};

#if defined(__HIP_PLATFORM_AMD__)

constexpr bool kReadsFnuz = true;

template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor(value, mask, kWave);
}

// For data that is read once, and so should not push anything out of the caches.
template <int N>
DEVICE Words<N> load_once(const void* from) {
  using Vector = uint32_t __attribute__((ext_vector_type(N)));
  return __builtin_bit_cast(Words<N>, __builtin_nontemporal_load((const Vector*)from));
}

// The compiler moves no instruction across this, and so keeps fewer results in registers.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Kernels do not overlap here. See `launch_early`.
DEVICE void wait_for_inputs() {}

// Half `which` of the first word, then the same half of the second.
DEVICE uint32_t interleave(uint32_t first, uint32_t second, int which) {
  return which ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

// Byte `one` of the first word and byte `other` of the second, each at the top of its half.
DEVICE uint32_t spread(uint32_t first, int one, uint32_t second, int other) {
  return (first >> 8 * one & 0xff) << 8 | second >> 8 * other << 24;
}

// These two end `widen_fp8`, for both halves of a word.
DEVICE uint32_t times_2_to_8(Half, uint32_t word) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(Pair, word) * (_Float16)256);
}

DEVICE uint32_t times_2_to_120(BFloat16, uint32_t word) {
  const float low = __uint_as_float(word << 16), high = __uint_as_float(word & 0xffff0000);
  return interleave(__float_as_uint(low * 0x1p120f), __float_as_uint(high * 0x1p120f), 1);
}

DEVICE float widen(Half, uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE uint16_t narrow(Half, float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

DEVICE uint16_t narrow(BFloat16, float x) {
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

#else

constexpr bool kReadsFnuz = false;  // `small_fp8` would read its largest number as NaN

template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

template <int N>
DEVICE Words<N> load_once(const void* from) {
  static_assert(N == 2 || N == 4, "no kernel takes narrower loads on NVIDIA");
  Words<N> words;
  if constexpr (N == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words.at[0]), "=r"(words.at[1])
                 : "l"(from));
  }
  return words;
}

DEVICE void keep_order() {}

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Not with shifts and masks: nvcc 13.0 has been seen to mistake one of those for another.
DEVICE uint32_t interleave(uint32_t first, uint32_t second, int which) {
  return __byte_perm(first, second, which ? 0x7632 : 0x5410);
}

// The low bytes of the halves are not cleared. `widen_fp8` does not read them.
DEVICE uint32_t spread(uint32_t first, int one, uint32_t second, int other) {
  return __byte_perm(first, second, one << 4 | (4 + other) << 12);
}

DEVICE uint32_t times_2_to_8(Half, uint32_t word) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(0x5c005c00));
  return word;
}

DEVICE uint32_t times_2_to_120(BFloat16, uint32_t word) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(0x7b807b80), "r"(0));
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

#endif

DEVICE float widen(BFloat16, uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }

template <int N>
DEVICE uint16_t element(const Words<N>& words, int index) {
  return words.at[index / 2] >> (index % 2 * 16);
}

DEVICE uint32_t pair(uint16_t first, uint16_t second) { return first | (uint32_t)second << 16; }

template <typename T>
DEVICE uint32_t add_pairs(T, uint32_t a, uint32_t b) {
  return pair(narrow(T{}, widen(T{}, a) + widen(T{}, b)),
              narrow(T{}, widen(T{}, a >> 16) + widen(T{}, b >> 16)));
}

DEVICE Chunk load_chunk(const void* from) { return *(const Chunk*)from; }

// Two spread e4m3fn as halves that are 256 times too small.
DEVICE uint32_t fp8_as_halves(uint32_t bytes) {
  return (bytes & 0x80008000) | (bytes >> 1 & 0x3f803f80);
}

// Number `index` of a chunk of e4m3fn, over kSmallFp8. Two share the work on their word.
#if __CUDA_ARCH__ >= 890 && !defined(__HIP_PLATFORM_AMD__)
constexpr float kSmallFp8 = 1;
DEVICE float small_fp8(const Chunk& bytes, int index) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(element(bytes, index / 2)));
  return widen(Half{}, halves >> (index % 2 * 16));
}
#else
constexpr float kSmallFp8 = 256;
DEVICE float small_fp8(const Chunk& bytes, int index) {
  const uint32_t word = bytes.at[index / 4] << (index % 2 ? 0 : 8);
  return widen(Half{}, fp8_as_halves(word) >> (index % 4 / 2 * 16));
}
#endif

// Widening makes a number of FP8's NaN. A token that has one has nothing else, so a sample tells.
DEVICE bool has_fp8_nan(const Chunk& bytes, int32_t format) {
  return format == kFp8Fnuz ? (bytes.at[0] & 0xff) == 0x80 : (bytes.at[0] & 0x7f) == 0x7f;
}

// Two spread e4m3fn as 16-bit numbers, exactly. Their bits move below the wider exponent, and a
// product mends its bias. That leaves no subnormals, which an MI250's matrix cores would flush.
DEVICE uint32_t widen_fp8(Half, uint32_t bytes) {
  return times_2_to_8(Half{}, fp8_as_halves(bytes));
}

DEVICE uint32_t widen_fp8(BFloat16, uint32_t bytes) {
  return times_2_to_120(BFloat16{}, (bytes & 0x80008000) | (bytes >> 4 & 0x07f007f0));
}

// The first or the second eight of sixteen e4m3fn.
template <typename T>
DEVICE Chunk widen_fp8_half(const Chunk& bytes, int which) {
  Chunk wide;
  UNROLL for (int w = 0; w < 4; ++w) {
    const uint32_t word = bytes.at[2 * which + w / 2];
    wide.at[w] = widen_fp8(T{}, spread(word, w % 2 * 2, word, w % 2 * 2 + 1));
  }
  return wide;
}
