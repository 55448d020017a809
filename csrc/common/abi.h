// The host's side of every entry point. Each returns 0, a runtime error code, or one of these.
#pragma once

#include <atomic>

#include "tile.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kBadShape = -1;
constexpr int kNoMatrixInstructions = -2;

enum Dtype : int32_t { kHalf = 0, kBFloat16 = 1 };

inline bool is_aligned(const void* pointer) { return (uintptr_t)pointer % sizeof(Chunk) == 0; }

// Since ROCm 7, the last error may be an old one of another library's. It is not this launch's.
template <typename Args>
int launch(void (*kernel)(Args), int workgroups, int threads, cudaStream_t stream, const Args& a) {
  (void)cudaGetLastError();
  kernel<<<workgroups, threads, 0, stream>>>(a);
  return cudaGetLastError();
}

// The wave width of the current device, if it can run the kernels that use tile.h.
inline int require_tile(int& wave) {
  constexpr int kRemembered = 64;
  static std::atomic<int> waves[kRemembered];  // asking the runtime takes milliseconds
  int device = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  if (device < kRemembered && (wave = waves[device])) return 0;
  cudaDeviceProp properties;
  if (const int error = cudaGetDeviceProperties(&properties, device)) return error;
  if (!tile::has_tile(properties)) return kNoMatrixInstructions;
  wave = properties.warpSize;
  if (device < kRemembered) waves[device] = wave;
  return 0;
}
