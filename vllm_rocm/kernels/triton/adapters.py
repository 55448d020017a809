"""Each token's adapter, in two launches, with the tokens in any order.

All adapters stand side by side as one wide matrix. A tile of tokens multiplies by the columns that
any of them needs, and each token keeps its own. Nothing is sorted, and no sum is atomic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.adapters import COLUMNS, AdapterStacks, AdapterTiles
from vllm_rocm.kernels.tiles import power_of_two
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs
from vllm_rocm.kernels.triton.target import finished

_DEPTH_BYTES = 256  # of each input in a turn of the loop


@triton.jit(do_not_specialize=["tokens"])
def _adapters_down(
    x_ptr: tl.tensor,
    down_ptr: tl.tensor,
    places_ptr: tl.tensor,
    low_ptr: tl.tensor,  # float32 [projections, tokens, runs, rank]
    tokens: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # places times rank
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUNS: tl.constexpr,  # programs that share the inputs
) -> None:
    pieces = tl.cdiv(WIDTH, COLUMNS)
    projection, first = tl.program_id(0) // pieces, tl.program_id(0) % pieces * COLUMNS
    token, run = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    place = tl.load(places_ptr + token, mask=token < tokens, other=-1)
    is_here = (place >= first // RANK) & (place * RANK < first + COLUMNS)
    is_needed = tl.max(is_here.to(tl.int32)) > 0
    wait_for_inputs()
    if is_needed:
        length: tl.constexpr = (INPUTS + RUNS * DEPTH - 1) // (RUNS * DEPTH) * DEPTH
        column, depth = first + tl.arange(0, COLUMNS), run * length + tl.arange(0, DEPTH)
        xs = x_ptr + (token % tokens * INPUTS)[:, None] + depth[None, :]
        rows = (projection * WIDTH + column % WIDTH).to(tl.int64)
        weights = down_ptr + (rows * INPUTS)[None, :] + depth[:, None]
        low = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for base in range(0, length, DEPTH):
            inside = base + depth < INPUTS
            x = tl.load(xs + base, mask=inside[None, :], other=0.0)
            weight = tl.load(weights + base, mask=inside[:, None], other=0.0)
            low = tl.dot(x, weight, low, input_precision="ieee")
        at = ((projection * tokens + token) * RUNS + run) * RANK
        is_own = place[:, None] == (column // RANK)[None, :]
        tl.store(low_ptr + at[:, None] + (column % RANK)[None, :], low, mask=is_own)


@triton.jit(do_not_specialize=["tokens"])
def _adapters_up(
    low_ptr: tl.tensor,
    up_ptr: tl.tensor,
    places_ptr: tl.tensor,
    projection_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    OWN: tl.constexpr = RANK if RANK < COLUMNS else COLUMNS  # of the columns, for one token
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    place = tl.load(places_ptr + token, mask=token < tokens, other=-1)
    projection = tl.load(projection_ptr + tl.minimum(row, OUTPUTS - 1))
    first = tl.min(tl.where(place < 0, WIDTH, place * RANK)) // COLUMNS
    pieces = tl.cdiv((tl.max(place) + 1) * RANK, COLUMNS) - first
    lowest = tl.min(projection)
    turns = pieces * (tl.max(projection) - lowest + 1)
    wait_for_inputs()
    if turns > 0:
        is_adapted, run, own = place >= 0, tl.arange(0, RUNS), tl.arange(0, OWN)
        outs = out_ptr + (token * OUTPUTS)[:, None] + row[None, :]
        real = is_adapted[:, None] & (row < OUTPUTS)[None, :]
        out = tl.load(outs, mask=real, other=0.0).to(tl.float32)
        for turn in range(turns):
            each, base = lowest + turn // pieces, (first + turn % pieces) * COLUMNS
            column, holder = base + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS // OWN)
            inside = (column < WIDTH)[:, None] & ((projection == each) & (row < OUTPUTS))[None, :]
            ups = up_ptr + (row.to(tl.int64) * WIDTH)[None, :] + column[:, None]
            up = tl.load(ups, mask=inside, other=0.0)
            at = (each * tokens + token)[:, None, None] * RUNS + run[None, :, None]
            start = (first + turn % pieces) % (RANK // OWN) * OWN
            lows = low_ptr + at * RANK + start + own[None, None, :]
            low = tl.sum(tl.load(lows, mask=is_adapted[:, None, None], other=0.0), 1).to(up.dtype)
            is_own = place[:, None] == (base // RANK + holder)[None, :]
            wide = tl.where(is_own[:, :, None], low[:, None, :], 0.0).to(up.dtype)
            wide = tl.reshape(wide, [TOKENS, COLUMNS])
            out = finished(tl.dot(wide, up, out, input_precision="ieee"))
        tl.store(outs, out.to(out_ptr.dtype.element_ty), mask=real)


def add_adapters(
    out: Tensor, x: Tensor, places: Tensor, stacks: AdapterStacks, *, tiles: AdapterTiles
) -> None:
    assert x.is_contiguous()
    assert out.is_contiguous()
    (parts, count, rank, inputs), (tokens, outputs) = stacks.down.shape, out.shape
    width, token_tiles = count * rank, -(-tokens // tiles.down_tokens)
    columns = min(COLUMNS, power_of_two(width))
    runs = max(1, tiles.runs * 16 // min(rank, COLUMNS))  # whose sums a program must hold
    low = x.new_empty(parts, tokens, runs, rank, dtype=torch.float32)
    _adapters_down[parts * -(-width // columns), token_tiles, runs](
        *(x, stacks.down, places, low, tokens, inputs, width, rank),
        *(tiles.down_tokens, columns, _DEPTH_BYTES // x.itemsize, runs),
        **EARLY,
    )
    _adapters_up[-(-outputs // tiles.outputs), -(-tokens // tiles.up_tokens)](
        *(low, stacks.up, places, stacks.projection_of, out, tokens, outputs, width, rank),
        *(tiles.up_tokens, tiles.outputs, columns, runs),
        num_stages=1,
        **EARLY,
    )
