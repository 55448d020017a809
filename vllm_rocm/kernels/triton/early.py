"""Lets a kernel start while the ones before it still run, like `launch_early` in csrc."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_rocm.kernels.triton.target import COMPILED

# The platform's. Only a kernel that begins with `wait_for_inputs` may be launched with them.
EARLY: dict[str, bool] = {}


@triton.jit
def wait_for_inputs() -> None:
    if COMPILED and tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()
        gdc_wait()
