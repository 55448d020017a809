"""Drafts from the sequence itself: what followed the last time that it ended like this."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.transfer import upload
from vllm_rocm.plan import NO_DRAFT
from vllm_rocm.speculation import Speculation
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Ints


class NgramProposer(Proposer):
    """It searches on the device, for with overlap the host has yet to see the last tokens."""

    def __init__(self, tables: SlotTables, speculation: Speculation) -> None:
        self._tables, self._device = tables, tables.tokens.device
        self._shortest, self._longest = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        self._places = torch.arange(max(tables.max_len, 64) + 1, device=self._device)
        self._depths = self._places[1 : self._longest + 1].to(torch.uint8)

    def propose(self, slots: Ints, max_lens: Ints) -> Tensor:
        slot, width, size = upload(slots, self._device), int(max_lens.max()), self._longest
        history, last = self._tables.tokens[slot, :width], self._tables.computed[slot, None].long()
        endings = functional.pad(history, (size - 1, 0), value=NO_DRAFT).unfold(1, size, 1)
        own = endings.gather(1, last[:, :, None].expand(-1, 1, size))
        matched = size - ((endings != own) * self._depths).amax(dim=2).long()
        # The longest match wins, and of those the latest.
        place = self._places[:width]
        usable = (place < last) & (matched >= self._shortest)
        best = place.add(matched, alpha=width).where(usable, -1).amax(dim=1, keepdim=True)
        end = (best % width).minimum(last - 1)
        # Drafts that reach the end of the sequence go round again.
        sources = end + 1 + self._places[: self._tables.num_drafts] % (last - end)
        return history.gather(1, sources).where(best >= 0, NO_DRAFT)
