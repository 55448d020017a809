"""Puts drafts before the model, and keeps those that it agrees with.

The sampler's noise depends only on a seed and a position. So the model samples at every draft's
place as it would have without drafts, and a draft is accepted if it is that sample. This is
rejection sampling: a draft passes with the probability that the model gives it, and otherwise the
token is drawn from the rest. It also leaves a seeded output as it was.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.arguments import NO_TOKEN
from vllm_rocm.kernels.states import StateBatch
from vllm_rocm.kernels.transfer import download, upload
from vllm_rocm.models.family import Model
from vllm_rocm.plan import NO_DRAFT
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows

PendingVerdicts = Callable[[], list[tuple[int, int]]]  # drafted and accepted


class Verifier:
    def __init__(self, model: Model, proposer: Proposer, tables: SlotTables, group: Group) -> None:
        self._model, self.proposer, self._tables, self._group = model, proposer, tables, group
        self.drafts_on_host: Callable[[], list[list[int]]] = list
        self._count = tables.num_drafts
        self._drafts: Tensor | None = None
        self._steps = upload(np.arange(1, self._count + 1), tables.tokens.device)

    def draft(self, rows: Rows, sequences: int) -> None:
        """For the leading ones, which have a row for their last token and one for each draft."""
        self._drafts, self.drafts_on_host = None, list
        if not sequences:
            return
        firsts = slice(0, sequences * (self._count + 1), self._count + 1)
        slots = rows.slots[firsts].copy()
        drafts = self.proposer.propose(slots, rows.max_lens[firsts])
        self._drafts = drafts = self._group.all_gather(drafts)[:, : self._count]  # rank 0's
        slot = upload(slots[:, None], drafts.device)
        self._tables.tokens[slot, self._tables.computed[slot] + self._steps] = drafts
        self.drafts_on_host = download(drafts)

    def settle(
        self,
        rows: Rows,
        hidden: Tensor,
        states: StateBatch | None,
        slots: Tensor,
        lens: Tensor,
        tokens: Tensor,
    ) -> PendingVerdicts:
        """Moves every slot and its state on, past its accepted drafts."""
        accepted, width = None, self._count + 1
        if (drafts := self._drafts) is not None:
            samples = tokens[: len(drafts) * width].view(-1, width)
            # Where no token can follow a draft, it counts as the step's own: the next step fails.
            agrees = (samples[:, :-1] == drafts) & (samples[:, 1:] != NO_TOKEN)
            accepted = agrees.cumprod(dim=1).sum(dim=1, dtype=lens.dtype)
        self.proposer.observe(rows, hidden, accepted)
        self._tables.computed[slots] = lens
        if accepted is None:
            return list
        if states is not None:
            self._model.keep_drafts(states, accepted)
        firsts = slice(0, len(accepted) * width, width)
        self._tables.computed[slots[firsts]] = lens[firsts] + accepted
        proposed, counts = self.drafts_on_host, download(accepted)
        return lambda: [
            (0 if own[0] == NO_DRAFT else len(own), count)
            for own, count in zip(proposed(), counts(), strict=True)
        ]
