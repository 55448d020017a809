"""Steps as captured graphs: decodes at a range of batch sizes, and steps with short prompts."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.kernels.capture import capture, capture_stream
from vllm_rocm.kernels.transfer import staged, upload
from vllm_rocm.worker.step_layout import PROMPT_ROWS, Room, Rows, StepLayout

Output = TypeVar("Output")
_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))
_SHARING_SIZES = (4, 8, *range(16, 256, 16), *range(256, 513, 64))
_PROMPT_TOKENS = (16, 32, 48, *range(64, 257, 32), 320, 384, 512)
_NARROW_MODELS_TOKENS = (768, 1024, 1536, 2048)  # their launches outlast their work for longer
_MOST_PROMPT_NUMBERS = 512 * 4096  # tokens times the hidden size
_MOST_DECODES_BESIDE_PROMPTS = 256


class _Key(NamedTuple):
    tokens: int
    decodes: int
    has_prompts: bool
    sharing: bool
    adapted: bool

    @staticmethod
    def of(layout: StepLayout) -> "_Key":
        kind = layout.is_spread, layout.prefix_results > 0, layout.adapted
        return _Key(layout.num_tokens, layout.num_decodes, *kind)


def graph_sizes(limits: SchedulerConfig, *, sharing: bool) -> list[int]:
    """Larger batches keep the GPU busy for longer than their launches take."""
    largest, sizes = limits.max_num_seqs, [*(_SHARING_SIZES if sharing else _SIZES)]
    if (drafts := limits.speculation) and not sharing:
        rows = drafts.num_speculative_tokens + 1
        verified = rows * min(largest, drafts.disable_by_batch_size)
        largest = min(max(largest, verified), limits.max_num_batched_tokens)
        sizes += [rows, 2 * rows, 3 * rows]
    return sorted({min(size, largest) for size in sizes})


def prompt_rooms(limits: SchedulerConfig, longest: int, hidden_size: int) -> list[Room]:
    """`longest` is the most that a row can hold, the one for spare tokens too."""
    more = (size for size in _NARROW_MODELS_TOKENS if size * hidden_size <= _MOST_PROMPT_NUMBERS)
    sizes = {min(size, limits.max_num_batched_tokens, longest) for size in (*_PROMPT_TOKENS, *more)}
    decodes = min(graph_sizes(limits, sharing=False)[-1], _MOST_DECODES_BESIDE_PROMPTS)
    return [Room(size, min(size - 2, decodes)) for size in sorted(sizes) if size > 1]


class StepGraphs(Generic[Output]):
    def __init__(
        self,
        run: Callable[[StepLayout, Tensor], Output],
        layouts: list[StepLayout],
        device: torch.device,
    ) -> None:
        self.replays = self.prompt_replays = 0  # of steps with no prompt, and with some
        keys = set(map(_Key.of, layouts))
        self.rooms = sorted({Room(key.tokens, key.decodes) for key in keys if key.has_prompts})
        self.sizes = {  # by whether they share prefixes
            sharing: sorted({k.decodes for k in keys if k.sharing == sharing and not k.has_prompts})
            for sharing in (False, True)
        }
        self._graphs: dict[_Key, tuple[Tensor, torch.cuda.CUDAGraph, Output]] = {}
        self._latest: StepLayout | None = None
        pool = torch.cuda.graph_pool_handle()
        with capture_stream():
            # Largest first, so that the smaller graphs fit in the memory that it took.
            for layout in sorted(layouts, key=lambda layout: -layout.num_tokens):
                values = upload(layout.values, device)
                graph, output = capture(partial(run, layout, values), pool)
                self._graphs[_Key.of(layout)] = (values, graph, output)

    def size_for(self, rows: int, *, sharing: bool) -> int | None:
        sizes = self.sizes[sharing]
        index = bisect.bisect_left(sizes, rows)
        return sizes[index] if index < len(sizes) else None

    def room_for(self, rows: Rows) -> Room | None:
        """For rows of which some have several tokens."""
        index = bisect.bisect_left(self.rooms, (int(rows.num_new.sum()), 0))
        if index == len(self.rooms) or len(rows.slots) - rows.num_decodes > PROMPT_ROWS:
            return None
        return self.rooms[index] if rows.num_decodes <= self.rooms[index].decodes else None

    def replay(self, layout: StepLayout) -> Output:
        """The graphs share their memory: use the output before the next replay is queued."""
        values, graph, output = self._graphs[_Key.of(layout)]
        if layout is not self._latest:
            values.copy_(staged(layout.values, values.device), non_blocking=True)
            self._latest = layout
        graph.replay()
        self.replays += not layout.is_spread
        self.prompt_replays += layout.is_spread
        return output
