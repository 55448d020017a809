"""Runs one kernel against the reference, and times it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.probe import Kernel, Probe
from vllm_rocm.tuning.verdicts import CRASHED, FAILED, OK, WRONG, Verdict

Note = Callable[[], AbstractContextManager[None]]


def judge(
    kernels: Sequence[Kernel],
    probes: Sequence[Probe],
    expected: Sequence[Sequence[Matrix]],
    device: DeviceSpec,
    repeats: int,
    on_trial: Note,
    graphs_on_trial: Note,
) -> Verdict:
    """One kernel, as bound for each use. All are checked, and with `repeats` the first is timed.

    Only what happens within `on_trial` is held against the kernel.
    """
    try:
        with on_trial():
            found = [pair for each in map(_errors, kernels, probes, expected) for pair in each]
    except (torch.OutOfMemoryError, MemoryError):
        raise  # that says nothing of the kernel
    except Exception as failure:  # compilers and drivers raise many kinds
        return Verdict(FAILED if still_works(device) else CRASHED, detail=words_of(failure))
    for error, tolerance in found:
        if not error <= tolerance:
            detail = f"its error is {error:.2g}, and rounding explains {tolerance:.2g}"
            return Verdict(WRONG, error if math.isfinite(error) else None, detail=detail)
    error = max(error for error, _ in found)
    if not repeats:
        return Verdict(OK, error)
    try:
        calls, moved = probes[0].timed(kernels[0])
        with on_trial():  # eagerly first, so that a fault at these sizes is not blamed on graphs
            for call in calls:  # each may take another path, as the experts' routes do
                call()
            if device.is_gpu:
                torch.cuda.synchronize()
        with graphs_on_trial() if probes[0].in_graphs else on_trial():
            took = microseconds(calls, repeats, graph=probes[0].in_graphs)
    except RuntimeError as failure:  # too little free memory, or a runtime that cannot capture
        if not still_works(device):
            return Verdict(CRASHED, detail=words_of(failure))
        return Verdict(OK, error, detail=f"It could not be timed. {words_of(failure)}")
    return Verdict(OK, error, round(took, 2), round(moved / took / 1e3, 1))


def _errors(kernel: Kernel, probe: Probe, expected: Sequence[Matrix]) -> list[tuple[float, float]]:
    """Of each output, with what rounding explains."""
    each, errors = probe.tolerance, list(map(relative_error, probe.outputs(kernel), expected))
    return list(
        zip(errors, each if isinstance(each, Sequence) else [each] * len(errors), strict=True)
    )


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
