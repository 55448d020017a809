// Stands in for HIP's header, so that the hipified sources compile for the CPU and run there.
// The matrix builtins follow AMD's matrix instruction calculator, and know nothing of tile.h.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("lds")))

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
  int warpSize;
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

void run(dim3 grid, dim3 block, const std::function<void()>& kernel);

// Waits for the whole wave, and returns what each of its lanes passed.
const Mail* exchange(const void* value, size_t size);

inline int lane() { return threadIdx.x % kWave; }

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

inline float number(_Float16 x) { return x; }
inline float number(short bfloat16) { return __builtin_bit_cast(float, (uint32_t)bfloat16 << 16); }

// gfx942 has e4m3fnuz, and the others e4m3fn.
inline float number(uint8_t fp8) {
  const bool fnuz = !strcmp(EMULATED_ARCH, "gfx942");
  if (fnuz ? fp8 == 0x80 : (fp8 & 0x7f) == 0x7f) return NAN;
  const int exponent = fp8 >> 3 & 15, mantissa = (fp8 & 7) + (exponent ? 8 : 0);
  return ldexpf(fp8 & 0x80 ? -mantissa : mantissa, std::max(exponent, 1) - (fnuz ? 11 : 10));
}

// Lane l holds row l % 16 of A and column l % 16 of B and D. With g = l / 16, its element e of A
// and B has k = k_of(g, e), and its element e of D is in row row_of(g, e).
template <typename T, int N, int M>
Vector<float, M> matrix(Vector<T, N> a, Vector<T, N> b, Vector<float, M> c, int (*k_of)(int, int),
                        int (*row_of)(int, int)) {
  struct Inputs {
    Vector<T, N> a, b;
  } own{a, b};
  const Mail* all = exchange(&own, sizeof own);
  const auto inputs = [&](int g, int index) { return (const Inputs*)&all[16 * g + index]; };
  for (int d = 0; d < M; ++d) {
    const int row = row_of(lane() / 16, d), column = lane() % 16;
    uint32_t seen[32][2], has = 0;
    for (int g = 0; g < kWave / 16; ++g) {
      for (int e = 0; e < N; ++e) {
        const float factors[2] = {number(inputs(g, row)->a[e]), number(inputs(g, column)->b[e])};
        const int k = k_of(g, e);
        if (!(has >> k & 1)) {
          c[d] += factors[0] * factors[1];
        } else if (memcmp(seen[k], factors, sizeof factors)) {
          c[d] = NAN;  // lanes that must hold the same data do not
        }
        memcpy(seen[k], factors, sizeof factors);
        has |= 1u << k;
      }
    }
  }
  return c;
}

}  // namespace emulator

#define hipLaunchKernelGGL(kernel, grid, block, lds, stream, ...) \
  emulator::run(grid, block, [&] { kernel(__VA_ARGS__); })

template <typename T>
T __shfl_xor(T value, int mask, int width) {
  const emulator::Mail* all = emulator::exchange(&value, sizeof value);
  const int other = emulator::lane() ^ mask;
  const bool reachable = other / width == emulator::lane() / width && other < emulator::kWave;
  return reachable ? *(const T*)&all[other] : value;
}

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

#define MATRIX_BUILTIN(name, T, N, M, k, row, ...)                                        \
  inline emulator::Vector<float, M> __builtin_amdgcn_##name(                              \
      emulator::Vector<T, N> a, emulator::Vector<T, N> b,                                 \
      emulator::Vector<float, M> c __VA_OPT__(, ) __VA_ARGS__) {                          \
    return emulator::matrix<T, N, M>(                                                     \
        a, b, c, [](int g, int e) { return k; }, [](int g, int e) { return row; });       \
  }

// Eight FP8 come packed in one operand.
#define FP8_BUILTIN(name, Packed, M, k, row, ...)                                           \
  inline emulator::Vector<float, M> __builtin_amdgcn_##name(                                \
      Packed a, Packed b, emulator::Vector<float, M> c __VA_OPT__(, ) __VA_ARGS__) {        \
    using Bytes = emulator::Vector<uint8_t, 8>;                                             \
    return emulator::matrix<uint8_t, 8, M>(                                                 \
        __builtin_bit_cast(Bytes, a), __builtin_bit_cast(Bytes, b), c,                      \
        [](int g, int e) { return k; }, [](int g, int e) { return row; });                  \
  }

#if defined(__gfx942__)
FP8_BUILTIN(mfma_f32_16x16x32_fp8_fp8, long, 4, 8 * g + e, 4 * g + e, int, int, int)
MATRIX_BUILTIN(mfma_f32_16x16x16f16, _Float16, 4, 4, 4 * g + e, 4 * g + e, int, int, int)
MATRIX_BUILTIN(mfma_f32_16x16x16bf16_1k, short, 4, 4, 4 * g + e, 4 * g + e, int, int, int)
#elif defined(__gfx1100__)
MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32, _Float16, 16, 8, e, 2 * e + g)
MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32, short, 16, 8, e, 2 * e + g)
#elif defined(__gfx1201__)
using TwoInts = emulator::Vector<int, 2>;
FP8_BUILTIN(wmma_f32_16x16x16_fp8_fp8_w32_gfx12, TwoInts, 8, 8 * g + e, 8 * g + e)
MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32_gfx12, _Float16, 8, 8, e / 4 * 8 + 4 * g + e % 4,
               8 * g + e)
MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32_gfx12, short, 8, 8, e / 4 * 8 + 4 * g + e % 4,
               8 * g + e)
#endif
