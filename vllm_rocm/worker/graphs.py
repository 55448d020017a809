"""Decode steps as captured graphs, one for each of a range of batch sizes."""

import bisect
import functools
import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from vllm_rocm.worker.step_layout import StepLayout
from vllm_rocm.worker.transfer import staged, upload

Output = TypeVar("Output")
_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))


def graph_sizes(max_num_seqs: int) -> list[int]:
    """Larger batches keep the GPU busy for longer than their launches take."""
    return sorted({min(size, max_num_seqs) for size in _SIZES})


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all engines: the BLAS library keeps a workspace for every stream it ever sees."""
    return torch.cuda.Stream(device)


class DecodeGraphs(Generic[Output]):
    def __init__(
        self,
        run: Callable[[StepLayout, Tensor], Output],
        layouts: list[StepLayout],
        device: torch.device,
    ) -> None:
        self.replays = 0
        self._sizes = sorted(layout.num_decodes for layout in layouts)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Output]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        # Collecting another engine would free GPU memory, which is an error during a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(stream):
                # Largest first, so that the smaller graphs fit in the memory that it took.
                for layout in sorted(layouts, key=lambda layout: -layout.num_decodes):
                    values, graph = upload(layout.values, device), torch.cuda.CUDAGraph()
                    run(layout, values)  # libraries load their kernels for a size at first use
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._graphs[layout.num_decodes] = (graph, values, run(layout, values))
                    finally:
                        graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        stream.synchronize()

    def size_for(self, rows: int) -> int | None:
        index = bisect.bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, layout: StepLayout) -> Output:
        """The graphs share their memory: use the output before the next replay is queued."""
        graph, values, output = self._graphs[layout.num_decodes]
        values.copy_(staged(layout.values, values.device), non_blocking=True)
        graph.replay()
        self.replays += 1
        return output
