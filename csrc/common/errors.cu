#include "abi.h"

EXPORT const char* vllm_rocm_error_text(int code) {
  if (code == kNoFp8Tile) return "this GPU has no matrix instructions for FP8";
  if (code == kOtherFp8) return "this GPU reads the other FP8 format";
  if (code == kBadShape) return "the kernel does not take this shape, type or alignment";
  if (code == kNoMatrixInstructions) return "this GPU has no matrix instructions";
  return cudaGetErrorString((cudaError_t)code);
}

int32_t vllm_rocm_launches_early = 0;
