// Stands in for HIP's header, so that the hipified sources compile for the CPU and run there.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("lds")))
#define HIP_DYNAMIC_SHARED(Type, name) Type* const name = (Type*)emulator::dynamic_lds;

using hipError_t = int;
using hipStream_t = void*;
using std::max;
using std::min;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};

struct hipDeviceProp_t {
  char gcnArchName[256];
  int warpSize, multiProcessorCount;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

hipError_t hipGetDevice(int* device);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);
void __syncthreads();

namespace emulator {

constexpr int kWave = EMULATED_WAVE;
constexpr int kMailBytes = 128;
struct alignas(32) Mail {
  char bytes[kMailBytes];
};

extern char* dynamic_lds;

void run(dim3 grid, dim3 block, int lds_bytes, const std::function<void()>& kernel);

// Waits for the whole wave, and returns what each of its lanes passed.
const Mail* exchange(const void* value, size_t size);

inline int lane() { return threadIdx.x % kWave; }

}  // namespace emulator

#define hipLaunchKernelGGL(kernel, grid, block, lds, stream, ...) \
  emulator::run(grid, block, lds, [&] { kernel(__VA_ARGS__); })

#include "../instructions.h"

inline void __builtin_amdgcn_sched_barrier(int) {}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }

// A rank is a thread with its own copy of the library, so a handle can be a plain pointer.
struct hipIpcMemHandle_t {
  char bytes[64];
};
enum { hipMemcpyHostToDevice, hipIpcMemLazyEnablePeerAccess, hipDeviceAttributeWallClockRate };
constexpr unsigned hipDeviceMallocUncached = 3;

inline hipError_t hipExtMallocWithFlags(void** to, size_t bytes, unsigned) {
  return memset(*to = aligned_alloc(256, bytes), 0xab, bytes), 0;
}
inline hipError_t hipMemcpy(void* to, const void* from, size_t n, int) {
  return memcpy(to, from, n), 0;
}
inline hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* to, void* p) { return memcpy(to, &p, 8), 0; }
inline hipError_t hipIpcOpenMemHandle(void** to, hipIpcMemHandle_t handle, unsigned) {
  return memcpy(to, &handle, 8), 0;
}
inline hipError_t hipDeviceSynchronize() { return 0; }
inline hipError_t hipDeviceGetAttribute(int* kilohertz, int, int) { return *kilohertz = 1000, 0; }

// From device 0, devices 1 to 7 are one hop of XGMI away, 8 is two, 9 is on PCIe, 10 out of reach.
inline hipError_t hipDeviceCanAccessPeer(int* can, int, int peer) { return *can = peer < 10, 0; }
inline hipError_t hipExtGetLinkTypeAndHopCount(int, int peer, uint32_t* type, uint32_t* hops) {
  return *type = peer < 9 ? 4 : 2, *hops = peer == 8 ? 2 : 1, 0;
}

#define __HIP_MEMORY_SCOPE_SYSTEM
#define __hip_atomic_store(to, value, order, scope) __atomic_store_n(to, value, order)
#define __hip_atomic_load(from, order, scope) __atomic_load_n(from, order)
void __builtin_amdgcn_fence(int order, const char* scope);
void __builtin_amdgcn_s_sleep(int);
long long wall_clock64();
