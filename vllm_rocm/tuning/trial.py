"""Runs one kernel against the reference, and times it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.fp8 import Matrix
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.tuning.probes import Probe
from vllm_rocm.tuning.verdicts import CRASHED, FAILED, OK, WRONG, Verdict

Note = Callable[[], AbstractContextManager[None]]


def judge(
    kernel: Kernel,
    probe: Probe,
    expected: Sequence[Matrix],
    device: DeviceSpec,
    repeats: int,
    on_trial: Note,
    graphs_on_trial: Note,
) -> Verdict:
    """With no `repeats` it is not timed. Only what happens within `on_trial` is held against it."""
    try:
        with on_trial():
            errors = list(map(relative_error, probe.outputs(kernel), expected))
    except (torch.OutOfMemoryError, MemoryError):
        raise  # that says nothing of the kernel
    except Exception as failure:  # compilers and drivers raise many kinds
        return Verdict(FAILED if still_works(device) else CRASHED, detail=words_of(failure))
    each = probe.tolerance
    tolerances = each if isinstance(each, Sequence) else [each] * len(errors)
    for error, tolerance in zip(errors, tolerances, strict=True):
        if not error <= tolerance:
            detail = f"its error is {error:.2g}, and rounding explains {tolerance:.2g}"
            return Verdict(WRONG, error if math.isfinite(error) else None, detail=detail)
    error = max(errors)
    if not repeats:
        return Verdict(OK, error)
    try:
        calls, moved = probe.timed(kernel)
        with on_trial():  # eagerly first, so that a fault at these sizes is not blamed on graphs
            for call in calls:  # each may take another path, as the experts' routes do
                call()
            if device.is_gpu:
                torch.cuda.synchronize()
        with graphs_on_trial():
            took = microseconds(calls, repeats, graph=True)
    except RuntimeError as failure:  # too little free memory, or a runtime that cannot capture
        if not still_works(device):
            return Verdict(CRASHED, detail=words_of(failure))
        return Verdict(OK, error, detail=f"It could not be timed. {words_of(failure)}")
    return Verdict(OK, error, round(took, 2), round(moved / took / 1e3, 1))


def words_of(failure: Exception) -> str:
    return f"{type(failure).__name__}: {str(failure).strip()[-500:]}"


def still_works(device: DeviceSpec) -> bool:
    """After a bad address, every later call to the GPU fails too. Other errors show only once."""
    for _ in range(2):
        try:
            return bool(torch.ones(1, device=device.torch_device).item())
        except RuntimeError:
            continue
    return False
