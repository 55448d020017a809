// What differs between vendors when GPUs share memory: ordering, clocks, allocation and links.
#pragma once

#include "device.h"

enum Link : int32_t { kNoLink, kReachable, kDirect };  // mirrored in kernels/native/all_reduce.py

#if defined(__HIP_PLATFORM_AMD__)

// Lets another wave release this one's stores, after a barrier. On CDNA that alone waits for none.
DEVICE void finish_stores() {
#if defined(__GFX9__)
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_waitcnt(0);
#endif
}

// All of these are at system scope, which is the only one that reaches other GPUs.
DEVICE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

DEVICE void store_release(uint32_t* to, uint32_t value) {
  __hip_atomic_store(to, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE uint32_t load_relaxed(uint32_t* from) {
  return __hip_atomic_load(from, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE void pause_briefly() { __builtin_amdgcn_s_sleep(1); }
DEVICE int64_t ticks() { return wall_clock64(); }

inline int ticks_per_millisecond(int device, int32_t& rate) {
  return hipDeviceGetAttribute(&rate, hipDeviceAttributeWallClockRate, device);
}

// Uncached: a GPU's L2 does not see what its peers write.
inline int allocate_shared(void** memory, size_t bytes) {
  return hipExtMallocWithFlags(memory, bytes, hipDeviceMallocUncached);
}

inline bool is_direct(int device, int peer) {
  constexpr uint32_t kXgmi = 4;  // HSA_AMD_LINK_INFO_TYPE_XGMI
  uint32_t type = 0, hops = 0;
  return !hipExtGetLinkTypeAndHopCount(device, peer, &type, &hops) && type == kXgmi && hops == 1;
}

#else

DEVICE void finish_stores() {}
DEVICE void acquire_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

DEVICE void store_release(uint32_t* to, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

DEVICE uint32_t load_relaxed(uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void pause_briefly() {}

DEVICE int64_t ticks() {
  int64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

inline int ticks_per_millisecond(int, int32_t& rate) { return rate = 1000000, 0; }
inline int allocate_shared(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }

// NVLink carries atomics, and PCIe does not.
inline bool is_direct(int device, int peer) {
  int found = 0;
  return !cudaDeviceGetP2PAttribute(&found, cudaDevP2PAttrNativeAtomicSupported, device, peer) &&
         found;
}

#endif
