"""Decode steps as captured graphs, one for each of a range of batch sizes."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.kernels.capture import capture, capture_stream
from vllm_rocm.kernels.transfer import staged, upload
from vllm_rocm.worker.step_layout import StepLayout

Output = TypeVar("Output")
_Key = tuple[int, bool, bool]
_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))
_SHARING_SIZES = (4, 8, *range(16, 256, 16), *range(256, 513, 64))


def graph_sizes(limits: SchedulerConfig, *, sharing: bool) -> list[int]:
    """Larger batches keep the GPU busy for longer than their launches take."""
    largest, sizes = limits.max_num_seqs, [*(_SHARING_SIZES if sharing else _SIZES)]
    if (drafts := limits.speculation) and not sharing:
        rows = drafts.num_speculative_tokens + 1
        verified = rows * min(largest, drafts.disable_by_batch_size)
        largest = min(max(largest, verified), limits.max_num_batched_tokens)
        sizes += [rows, 2 * rows, 3 * rows]
    return sorted({min(size, largest) for size in sizes})


class DecodeGraphs(Generic[Output]):
    def __init__(
        self,
        run: Callable[[StepLayout, Tensor], Output],
        layouts: list[StepLayout],
        device: torch.device,
    ) -> None:
        self.replays = 0
        self.sizes = {  # by whether they share prefixes
            sharing: sorted({rows for rows, shares, _ in map(_key, layouts) if shares == sharing})
            for sharing in (False, True)
        }
        self._graphs: dict[_Key, tuple[Tensor, torch.cuda.CUDAGraph, Output]] = {}
        pool = torch.cuda.graph_pool_handle()
        with capture_stream():
            # Largest first, so that the smaller graphs fit in the memory that it took.
            for layout in sorted(layouts, key=lambda layout: -layout.num_decodes):
                values = upload(layout.values, device)
                graph, output = capture(partial(run, layout, values), pool)
                self._graphs[_key(layout)] = (values, graph, output)

    def size_for(self, rows: int, *, sharing: bool) -> int | None:
        sizes = self.sizes[sharing]
        index = bisect.bisect_left(sizes, rows)
        return sizes[index] if index < len(sizes) else None

    def replay(self, layout: StepLayout) -> Output:
        """The graphs share their memory: use the output before the next replay is queued."""
        values, graph, output = self._graphs[_key(layout)]
        values.copy_(staged(layout.values, values.device), non_blocking=True)
        graph.replay()
        self.replays += 1
        return output


def _key(layout: StepLayout) -> _Key:
    return layout.num_decodes, layout.prefix_results > 0, layout.adapted
