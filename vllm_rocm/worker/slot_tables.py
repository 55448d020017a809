"""Each running sequence's state, on the device, in a slot that it keeps until it leaves."""

from array import array

import numpy as np
import torch

from vllm_rocm.kernels.interface import Setting, encode_settings
from vllm_rocm.plan import SCRATCH_BLOCK, Plan
from vllm_rocm.worker.transfer import upload

# A slot is one int32 row, so that a whole plan is applied by one copy and one scatter.
_PROMPT_LEN = len(Setting)
_COMPUTED = _PROMPT_LEN + 1
_BLOCKS = 16


class SlotTables:
    def __init__(
        self, num_slots: int, max_len: int, block_size: int, device: torch.device, drafts: int = 0
    ) -> None:
        self.max_len, self.num_drafts = max_len, drafts
        self.spare_slot = num_slots  # for padding: it stays at length 0, on the scratch block
        self._tokens_at = _BLOCKS + _aligned(-(-max_len // block_size))
        width = self._tokens_at + _aligned(max_len + 1)
        self._table = torch.zeros(num_slots + 1, width, dtype=torch.int32, device=device)
        self.settings = self._table[:, : len(Setting)]
        self.prompt_lens = self._table[:, _PROMPT_LEN]
        self.computed = self._table[:, _COMPUTED]
        self.blocks = self._table[:, _BLOCKS : self._tokens_at].fill_(SCRATCH_BLOCK)
        self.blocks_on_host = np.full(self.blocks.shape, SCRATCH_BLOCK, np.int32)
        self.tokens = self._table[:, self._tokens_at :]

    def apply(self, plan: Plan) -> None:
        width = self._table.shape[1]
        starts, sizes, values = [], [], array("i")

        def write(slot: int, column: int, run: list[int]) -> None:
            starts.append(slot * width + column)
            sizes.append(len(run))
            values.fromlist(run)

        for slot, first, tokens in plan.rewrites:
            write(slot, self._tokens_at + first, tokens)
        for new in plan.admissions:
            write(
                new.slot, 0, [*encode_settings(new.sampling).tolist(), new.prompt_len, new.computed]
            )
            write(new.slot, self._tokens_at, new.tokens)
        for slot, first, blocks in plan.new_blocks:
            write(slot, _BLOCKS + first, blocks)
            self.blocks_on_host[slot, first : first + len(blocks)] = blocks
        if not values:
            return
        shifts = np.array(starts) - (np.cumsum(sizes) - sizes)
        places = np.repeat(shifts, sizes) + np.arange(len(values))
        changes = upload(np.stack([places, np.frombuffer(values, np.int32)]), self._table.device)
        self._table.view(-1).index_copy_(0, changes[0], changes[1].int())


def _aligned(size: int) -> int:
    """Triton compiles a kernel anew for each alignment of its pointers and strides."""
    return -(-size // 16) * 16
