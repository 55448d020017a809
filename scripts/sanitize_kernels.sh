#!/usr/bin/env bash
# Run the native kernels' tests under NVIDIA's compute-sanitizer: memcheck, racecheck and synccheck.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 # so that each tensor ends where its allocation does
for tool in ${@:-memcheck racecheck synccheck}; do
  # racecheck aborts in the cuBLAS GEMM that this one test calls, even with none of our code.
  [ "$tool" = racecheck ] && tests="not outgrows_the_scratch" || tests=""
  compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=paged_attention --kernel-name kns=merge_parts --kernel-name kns=skinny \
    --kernel-name kns=packed --kernel-name kns=latent_attention \
    "${PYTHON:-python3}" -m pytest -q -m gpu -k "$tests" \
    tests/native/test_{kernels,fp8_kernels,folded_gemm,packed_kernels,latent_attention}.py
done
