"""`locate_tokens` as one launch, where torch takes twenty. A program takes a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm import plan
from vllm_rocm.kernels.slots import Located, SlotViews, StepRows
from vllm_rocm.kernels.triton.pointers import of_any_size

_SCRATCH_PAGE = tl.constexpr(plan.SCRATCH_PAGE)
_TOKENS = tl.constexpr(256)
_COLUMNS = ["computed_ptr", "tokens_ptr", "pages_ptr", "shared_ptr", "rotary_lens_ptr"]
_SIZES = ["slot_stride", "table_stride", "tables", "block_size", "num_tokens", "moving_slots"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_COLUMNS)
def _locate_tokens(
    computed_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    rotary_lens_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    before_out: tl.tensor,
    seq_lens_out: tl.tensor,
    slots_out: tl.tensor,
    positions_out: tl.tensor,
    ids_out: tl.tensor,
    rotary_lens_out: tl.tensor,
    places_out: tl.tensor,
    slot_stride: int,
    table_stride: int,
    tables: int,
    block_size: int,
    num_tokens: int,
    moving_slots: int,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    start, end, at = tl.load(starts_ptr + row), tl.load(starts_ptr + row + 1), slot * slot_stride
    before = tl.load(computed_ptr + at) + tl.load(offsets_ptr + row)
    shared, rotary_len = tl.load(shared_ptr + at), tl.load(rotary_lens_ptr + at)
    tl.store(before_out + row, before)
    tl.store(seq_lens_out + row, before + end - start)
    # It has one wave, so no other thread has yet to read this.
    tl.store(computed_ptr + at, before + end - start, mask=slot < moving_slots)
    for first in range(start, end, _TOKENS):
        token = first + tl.arange(0, _TOKENS)
        real, position = token < end, before + token - start
        token_id = tl.load(tokens_ptr + at + position, mask=real)
        for table in range(tables):
            page = tl.load(pages_ptr + at + table * table_stride + position // block_size, real)
            page = tl.where(position < shared, _SCRATCH_PAGE, page).to(tl.int64)
            place = page * block_size + position % block_size
            tl.store(places_out + table * num_tokens + token, place, mask=real)
        tl.store(slots_out + token, slot, mask=real)
        tl.store(positions_out + token, position, mask=real)
        tl.store(ids_out + token, tl.maximum(token_id, 0), mask=real)
        tl.store(rotary_lens_out + token, rotary_len, mask=real)


def locate_tokens(computed: Tensor, views: SlotViews, rows: StepRows, moves_on: bool) -> Located:
    count, tokens, tables = len(rows.slots), rows.num_tokens, len(views.pages)
    empty, long = rows.slots.new_empty, torch.int64
    found = Located(
        *(empty(count), empty(count), empty(tokens, dtype=long), empty(tokens, dtype=long)),
        *(empty(tokens), empty(tokens), empty(tables, tokens, dtype=long)),
    )
    _locate_tokens[(count,)](
        *map(of_any_size, (computed, *views[:4])),
        *rows[:3],
        *found,
        *(computed.stride(0), views.pages.stride(0), tables, views.block_size, tokens),
        len(computed) - 1 if moves_on else 0,
        num_warps=1,
        num_stages=1,
    )
    return found
