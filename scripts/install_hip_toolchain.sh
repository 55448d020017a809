#!/usr/bin/env bash
# Assemble in .hip/ a HIP toolchain that needs neither ROCm nor an AMD card, for tests/native.
# For Debian 12. It needs micromamba, and a Python with Triton, whose wheel has HIP's headers.
set -euo pipefail
python=${1:-.venv/bin/python}
root=$(cd "$(dirname "$0")/.." && pwd)/.hip
llvm=/usr/lib/llvm-22/bin

command -v micromamba >/dev/null || { echo "$0 needs micromamba on the PATH" >&2; exit 1; }
if [ ! -x $llvm/clang++ ] || [ ! -x $llvm/ld.lld ] || [ ! -x $llvm/clang-offload-bundler ] ||
  [ ! -x $llvm/llvm-objdump ]; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends g++ clang-22 clang-tools-22 lld-22 llvm-22
fi

# Their versions differ, so each has a prefix of its own.
[ -d "$root/device-libs/lib/amdgcn" ] ||
  micromamba create -y -q -p "$root/device-libs" -c conda-forge --no-deps rocm-device-libs=6.4.3
[ -e "$root/runtime/lib/libamdhip64.so" ] ||
  micromamba create -y -q -p "$root/runtime" -c conda-forge hip-runtime-amd=6.3.3

mkdir -p "$root/bin"
ln -sfn $llvm "$root/llvm"
ln -sfn "$("$python" -c 'import triton; print(triton.__path__[0])')/backends/amd/include" "$root/include"
printf 'HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=1\nHIP_VERSION_PATCH=0\n' >"$root/bin/.hipVersion"

# ROCm's hipcc is a wrapper around clang too.
cat >"$root/bin/hipcc" <<'HIPCC'
#!/bin/sh
root=$(cd "$(dirname "$0")/.." && pwd)
PATH="$root/llvm:$PATH" exec clang++ --hip-link --rocm-path="$root" -I"$root/include" \
  --rocm-device-lib-path="$root/device-libs/lib/amdgcn/bitcode" "$@"
HIPCC
chmod +x "$root/bin/hipcc"
