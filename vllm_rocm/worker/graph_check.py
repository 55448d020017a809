"""Compares replayed graphs with the same steps run eagerly.

Some ROCm releases corrupt replays in one process and not in the next, so no verdict is kept.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.cases import FP8_TOLERANCE, relative_error
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.plan import SCRATCH_PAGE
from vllm_rocm.worker.graphs import StepGraphs
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Room, Rows, StepLayout, TargetParts
from vllm_rocm.worker.step_sampler import Forward

Output = TypeVar("Output", Forward, Tensor)
_MOST_SEQUENCES = 4
_MOST_STEPS = 2  # the second reads what the first wrote
# Both run the same kernels, so the bits are usually equal. But the vendor's GEMM may add in another
# order, and FP8 and the layers after it enlarge that. Garbage has an error of about 1.
_TOLERANCE = 2 * FP8_TOLERANCE


def replays_are_right(
    graphs: StepGraphs[Output],
    run: Callable[[StepLayout, Tensor], Output],
    tables: SlotTables,
    cache: KVCache,
    target_parts: TargetParts,
    vocab_size: int,
) -> bool:
    """Of the smallest and largest graphs. Call it before any request, on all ranks at once."""
    steps = min(_MOST_STEPS, tables.block_size, tables.max_len)
    first_page, num_tables, device = SCRATCH_PAGE + 1, len(tables.pages), tables.tokens.device

    def outputs(size: int | Room, *, replay: bool) -> list[Tensor]:
        room = cache.num_pages // (num_tables + tables.state_pages.shape[1])
        most = size if isinstance(size, int) else size.tokens // steps
        count = min(_MOST_SEQUENCES, most, tables.spare_slot, room)
        slots, found = np.arange(count, dtype=np.int32), []
        # Unlike the padding that was captured, so that a graph that reads stale inputs shows.
        ids = np.arange(1, 1 + count * (steps + 1), dtype=np.int32).reshape(count, -1) % vocab_size
        tokens, pages = tables.tokens[:count, : steps + 1], tables.pages[:, :count, 0]
        computed, states = tables.computed[:count], tables.state_pages[:count]
        kv = [stack[:, :, : first_page + pages.numel()] for stack in cache.stacks]
        with _restored(tokens, pages, states, computed, *kv):
            tokens.copy_(upload(ids, device))
            free = upload(np.arange(pages.numel() + states.numel()) + first_page, device)
            pages.copy_(free[: pages.numel()].view(pages.shape))
            states.copy_(free[pages.numel() :].view(states.shape))
            for step in range(steps if isinstance(size, int) else 1):
                computed.fill_(step)
                new, spare = np.ones_like(slots), tables.spare_slot
                if isinstance(size, Room):  # decodes, and then prompts
                    new[min(count // 2, size.decodes) :] = steps
                rows = Rows(slots, new, new + step, slots, np.zeros_like(slots))
                padded = (
                    rows.padded_to(size, spare)
                    if isinstance(size, int)
                    else rows.spread_over(size, spare)
                )
                layout = StepLayout.of(padded, target_parts)
                output = (
                    graphs.replay(layout) if replay else run(layout, upload(layout.values, device))
                )
                found += [each[:count].float().clone() for each in _tensors(output)]
        return found

    # No early end: the other ranks would wait in their next collective.
    sizes: list[int | Room] = [*sorted({graphs.sizes[False][0], graphs.sizes[False][-1]})]
    sizes += graphs.rooms[-1:] if steps > 1 else []
    verdicts = [
        all(map(_agree, outputs(size, replay=True), outputs(size, replay=False))) for size in sizes
    ]
    graphs.replays = graphs.prompt_replays = 0
    return all(verdicts)


def _tensors(output: Forward | Tensor) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    return [output.last_hidden, output.slots, output.seq_lens, output.token_slots]


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    """A model that overflows does so either way, and that is no fault of the graph."""
    finite = eager.isfinite()
    if not torch.equal(finite, replayed.isfinite()):
        return False
    return relative_error(replayed[finite][None], eager[finite][None]) <= _TOLERANCE


@contextmanager
def _restored(*views: Tensor) -> Iterator[None]:
    before = [view.clone() for view in views]
    yield
    for view, saved in zip(views, before, strict=True):
        view.copy_(saved)
