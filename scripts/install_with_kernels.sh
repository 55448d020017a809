#!/usr/bin/env bash
# Install this checkout with all extras beside a ROCm torch, which is left alone. Fails unless the
# kernels were built for every target of PYTORCH_ROCM_ARCH. Dockerfile.rocm runs this.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
: "${PYTORCH_ROCM_ARCH:?must name the targets, like gfx942;gfx1100}"
cd /

"$python" -m pip install --quiet --no-cache-dir "setuptools>=77"
# pip's build isolation would hide torch, and nothing would be compiled.
"$python" -m pip install --quiet --no-cache-dir --no-build-isolation "$checkout[all]"
"$python" -c "import triton" 2>/dev/null || "$python" -m pip install --quiet --no-cache-dir "triton>=3.6"

"$python" - <<'CHECK'
from vllm_rocm import envs
from vllm_rocm.kernels.native import builder
from vllm_rocm.platforms import native, rocm

env = envs.read()
tools = native.toolchain(env)
archs = [card.arch for card in map(rocm.for_arch, env.rocm_archs) if card.runs_native]
if not (tools and archs and all(builder.find_library(builder.PREBUILT, tools.runtime, a) for a in archs)):
    raise SystemExit("The kernels were not built. That takes a ROCm torch, hipcc and a known target.")
print("Installed with kernels for", *archs)
CHECK
