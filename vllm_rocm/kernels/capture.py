"""Graph capture, and timing by it."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Output = TypeVar("Output")


@functools.cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """One for all engines: the BLAS library keeps a workspace for every stream it ever sees."""
    return torch.cuda.Stream(device_index)


@contextmanager
def capture_stream() -> Iterator[None]:
    """Where `capture` may be called. `torch.cuda.graph` would empty the caches for every graph."""
    stream, collecting = _side_stream(torch.cuda.current_device()), gc.isenabled()
    stream.wait_stream(torch.cuda.current_stream())
    gc.disable()  # collecting another engine would free GPU memory, an error during a capture
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        if collecting:
            gc.enable()
        stream.synchronize()


def capture(run: Callable[[], Output], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Output]:
    graph = torch.cuda.CUDAGraph()
    run()  # kernels compile and load at first use, which a capture cannot hold
    with torch.inference_mode(False):  # torch makes tensors here that later captures write to
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, run()
    finally:
        graph.capture_end()


def microseconds(calls: Sequence[Callable[[], object]], repeats: int, *, graph: bool) -> float:
    """The median time of one call. With `graph`, the host's launch costs are left out."""

    def run_all() -> None:
        for call in calls:
            call()

    times = []
    if graph:
        with capture_stream():
            captured, _ = capture(run_all)
            captured.replay()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
            marks[0].record()
            for mark in marks[1:]:
                captured.replay()
                mark.record()
        times = [a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(marks)]
    else:
        for _ in range(repeats + 1):
            started = time.perf_counter()
            run_all()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append((time.perf_counter() - started) * 1e6)
        del times[0]
    return float(statistics.median(times) / len(calls))


def copies_to_outlast_caches(size: int, most: int = 64) -> int:
    """How many inputs of `size` bytes to cycle through. An MI300X caches 256 MiB."""
    return min(most, -(-(2**29) // size))
