"""Each running sequence's state, on the device, in a slot that it keeps until it leaves."""

from array import array

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.arguments import Setting, encode_settings
from vllm_rocm.kernels.slots import SlotViews
from vllm_rocm.kernels.transfer import staged, upload
from vllm_rocm.plan import NO_ADAPTER, SCRATCH_PAGE, BeamStep, Plan

# A slot is one int32 row, so that one copy and one scatter apply all of a plan's small changes.
_PROMPT_LEN = len(Setting)
_COMPUTED, _ROTARY_LEN, _SHARED, _ROTARY_LAG, _ADAPTER = range(_PROMPT_LEN + 1, _PROMPT_LEN + 6)
_BLOCKS = 16
_LONG_RUN = 2048  # a copy of its own costs less than a place for each of so many values


class SlotTables:
    def __init__(
        self,
        num_slots: int,
        max_len: int,
        block_size: int,
        device: torch.device,
        drafts: int = 0,
        tables: int = 1,
        state_pages: int = 0,
    ) -> None:
        self.max_len, self.block_size, self.num_drafts = max_len, block_size, drafts
        self.spare_slot = num_slots  # for padding: it stays at length 0, on the scratch page
        self._table_width = _aligned(-(-max_len // block_size))
        self._tokens_at = _BLOCKS + tables * self._table_width
        self._state_at = self._tokens_at + _aligned(max_len + 1)
        width = self._state_at + _aligned(state_pages)
        self._table = torch.zeros(num_slots + 1, width, dtype=torch.int32, device=device)
        self._cells = self._table.view(-1)
        self.settings = self._table[:, : len(Setting)]
        self.prompt_lens = self._table[:, _PROMPT_LEN]
        self.computed = self._table[:, _COMPUTED]
        self.rotary_lags = self._table[:, _ROTARY_LAG]  # of the text that follows all images
        # One above its place, for the table holds no negative numbers.
        self._adapters, self.has_adapter = self._table[:, _ADAPTER], np.zeros(num_slots + 1, bool)
        self.state_pages = self._table.narrow(1, self._state_at, state_pages).fill_(SCRATCH_PAGE)
        pages = self._table[:, _BLOCKS : self._tokens_at].fill_(SCRATCH_PAGE)
        self.pages = pages.unflatten(1, (tables, -1)).transpose(0, 1)  # [tables, slots, blocks]
        self.first_table_on_host = np.full(self.pages.shape[1:], SCRATCH_PAGE, np.int32)
        self.tokens = self._table[:, self._tokens_at : self._state_at]
        lengths = self._table[:, _SHARED], self._table[:, _ROTARY_LEN]
        self._views = SlotViews(self.tokens, self.pages, *lengths, block_size)

    def views(self, ahead: int = 0) -> SlotViews:
        """In which a position has the token that is so far `ahead` of it."""
        return self._views._replace(tokens=self.tokens[:, ahead:]) if ahead else self._views

    def apply(self, plan: Plan) -> None:
        if not (plan.admissions or plan.new_pages):
            return
        runs = []
        for new in plan.admissions:
            settings = encode_settings(new.sampling).view(np.uint32).tolist()
            lengths = new.prompt_len, new.computed, new.rotary_len or new.prompt_len, new.shared
            lag = sum(each.lag for each in new.images)
            runs.append((new.slot, 0, [*settings, *lengths, lag, new.adapter - NO_ADAPTER]))
            self.has_adapter[new.slot] = new.adapter != NO_ADAPTER
            if new.state_pages:
                runs.append((new.slot, self._state_at, new.state_pages))
            if len(new.tokens) < _LONG_RUN:
                runs.append((new.slot, self._tokens_at, new.tokens))
            else:
                tokens = staged(np.frombuffer(array("I", new.tokens), np.int32), self._cells.device)
                self.tokens[new.slot, : len(tokens)].copy_(tokens, non_blocking=True)
        for slot, table, first, pages in plan.new_pages:
            runs.append((slot, _BLOCKS + table * self._table_width + first, pages))
            if table == 0:
                self.first_table_on_host[slot, first : first + len(pages)] = pages
        self._write(runs)

    def adapters_of(self, slots: Tensor) -> Tensor:
        return self._adapters[slots] + NO_ADAPTER

    def fork(self, steps: list[BeamStep], slots: Tensor, parents: Tensor) -> None:
        """Give slots their parents' tokens and full blocks. Both are [searches, beams]."""
        size, runs = self.block_size, []
        tables = np.arange(_BLOCKS, self._tokens_at, self._table_width)[:, None]
        for step in steps:
            blocks = (tables + np.arange(step.common, step.length // size)).ravel()
            runs.append([blocks, np.arange(step.common * size, step.length) + self._tokens_at])
        # Beams are of one length, so copying that changes nothing.
        columns = np.full((len(steps), 1, max(len(a) + len(b) for a, b in runs)), _COMPUTED)
        for row, (blocks, tokens) in zip(columns, runs, strict=True):
            row[0, : len(blocks) + len(tokens)] = np.concatenate([blocks, tokens])
        at = upload(columns, slots.device)
        self._table[slots[..., None], at] = self._table[parents[..., None], at]

    def _write(self, runs: list[tuple[int, int, list[int]]]) -> None:
        """Each run is a slot, a column, and the values from there on."""
        width, count = self._table.shape[1], 0
        shifts, sizes, values = [], [], array("I")  # unsigned converts four times as fast
        for slot, column, run in runs:
            shifts.append(slot * width + column - count)
            sizes.append(size := len(run))
            values.fromlist(run)
            count += size
        # One buffer: the places as int64, and then the values.
        packed = np.empty(3 * count, np.int32)
        places = packed[: 2 * count].view(np.int64)
        np.add(np.array(shifts).repeat(sizes), np.arange(count), out=places)
        packed[2 * count :] = np.frombuffer(values, np.int32)
        index, source = upload(packed, self._cells.device).split_with_sizes([2 * count, count])
        self._cells.index_copy_(0, index.view(torch.int64), source)


def _aligned(size: int) -> int:
    """Triton compiles a kernel anew for each alignment of its pointers and strides."""
    return -(-size // 16) * 16
