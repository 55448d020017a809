"""Probes of the operations that touch the KV cache, its first and last blocks included."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import CACHE_SCALES, FP8_TOLERANCE, AttentionCase, attention_case
from vllm_rocm.kernels.decode_split import MAX_PARTS_PER_ROW
from vllm_rocm.kernels.fp8 import as_bytes
from vllm_rocm.kernels.interface import HeadNorm, RopeParams
from vllm_rocm.kernels.prefix_split import PrefixGroup
from vllm_rocm.kernels.reference import attention as reference
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning.probes.inputs import Calls, Inputs, Probe

_LONGEST_WINDOW = 32768  # whose edge is checked


def rope_and_cache(site: Site, inputs: Inputs) -> Probe:
    use, shape, block_size = inputs.use, inputs.shape, inputs.use.block_size
    weights = inputs.random(shape.head_size, seed=1), inputs.random(shape.head_size, seed=2)
    params = RopeParams(
        HeadNorm(*weights, 1e-6) if use.head_norm else None,
        use.rotation == "interleaved",
        CACHE_SCALES if shape.cache_format else (1.0, 1.0),
    )

    def arguments(cache: Tensor, places: Tensor) -> tuple[Any, ...]:
        qkv = inputs.random(len(places), shape.num_heads + 2 * shape.num_kv_heads, shape.head_size)
        angles = inputs.random(len(places), shape.head_size // 2, seed=3).float() * 3
        return qkv, use.rotation and (angles.cos(), angles.sin()), cache, places, params

    def outputs(kernel: Kernel) -> list[Tensor]:
        cache, last = inputs.cache(inputs.cache_blocks), inputs.cache_blocks * block_size - 1
        places = torch.tensor([0, last // 2, last], device=inputs.device).unique()
        blocks, nan = places // block_size, inputs.random(1).fill_(math.nan).to(cache.dtype)
        as_bytes(cache)[:, blocks] = as_bytes(nan)
        qkv, *rest = arguments(cache, places)
        kernel(qkv, *rest)
        written = as_bytes(cache)[:, blocks, :, places % block_size].view(cache.dtype)
        return [qkv[:, : shape.num_heads], written]

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        places = torch.arange(8192, device=inputs.device)
        qkv, *rest = arguments(inputs.cache(8192 // block_size), places)
        return [partial(kernel, qkv, *rest)], 2 * qkv.nbytes

    in_cache = FP8_TOLERANCE if shape.cache_format else inputs.tolerance
    return Probe(outputs, timed, (inputs.tolerance, in_cache))


def decode(site: Site, inputs: Inputs) -> Probe:
    typical = [2048] * 4 if site.rows[1] else list(range(1536, 0, -12))
    return _attention(inputs, [1100, 130, 33, 17, 15, *[1] * site.rows[0]], None, (typical, None))


def shared_prefix(site: Site, inputs: Inputs) -> Probe:
    case = _sharing_case(inputs)
    assert case.batch.shared is not None
    used = int(case.batch.shared.pieces[:, 4].sum())

    def outputs(kernel: Kernel) -> list[Tensor]:
        outs, log_totals = (each[:used].clone() for each in case.run_prefixes(kernel))
        return [outs, log_totals]

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        lens = [2049] * 32
        groups = [PrefixGroup(list(range(first, first + 4)), 2048) for first in range(0, 32, 4)]
        cache = inputs.cache(_blocks_for(inputs, lens))
        many = _case(inputs, cache, lens).sharing(groups, inputs.fill)
        copies = [cache.clone() for _ in range(copies_to_outlast_caches(cache.nbytes, 4) - 1)]
        calls: Calls = [
            partial(kernel, many.query, each, many.batch, many.params) for each in (cache, *copies)
        ]
        return calls, cache.nbytes // 4

    return Probe(outputs, timed, inputs.tolerance)


def _sharing_case(inputs: Inputs) -> AttentionCase:
    lens = [700, 520, 600, 70, 513, 90]
    case = _case_in_all_of_the_cache(inputs, lens, None, window=0)
    return case.sharing(
        [PrefixGroup([0, 2, 1, 4], 512), PrefixGroup([5, 3], 48)], min(inputs.fill, 3)
    )


def _blocks_for(inputs: Inputs, lens: list[int]) -> int:
    return sum(-(-length // inputs.use.block_size) for length in lens)


def _case(inputs: Inputs, cache: Tensor, *lengths: Any, **options: Any) -> AttentionCase:
    options |= {"dtype": inputs.dtype, "alibi": inputs.use.alibi, "fill": inputs.fill}
    return attention_case(cache, inputs.shape.num_heads, *lengths, **options)


def _case_in_all_of_the_cache(
    inputs: Inputs, lens: list[int], query_lens: list[int] | None, window: int
) -> AttentionCase:
    needed = _blocks_for(inputs, lens)
    cache = inputs.cache(max(inputs.cache_blocks, needed))
    blocks = np.linspace(cache.shape[1] - 1, 0, needed).round().astype(int).tolist()
    return _case(inputs, cache, lens, query_lens, window=window, blocks=blocks)


def prefill(site: Site, inputs: Inputs) -> Probe:
    typical = [4096, 1024, 512, 512]
    return _attention(inputs, [300, 70, 17], [140, 70, 2], (typical, typical))


def _attention(
    inputs: Inputs,
    lens: list[int],
    query_lens: list[int] | None,
    typical: tuple[list[int], list[int] | None],
) -> Probe:
    use = inputs.use

    def cases_for(window: int) -> list[AttentionCase]:
        past_window = [lens[0] + min(window, _LONGEST_WINDOW), *lens[1:]]
        case = _case_in_all_of_the_cache(inputs, past_window, query_lens, window)
        if query_lens:
            return [case]
        # A large card cuts such short contexts so finely that no loop would repeat. So also
        # unsplit, and in the most parts that a row can have.
        return [case, case.split(past_window, 1), case.split([2**20, *lens[1:]], MAX_PARTS_PER_ROW)]

    cases = [case for window in sorted(use.windows) for case in cases_for(window)]
    if query_lens is None and use.may_share_prefixes:
        cases.append(_sharing_case(inputs))
        cases[-1].run_prefixes(reference.shared_prefix)

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        cache = inputs.cache(_blocks_for(inputs, typical[0]))
        case = _case(inputs, cache, *typical, window=min(use.windows))
        out = case.query.new_empty(case.query.shape)
        copies = [cache.clone() for _ in range(copies_to_outlast_caches(cache.nbytes, 16) - 1)]
        calls: Calls = [
            partial(kernel, case.query, c, case.batch, case.params, out) for c in (cache, *copies)
        ]
        return calls, cache.nbytes + 2 * out.nbytes

    return Probe(lambda kernel: [case.run(kernel) for case in cases], timed, inputs.tolerance)
