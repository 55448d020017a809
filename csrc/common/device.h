// What differs between vendors in a wave: its width, its shuffles and its loads.
// The sources are spelt for CUDA, and hipify renames the runtime's calls for AMD.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>
#include <string.h>

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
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

DEVICE Chunk load_chunk(const void* from) { return *(const Chunk*)from; }

#if defined(__HIP_PLATFORM_AMD__)

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <typename To, typename From>
DEVICE To as(const From& from) {
  return __builtin_bit_cast(To, from);
}

// For a value that all lanes have alike. What follows from it is then worked out once for the wave.
DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// `count` numbers, under 4 GiB, past a uniform address. The load itself can add so short an offset.
template <typename T>
DEVICE const T* past(const T* base, int count) {
  return (const T*)((const char*)base + (uint32_t)count * (uint32_t)sizeof(T));
}

// DPP: an instruction reads its operand from another lane in the same row of 16.
template <int CONTROL, typename T>
DEVICE T in_row(T value) {
  return as<T>(__builtin_amdgcn_update_dpp(0, as<int>(value), CONTROL, 0xf, 0xf, true));
}

// `mask` is a constant. The general shuffle takes a trip to the LDS, so it is the last resort.
template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  constexpr int kXor1 = 0xb1, kXor2 = 0x4e, kXor3 = 0x1b, kXor7 = 0x141, kXor8 = 0x128;
  if (mask == 1) return in_row<kXor1>(value);
  if (mask == 2) return in_row<kXor2>(value);
  if (mask == 4) return in_row<kXor3>(in_row<kXor7>(value));
  if (mask == 8) return in_row<kXor8>(value);
#if !defined(__GFX9__)
  const uint32_t own = as<uint32_t>(value);
  if (mask == 16) return as<T>(__builtin_amdgcn_permlanex16(0, own, 0x76543210, 0xfedcba98, 1, 1));
#endif
  return __shfl_xor(value, mask, kWave);
}

// Byte i of the result is the byte that nibble i of `picks` names, of the eight in both words.
DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks) {
  const uint32_t wide = (picks & 0xff) | (picks & 0xff00) << 8;
  return __builtin_amdgcn_perm(second, first, (wide | wide << 4) & 0x0f0f0f0f);
}

// The compiler works this out here, and so frees the registers that it comes from.
template <typename T>
DEVICE void settle(T& x) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(x)::"memory");
#endif
}

// (x & mask) | more. The instruction takes one constant at most, so the mask goes in a register.
DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t more) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm("" : "+v"(mask));
#endif
  return (x & mask) | more;
}

// For data that is read once, and so should not push anything out of the caches.
template <int N>
DEVICE Words<N> load_once(const void* from) {
  return as<Words<N>>(__builtin_nontemporal_load((const Vector<uint32_t, N>*)from));
}

// Brings a line of 128 bytes into the L2 cache, where there is an instruction for that.
DEVICE void prefetch(const void*) {}

// The compiler moves no instruction across this, and so keeps fewer results in registers.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Kernels do not overlap here. See `launch_early`.
DEVICE void wait_for_inputs() {}
DEVICE void wait_before_the_next_starts() {}

#else

#define HIP_DYNAMIC_SHARED(Type, name) extern __shared__ Type name[];

DEVICE int uniform(int value) { return value; }

template <typename T>
DEVICE const T* past(const T* base, int count) {
  return base + count;
}

template <typename T>
DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

// Not with shifts and masks: nvcc 13.0 has been seen to mistake one of those for another.
DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks) {
  return __byte_perm(first, second, picks);
}

DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t more) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(more));
  return x;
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

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
DEVICE void keep_order() {}
DEVICE void settle(float&) {}
DEVICE void settle(uint32_t& x) { asm volatile("" : "+r"(x)); }

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may then read this one's inputs at once.
DEVICE void wait_before_the_next_starts() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#endif
