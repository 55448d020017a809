"""Causal attention of prompts over latents, which it gathers and expands a chunk at a time.

A chunk has runs of the keys of some prompts. A prompt that several chunks share carries its result,
and the logarithm of that result's weight, from one to the next.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.encodings import fp8
from vllm_rocm.kernels.tiles import Tiles, padded
from vllm_rocm.kernels.transfer import upload
from vllm_rocm.kernels.triton.chiplets import renumbered
from vllm_rocm.kernels.triton.flash import LOG2_E, LOWEST, lift, load_dims, load_keys, true_scale
from vllm_rocm.kernels.triton.pointers import of_any_size
from vllm_rocm.kernels.triton.target import finished

_GATHERED_KEYS = 16  # by a program


class _Chunk(NamedTuple):
    keys: int
    longest: int  # of its runs
    runs: Tensor  # int32 [n, 4]: a row, its first and end key, and their place in the chunk
    tiles: Tensor  # int32 [m, 4]: a run, and of some queries the first token, number and position


@triton.jit
def _gather_latents(
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    room_ptr: tl.tensor,
    latent_scale: float,
    key_scale: float,
    half_stride: tl.int64,
    block_stride: int,
    table_stride: int,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    run, half = runs_ptr + tl.program_id(1) * 4, tl.program_id(2)
    first, end = tl.load(run + 1), tl.load(run + 2)
    if first + tl.program_id(0) * KEYS >= end:
        return
    position = tl.minimum(first + tl.program_id(0) * KEYS + tl.arange(0, KEYS), end - 1)[:, None]
    blocks = table_ptr + tl.load(slots_ptr + tl.load(run)).to(tl.int64) * table_stride
    at = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64) * block_stride
    rows = cache_ptr + half * half_stride + (at + position % BLOCK_SIZE * (HALF + ANGLES))
    room = room_ptr + (tl.load(run + 3) + position - first) * (2 * (HALF + ANGLES))
    dim = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    turn = tl.arange(0, triton.next_power_of_2(ANGLES))[None, :]
    latent = load_keys(rows + dim, dim, tl.float32, HALF, FNUZ) * true_scale(latent_scale, FNUZ)
    key = load_keys(rows + HALF + turn, turn, tl.float32, ANGLES, FNUZ)
    key *= true_scale(key_scale, FNUZ)
    tl.store(room + half * HALF + dim, latent, mask=dim < HALF)
    tl.store(room + 2 * HALF + half * ANGLES + turn, key, mask=turn < ANGLES)


@triton.jit
def _parts(
    plain: tl.tensor, turned: tl.tensor, SIZES: tl.constexpr, DIMS: tl.constexpr
) -> tl.tuple:
    """Of queries or keys, in powers of two: what turns, and the rest in one part or two."""
    dims = [tl.arange(0, DIMS[at])[None, :] for at in (0, 1, 2)]
    turning = load_dims(turned + dims[0], dims[0], SIZES[0])
    whole = load_dims(plain + dims[1], dims[1], SIZES[1])
    rest = load_dims(plain + SIZES[1] + dims[2], dims[2], SIZES[2]) if SIZES[2] else whole
    return turning, whole, rest


@triton.jit
def _attend(
    query: tl.tuple,
    position: tl.tensor,
    sums: tl.tuple,
    keys: tl.tuple,  # the head's first expanded key, and the first turned one
    start: tl.tensor,
    end: tl.tensor,
    factor: tl.tensor,
    STRIDES: tl.constexpr,  # of those two
    SIZES: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    top, total, out = sums
    dim = tl.arange(0, DIMS[3])[None, :]
    for tile in range(start, end, KEYS):
        at = tile + tl.arange(0, KEYS)
        loaded = (tl.minimum(at, end - 1) if MASKED else at)[:, None]
        expanded = keys[0] + loaded * STRIDES[0]
        key = _parts(expanded, keys[1] + loaded * STRIDES[1], SIZES, DIMS)
        score = tl.dot(query[0], tl.trans(key[0]), input_precision="ieee")
        for part in tl.static_range(1, 3 if SIZES[2] else 2):
            score = tl.dot(query[part], tl.trans(key[part]), score, input_precision="ieee")
        if MASKED:
            score = tl.where(at <= position[:, None], score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * factor - lift(query[0].dtype))
        weight, fade = tl.exp2(score * factor - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weight, 1)
        value = load_dims(expanded + (SIZES[1] + SIZES[2]) + dim, dim, SIZES[3])
        out = tl.dot(weight.to(value.dtype), value, out * fade[:, None], input_precision="ieee")
        out = finished(out)  # else NVIDIA's assembler would wait after every instruction
    return top, total, out


@triton.jit
def _latent_prefill(
    query_ptr: tl.tensor,
    expanded_ptr: tl.tensor,
    room_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    scale: float,
    query_stride: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SIZES: tl.constexpr,  # of `_parts`, and of a value
    DIMS: tl.constexpr,  # those, padded
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    CHIPLETS: tl.constexpr,
) -> None:
    tiles = tl.num_programs(0)
    program = renumbered(tl.program_id(1) * tiles + tl.program_id(0), HEADS * tiles, CHIPLETS)
    head, tile = program // tiles, tiles_ptr + program % tiles * 4
    run, count, index = runs_ptr + tl.load(tile) * 4, tl.load(tile + 2), tl.arange(0, QUERIES)
    first, place, own = tl.load(run + 1), tl.load(run + 3), tl.minimum(index, count - 1)
    lowest, token = tl.load(tile + 3) - first, (tl.load(tile + 1) + own).to(tl.int64)
    end = tl.minimum(tl.load(run + 2) - first, lowest + count)  # positions count from the run's
    nope: tl.constexpr = SIZES[1] + SIZES[2]
    strides: tl.constexpr = HEADS * (nope + SIZES[3]), RANK + SIZES[0]
    queries = (query_ptr + token * query_stride + head * (nope + SIZES[0]))[:, None]
    query = _parts(queries, queries + nope, SIZES, DIMS)
    position = tl.minimum(lowest + own, end - 1)
    keys = (
        expanded_ptr + place * strides[0] + head * (nope + SIZES[3]),
        room_ptr + place * strides[1] + RANK,
    )

    dim, pair = tl.arange(0, DIMS[3])[None, :], token * HEADS + head
    top, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, DIMS[3]], tl.float32)
    if first > 0:
        top, total = tl.load(log_total_ptr + pair), total + 1
        out = load_dims(out_ptr + pair[:, None] * SIZES[3] + dim, dim, SIZES[3]).to(tl.float32)
    sums, clear = (top, total, out), 0
    if not ONE_LOOP:
        clear = tl.minimum(lowest + 1, end) // KEYS * KEYS  # whole tiles that every query sees
        sums = _attend(
            query, position, sums, keys, 0, clear, scale * LOG2_E, strides, SIZES, DIMS, KEYS, False
        )
    top, total, out = _attend(
        query, position, sums, keys, clear, end, scale * LOG2_E, strides, SIZES, DIMS, KEYS, True
    )
    real = (index < count)[:, None] & (dim < SIZES[3])
    tl.store(out_ptr + pair[:, None] * SIZES[3] + dim, out / total[:, None], mask=real)
    tl.store(log_total_ptr + pair, top + tl.log2(total), mask=index < count)


def latent_prefill(
    query: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    params: AttentionParams,
    up: Tensor,
    most_keys: int,
    out: Tensor,
    *,
    tiles: Tiles,
    chiplets: int,
) -> None:
    (heads, width, rank), value = up.shape, out.shape[2]
    nope, rope = width - value, query.shape[2] - width + value
    if (memo_key := (__name__, tiles.queries)) not in batch.memo:
        # Every step takes the same room, so the step that measures memory takes it too.
        rooms = (query.new_empty(most_keys, size) for size in (rank + rope, heads * width))
        batch.memo[memo_key] = list(_chunks(batch, most_keys, tiles.queries)), *rooms
    chunks, room, expanded = batch.memo[memo_key]
    log_total = query.new_empty(query.shape[:2], dtype=torch.float32)
    whole = min(nope, padded(nope + 1) // 2) if nope > 16 else nope
    sizes = rope, whole, nope - whole, value
    for keys, longest, runs, tile_table in chunks:
        _gather_latents[-(-longest // _GATHERED_KEYS), len(runs), 2](
            *(of_any_size(fp8.as_bytes(cache)), of_any_size(batch.block_table), batch.slots, runs),
            *(room, *params.cache_scales, *cache.stride()[:2], batch.block_table.stride(0)),
            HALF=rank // 2,
            ANGLES=rope // 2,
            BLOCK_SIZE=cache.shape[3],
            KEYS=_GATHERED_KEYS,
            FNUZ=cache.dtype == fp8.FNUZ,
        )
        torch.mm(room[:keys, :rank], up.flatten(0, 1).T, out=expanded[:keys])
        _latent_prefill[len(tile_table), heads](
            *(query, expanded, room, out, log_total, runs, tile_table),
            *(params.scale, query.stride(0)),
            HEADS=heads,
            RANK=rank,
            SIZES=tuple(map(tl.constexpr, sizes)),
            DIMS=tuple(tl.constexpr(padded(size)) for size in sizes),
            QUERIES=tiles.queries,
            KEYS=tiles.keys,
            ONE_LOOP=tiles.one_loop,
            CHIPLETS=chiplets,
            **tiles.launch_options,
        )


def _chunks(batch: PagedBatch, most_keys: int, queries: int) -> Iterator[_Chunk]:
    runs: list[tuple[int, int, int, int]] = []
    tiles: list[tuple[int, int, int, int]] = []

    def chunk() -> _Chunk:
        """Late queries have the most work, so they start first."""
        tiles.sort(key=lambda tile: runs[tile[0]][1] - tile[3])
        table = upload(np.array(runs + tiles, np.int32), batch.slots.device)
        longest = max(end - first for _, first, end, _ in runs)
        return _Chunk(used, longest, table[: len(runs)], table[len(runs) :])

    token, used = batch.num_decodes, 0
    for row, (count, length) in enumerate(batch.prompt_sizes, batch.num_decodes):
        for first in range(0, length, most_keys):
            end = min(length, first + most_keys)
            if used + end - first > most_keys:
                yield chunk()
                runs, tiles, used = [], [], 0
            positions = range(max(first, length - count), length, queries)
            shift = token + count - length
            tiles += [(len(runs), shift + at, min(queries, length - at), at) for at in positions]
            runs.append((row, first, end, used))
            used += end - first
        token += count
    yield chunk()
