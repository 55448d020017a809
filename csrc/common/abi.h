// The host's side of every entry point. Each returns 0, a runtime error code, or one of these.
#pragma once

#include <atomic>

#include "tile.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int32_t vllm_rocm_launches_early;  // the platform sets it

constexpr int kBadShape = -1;
constexpr int kNoMatrixInstructions = -2;
constexpr int kNoFp8Tile = -3;
constexpr int kOtherFp8 = -4;

inline bool is_16_bit(int32_t dtype) { return dtype == kHalf || dtype == kBFloat16; }
inline bool is_fp8(int32_t dtype) { return dtype == kFp8Fn || dtype == kFp8Fnuz; }

inline bool is_aligned(const void* pointer) { return (uintptr_t)pointer % sizeof(Chunk) == 0; }

// Since ROCm 7, the last error may be an old one of another library's. It is not this launch's.
template <typename Args>
int launch(void (*kernel)(Args), int workgroups, int threads, cudaStream_t stream, const Args& a,
           int lds_bytes = 0) {
  (void)cudaGetLastError();
  kernel<<<workgroups, threads, lds_bytes, stream>>>(a);
  return cudaGetLastError();
}

// From Hopper on, this may start the kernel while the ones before it still run. It must call
// `wait_for_inputs`, and until then write nothing and read only weights and the step's tables.
template <typename Args>
int launch_early(void (*kernel)(Args), int workgroups, int threads, cudaStream_t stream,
                 const Args& a, int lds_bytes = 0) {
#if !defined(__HIP_PLATFORM_AMD__)
  if (lds_bytes > 32 * 1024) {  // near what a kernel gets without asking
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 * 1024);
  }
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(workgroups), dim3(threads), (size_t)lds_bytes,
                                     stream,           &early,        1};
  if (vllm_rocm_launches_early) return cudaLaunchKernelEx(&config, kernel, a);
#endif
  return launch(kernel, workgroups, threads, stream, a, lds_bytes);
}

struct alignas(8) Card {
  int16_t wave, units;
  bool has_tile, has_fp8_tile;
  int16_t fp8;  // the format that fp8.h reads
};

inline int current_card(Card& card) {
  constexpr int kRemembered = 64;
  static std::atomic<Card> cards[kRemembered];  // asking the runtime takes milliseconds
  int device = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  if (device < kRemembered && (card = cards[device]).wave) return 0;
  cudaDeviceProp properties;
  if (const int error = cudaGetDeviceProperties(&properties, device)) return error;
  const Dtype fp8 = tile::fp8_format(properties);
  card.wave = properties.warpSize, card.units = properties.multiProcessorCount;
  card.has_tile = tile::has_tile(properties), card.has_fp8_tile = fp8 != kNoDtype;
  card.fp8 = card.has_fp8_tile ? fp8 : kFp8Fn;
  if (device < kRemembered) cards[device] = card;
  return 0;
}

// The current device, if it reads numbers of this type.
inline int require_format(Card& card, int32_t dtype) {
  if (const int error = current_card(card)) return error;
  return is_fp8(dtype) && dtype != card.fp8 ? kOtherFp8 : 0;
}

// And if it can run the kernels that use tile.h.
inline int require_tile(Card& card, int32_t dtype) {
  if (const int error = require_format(card, dtype)) return error;
  return card.has_tile ? 0 : kNoMatrixInstructions;
}
