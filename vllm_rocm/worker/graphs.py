"""Decode steps as captured graphs, one for each of a range of batch sizes."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from vllm_rocm.kernels.capture import capture, capture_stream
from vllm_rocm.worker.step_layout import StepLayout
from vllm_rocm.worker.transfer import staged, upload

Output = TypeVar("Output")
_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))


def graph_sizes(max_num_seqs: int) -> list[int]:
    """Larger batches keep the GPU busy for longer than their launches take."""
    return sorted({min(size, max_num_seqs) for size in _SIZES})


class DecodeGraphs(Generic[Output]):
    def __init__(
        self,
        run: Callable[[StepLayout, Tensor], Output],
        layouts: list[StepLayout],
        device: torch.device,
    ) -> None:
        self.replays = 0
        self._sizes = sorted(layout.num_decodes for layout in layouts)
        self._graphs: dict[int, tuple[Tensor, torch.cuda.CUDAGraph, Output]] = {}
        pool = torch.cuda.graph_pool_handle()
        with capture_stream():
            # Largest first, so that the smaller graphs fit in the memory that it took.
            for layout in sorted(layouts, key=lambda layout: -layout.num_decodes):
                values = upload(layout.values, device)
                graph, output = capture(partial(run, layout, values), pool)
                self._graphs[layout.num_decodes] = (values, graph, output)

    def size_for(self, rows: int) -> int | None:
        index = bisect.bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, layout: StepLayout) -> Output:
        """The graphs share their memory: use the output before the next replay is queued."""
        values, graph, output = self._graphs[layout.num_decodes]
        values.copy_(staged(layout.values, values.device), non_blocking=True)
        graph.replay()
        self.replays += 1
        return output
