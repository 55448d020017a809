// The host's side of every entry point. Each returns 0, a runtime error code, or one of these.
#pragma once

#include <atomic>

#include "tile.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int32_t vllm_rocm_launches_early;  // the platform sets it

constexpr int kBadShape = -1;
constexpr int kNoMatrixInstructions = -2;
constexpr int kNoSuchFp8 = -3;

inline bool is_16_bit(int32_t dtype) { return dtype == kHalf || dtype == kBFloat16; }
inline bool is_fp8(int32_t dtype) { return dtype == kFp8Fn || dtype == kFp8Fnuz; }

inline bool is_aligned(const void* pointer) { return (uintptr_t)pointer % sizeof(Chunk) == 0; }

// Since ROCm 7, the last error may be an old one of another library's. It is not this launch's.
template <typename Args>
int launch(void (*kernel)(Args), int workgroups, int threads, cudaStream_t stream, const Args& a) {
  (void)cudaGetLastError();
  kernel<<<workgroups, threads, 0, stream>>>(a);
  return cudaGetLastError();
}

// From Hopper on, this may start the kernel while the ones before it still run. It must call
// `wait_for_inputs`, and until then write nothing and read only weights and the step's tables.
template <typename Args>
int launch_early(void (*kernel)(Args), int workgroups, int threads, cudaStream_t stream,
                 const Args& a) {
#if !defined(__HIP_PLATFORM_AMD__)
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(workgroups), dim3(threads), 0, stream, &early, 1};
  if (vllm_rocm_launches_early) return cudaLaunchKernelEx(&config, kernel, a);
#endif
  return launch(kernel, workgroups, threads, stream, a);
}

struct alignas(8) Card {
  int32_t wave;
  Dtype fp8;  // that its matrix instructions take
};

// The current device, if it can run the kernels that use tile.h.
inline int require_tile(Card& card) {
  constexpr int kRemembered = 64;
  static std::atomic<Card> cards[kRemembered];  // asking the runtime takes milliseconds
  int device = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  if (device < kRemembered && (card = cards[device]).wave) return 0;
  cudaDeviceProp properties;
  if (const int error = cudaGetDeviceProperties(&properties, device)) return error;
  if (!tile::has_tile(properties)) return kNoMatrixInstructions;
  card = {properties.warpSize, tile::fp8_format(properties)};
  if (device < kRemembered) cards[device] = card;
  return 0;
}
