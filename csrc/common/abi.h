// The host's side of every entry point. Each returns 0, a runtime error code, or one of these.
#pragma once

#include <atomic>

#include "tile.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kBadShape = -1;
constexpr int kNoMatrixInstructions = -2;

enum Dtype : int32_t { kHalf = 0, kBFloat16 = 1 };

inline bool is_aligned(const void* pointer) { return (uintptr_t)pointer % sizeof(Chunk) == 0; }

// 0 if the current device can run the kernels that use tile.h.
inline int require_tile() {
  static std::atomic<uint64_t> known_good{0};  // a bit for each device; asking takes milliseconds
  int device = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  const uint64_t bit = device < 64 ? 1ull << device : 0;
  if (known_good & bit) return 0;
  cudaDeviceProp properties;
  if (const int error = cudaGetDeviceProperties(&properties, device)) return error;
  if (!tile::has_tile(properties)) return kNoMatrixInstructions;
  known_good |= bit;
  return 0;
}
