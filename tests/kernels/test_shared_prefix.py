from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import (
    force_triton,
    greedy,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from tests.support.kernels import DTYPES, assert_close, exact_attention, kernel, nan_cache
from tests.support.native import TARGETS, device_of, library_for, own_format
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.native.paged_attention import decode_attention
from vllm_rocm.kernels.prefix_split import PrefixGroup, split_prefixes
from vllm_rocm.ops.shared_prefix import SharedPrefix
from vllm_rocm.plan import Plan
from vllm_rocm.worker.prefix_finder import PrefixFinder
from vllm_rocm.worker.slot_tables import SlotTables

# Row 0's own tail is long enough to be split too, and row 6 shares nothing.
LENS = [1800, 1297, 1330, 70, 49, 1400, 90]
GROUPS = [PrefixGroup([0, 2, 1, 5], 1296), PrefixGroup([4, 3], 48)]


def sharing_case(dtype, heads, size, cache_dtype=None, alibi=False, target_parts=6, **where):
    cache = nan_cache(400, 2, 16, size, cache_dtype or dtype, **where)
    return attention_case(cache, heads, LENS, dtype=getattr(torch, dtype), alibi=alibi).sharing(
        GROUPS, target_parts
    )


def decode_without_the_prefixes(case, decode):
    """They become NaN, so a kernel that read them again would show it."""
    expected, nan = exact_attention(case), torch.full((), torch.nan).to(case.cache.dtype)
    for slot, first, end, *_ in case.batch.shared.pieces.tolist():
        for block in case.batch.block_table[slot, first // 16 : end // 16].tolist():
            case.cache[:, block] = nan
    return case.run(decode), expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "size", "cache_dtype", "alibi"),
    [(6, 80, None, True), (64, 16, "float8_e4m3fn", False)],
)
def test_a_prefix_is_read_once_and_merged_with_each_tail(dtype, heads, size, cache_dtype, alibi):
    case, shape = sharing_case(dtype, heads, size, cache_dtype, alibi), (dtype, heads, 2, size)
    case.run_prefixes(kernel("shared_prefix", "triton", *shape))
    decode = kernel("decode_attention", "triton", *shape)
    assert_close(*decode_without_the_prefixes(case, decode), dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_prefix_with_the_widest_heads_is_right_in_its_default_shape(dtype):
    case = attention_case(nan_cache(17, 1, 16, 512, dtype), 16, [90, 81, 70])
    case, shape = case.sharing([PrefixGroup([0, 2, 1], 48)], 1), (dtype, 16, 1, 512)
    case.run_prefixes(kernel("shared_prefix", "triton", *shape))
    decode = kernel("decode_attention", "triton", *shape)
    assert_close(*decode_without_the_prefixes(case, decode), dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("size", "fp8", "target_parts"),
    [(64, False, 6), (64, False, 3), (64, True, 2), (256, False, 3), (512, True, 2)],
)
def test_the_native_kernel_takes_in_the_results_with_4_or_2_waves(target, size, fp8, target_parts):
    cache_dtype = f"float8_{own_format(target)}" if fp8 else None
    case = sharing_case(
        "bfloat16", 6, size, cache_dtype, True, target_parts, device=device_of(target)
    )
    case.run_prefixes(SharedPrefix.reference)
    decode = partial(decode_attention, library=library_for(target))
    assert_close(*decode_without_the_prefixes(case, decode), "bfloat16")


def find(tables, forced=True, heads=4):
    slots, plan = np.arange(len(tables), dtype=np.int32), Plan()
    plan.new_pages = [(slot, 0, 0, blocks) for slot, blocks in enumerate(tables)]
    held = SlotTables(len(tables), 64 * max(map(len, tables)), 64, torch.device("cpu"))
    held.apply(plan)
    lens = np.array([64 * len(blocks) - 5 for blocks in tables], np.int32)
    return PrefixFinder(held, 64 // heads, 4096, forced=forced).groups(plan, slots, lens)


@given(
    st.lists(st.lists(st.integers(1, 2), max_size=6), min_size=1, max_size=40),
    st.integers(1, 70),
    st.sampled_from([1, 4, 32]),
)
def test_every_row_is_given_only_blocks_that_it_has_within_tables_of_fixed_size(
    paths, target_parts, heads
):
    names = {}
    tables = [
        [names.setdefault(tuple(path[: i + 1]), len(names) + 1) for i in range(len(path))]
        + [900 + row]
        for row, path in enumerate(paths)
    ]
    split = split_prefixes(
        find(tables, heads=heads), np.arange(len(tables)), target_parts, 64 // heads
    )
    covered, results = [0] * len(tables), []
    for slot, first, end, at, count, index, *_ in split.pieces.tolist():
        for row, result in split.members[at : at + count].tolist():
            assert (covered[row], tables[row][: end // 64]) == (first, tables[slot][: end // 64])
            assert result == split.heads[row, 1]
            assert index < split.heads[row, 2]
            covered[row] = end
            results.append(result + index)
    assert covered == split.heads[:, 0].tolist()
    assert sorted(results) == list(range(len(results)))
    assert len(results) <= split.most_results


def test_of_nested_prefixes_the_one_that_saves_more_is_taken_and_only_if_it_pays():
    def tables(system, own):
        prompts = [[*range(1, system + 1), *range(1000 * p, 1000 * p + own)] for p in (1, 2)]
        return [[*prompts[row // 3], 5000 + row] for row in range(6)]

    assert [(sorted(rows), n) for rows, n in find(tables(40, 2), False)] == [(list(range(6)), 2560)]
    assert [(len(rows), n) for rows, n in find(tables(2, 40), False)] == [(3, 2688)] * 2
    assert find(tables(2, 2), forced=False) == []


@pytest.mark.slow
def test_requests_with_one_system_prompt_share_it_and_get_the_same_logits(tiny, monkeypatch):
    force_triton(monkeypatch, "DECODE_ATTN")
    system, logits = random_prompts(70)[0], []
    for value in "01":
        monkeypatch.setenv("VLLM_ROCM_SHARED_PREFIX_ATTN", value)
        llm = start(tiny, max_num_seqs=3)
        logits.append(record_logits(worker_of(llm)))
        tokens_of(llm, [system + tail for tail in random_prompts(2, 9, 20, seed=1)], greedy(3))
        assert worker_of(llm).runner.steps_sharing_prefixes == 2 * int(value)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
