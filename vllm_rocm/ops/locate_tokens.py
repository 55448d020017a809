"""From a step's rows and the slots' tables, each token's id, position and places in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.slots import Located, SlotViews, StepRows
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.plan import SCRATCH_PAGE


@dataclass(frozen=True)
class LocateTokens(Operation):
    NAME = "locate_tokens"
    TRITON_FLAG = "triton_rope"
    CHANGES = (0,)
    EXACT = True

    @staticmethod
    def reference(computed: Tensor, views: SlotViews, rows: StepRows, moves_on: bool) -> Located:
        """With `moves_on`, it adds each row's tokens to `computed`. The last slot stays at 0."""
        slots = rows.slots.long()
        before = computed[slots] + rows.offsets
        seq_lens = before + rows.starts.diff()
        if moves_on:
            computed[slots] = seq_lens
            computed[-1].zero_()
        token = torch.arange(rows.num_tokens, device=slots.device)
        row = torch.searchsorted(rows.starts[1:].long(), token, right=True)
        slots, positions = slots[row], token + (before - rows.starts[:-1])[row]
        pages = views.pages[:, slots, positions // views.block_size]
        pages.masked_fill_(positions < views.shared[slots], SCRATCH_PAGE)
        places = torch.add(positions % views.block_size, pages, alpha=views.block_size)
        # A failed sequence runs one more step, on NO_TOKEN, before the host hears of it.
        ids, rotary_lens = views.tokens[slots, positions].clamp_(min=0), views.rotary_lens[slots]
        return Located(before, seq_lens, slots, positions, ids, rotary_lens, places.contiguous())

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.locate import locate_tokens

        return locate_tokens

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def arguments(moves_on: bool) -> tuple[Any, ...]:
            """A decode, an idle row, a chunk of which some is shared, and padding."""
            ints = partial(torch.tensor, dtype=torch.int32, device=inputs.device)
            table = (inputs.random(4, 512).float() * 20).int()
            table[:, :2] = ints([[7, 0], [0, 0], [40, 45], [0, 0]])
            pages = table[:, 16:80].abs_().unflatten(1, (2, -1)).transpose(0, 1)
            views = SlotViews(table[:, 80:], pages, table[:, 1], table[:, 2], 16)
            rows = StepRows(ints([0, 3, 2, 3]), ints([1, 0, 0, 0]), ints([0, 1, 1, 301, 304]), 304)
            return table[:, 0], views, rows, moves_on

        def outputs(kernel: Kernel) -> list[Matrix]:
            steps = map(arguments, (False, True))
            return [each for step in steps for each in self.results(kernel(*step), step)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            return [partial(kernel, *arguments(False))], 0

        return Probe(outputs, timed, tolerance=0.0)

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [each.reshape(-1, 1) for each in (*returned, arguments[0])]
