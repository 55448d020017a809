"""Runs one kernel against the reference, and times it."""

import math

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.tuning.probes import Probe
from vllm_rocm.tuning.verdicts import CRASHED, FAILED, OK, WRONG, Verdict


def judge(
    kernel: Kernel, probe: Probe, expected: list[Tensor], device: DeviceSpec, repeats: int
) -> Verdict:
    """Running out of memory says nothing of the kernel, so it is raised, as is a full disk."""
    try:
        error = max(map(relative_error, probe.outputs(kernel), expected))
        if not error <= probe.tolerance:
            detail = f"its error is {error:.2g}, and rounding explains {probe.tolerance:.2g}"
            return Verdict(WRONG, error if math.isfinite(error) else None, detail=detail)
        if not device.is_gpu:
            return Verdict(OK, error)
        try:
            calls, moved = probe.timed(kernel)
            took = microseconds(calls, repeats, graph=True)
        except torch.OutOfMemoryError:
            return Verdict(OK, error, detail="too little memory was free to time it")
        return Verdict(OK, error, round(took, 2), round(moved / took / 1e3, 1))
    except (torch.OutOfMemoryError, MemoryError, OSError):
        raise
    except Exception as failure:  # compilers and drivers raise many kinds
        detail = f"{type(failure).__name__}: {str(failure).strip()[-500:]}"
        return Verdict(FAILED if _still_works(device) else CRASHED, detail=detail)


def _still_works(device: DeviceSpec) -> bool:
    """After a bad address, every later call to the GPU fails too."""
    try:
        torch.ones(1, device=device.torch_device).item()
    except RuntimeError:
        return False
    return True
