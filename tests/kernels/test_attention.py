from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import DEVICE
from tests.support.kernels import (
    DTYPES,
    FP8_CACHES,
    assert_close,
    exact_attention,
    kernel,
    nan_cache,
)
from vllm_rocm import envs
from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import Angles, RopeParams
from vllm_rocm.kernels.cases import attention_case, relative_error
from vllm_rocm.kernels.decode_split import split_decodes, table_sizes
from vllm_rocm.kernels.tiles import Tiles
from vllm_rocm.kernels.triton.prefill_attention import _tile_and_head, prefill_attention
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.platforms.detect import detect_device
from vllm_rocm.platforms.rocm import CARDS

both = pytest.mark.parametrize("name", ["torch", "triton"])


def with_images(case, run):
    assert relative_error(exact_attention(case.two_way(run)), exact_attention(case)) > 0.2
    return case.two_way(run)


def check(
    name, dtype, heads, kv_heads, size, block_size, lens, query_lens, cache_dtype=None, **options
):
    run = options.pop("run", 0)
    blocks = sum(-(-length // block_size) for length in lens) + 3
    cache = nan_cache(blocks, kv_heads, block_size, size, cache_dtype or dtype, gap=blocks % 3)
    case = attention_case(cache, heads, lens, query_lens, dtype=getattr(torch, dtype), **options)
    case = with_images(case, run) if run else case
    phases = {"decode_attention" if count == 1 else "prefill_attention" for count in query_lens}
    kernels = [kernel(phase, name, dtype, heads, kv_heads, size) for phase in phases]
    assert_close(case.run(*kernels), exact_attention(case), dtype)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [
        (4, 1, 128, 16),
        (6, 2, 64, 32),
        (2, 2, 80, 16),
        (7, 1, 32, 1),
        (18, 1, 16, 8),
        (1, 1, 256, 16),
    ],
)
def test_a_ragged_batch_ignores_nan_in_unused_places(
    name, dtype, heads, kv_heads, size, block_size
):
    lens, query_lens = [300, 1, 15, 17, 2, 17, 150], [1, 1, 1, 1, 2, 17, 9]
    check(name, dtype, heads, kv_heads, size, block_size, lens, query_lens)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "alibi"), [(1, False), (20, False), (150, True), (0, True)])
def test_a_window_hides_the_nan_just_outside_it_and_alibi_applies(name, dtype, window, alibi):
    lens, query_lens = [300, 21, 20, 3, 200, 40], [1, 1, 1, 1, 70, 40]
    check(name, dtype, 4, 2, 32, 16, lens, query_lens, window=window, alibi=alibi)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{"sinks": True}, {"cap": 1.5}, {"sinks": True, "cap": 50.0, "window": 20}], ids=str
)
def test_sinks_take_their_share_once_and_a_cap_bounds_the_scores(name, dtype, options):
    check(name, dtype, 6, 2, 32, 16, [300, 21, 1, 200, 40], [1, 1, 1, 70, 40], **options)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_dtype", FP8_CACHES)
def test_an_fp8_cache_is_read_with_its_scales(name, dtype, cache_dtype):
    lens, query_lens = [300, 1, 17, 150], [1, 1, 17, 9]
    check(name, dtype, 6, 2, 80, 16, lens, query_lens, cache_dtype, window=200)


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cache_dtype", FP8_CACHES)
def test_a_token_of_nan_in_an_fp8_cache_spoils_the_result(name, cache_dtype):
    cache = nan_cache(2, 1, 16, 16, cache_dtype)
    for phase, new in (("decode_attention", 1), ("prefill_attention", 3)):
        case = attention_case(cache, 1, [20], [new], dtype=torch.float16, blocks=[0, 1])
        cache[:, 0, :, 5] = cache[:, 1, :, 15]
        assert case.run(kernel(phase, name, "float16")).isnan().all()


@both
def test_a_long_prompt_crosses_tiles_and_pieces(name):
    check(name, "float16", 2, 1, 16, 16, [600], [530])


@both
def test_many_prompts_in_one_step_each_find_their_tiles(name):
    check(name, "float16", 1, 1, 16, 16, [5] + [3] * 140, [1] + [2] * 140)


@pytest.mark.parametrize(("kv_heads", "chiplets"), [(1, 8), (3, 2), (4, 6)])
def test_programs_that_are_renumbered_for_chiplets_compute_every_tile(kv_heads, chiplets):
    cache = nan_cache(8, kv_heads, 16, 16, "float16")
    case = attention_case(cache, kv_heads, [50, 5], [35, 5])
    tiles = Tiles(16, 16, warps=4, stages=1, one_loop=True)
    out = case.run(partial(prefill_attention, tiles=tiles, chiplets=chiplets))
    assert_close(out, exact_attention(case), "float16")


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("size", "cache_dtype"), [(512, None), (320, "float8_e4m3fn")])
def test_the_widest_heads_are_right_in_their_default_shapes(dtype, size, cache_dtype):
    check("triton", dtype, 16, 1, size, 16, [150, 17, 70], [1, 1, 9], cache_dtype, sinks=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"window": 100}], ids=str)
@pytest.mark.parametrize("lead", [0, 30, 200])
def test_an_early_key_may_score_far_above_the_top_that_is_kept(dtype, options, lead):
    """At 200, its weight overflows, and the tile must be done again."""
    case = attention_case(nan_cache(9, 1, 16, 32, dtype), 2, [131], [37], **options)
    case.query[:, :, 0] = 4
    case.cache[0, case.batch.block_table[0, 4], 0, 3, 0] += lead / 4 / case.params.scale
    tiles = Tiles(32, 16, warps=4, stages=1, masks_edges=True)
    out = case.run(partial(prefill_attention, tiles=tiles, chiplets=1))
    assert_close(out, exact_attention(case), dtype)


@pytest.mark.parametrize("window", [1, 16, 33, 70])
@pytest.mark.parametrize("queries", [16, 64])
def test_the_keys_between_a_windows_edges_are_each_taken_once_with_no_mask(window, queries):
    cache = nan_cache(16, 1, 16, 16, "float16")
    case = attention_case(cache, 2, [131, 90], [37, 90], window=window)
    tiles = Tiles(queries, 16, warps=4, stages=1, masks_edges=True)
    out = case.run(partial(prefill_attention, tiles=tiles, chiplets=1))
    assert_close(out, exact_attention(case), "float16")


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 20},
        {"window": 100, "sinks": True, "cap": 1.5},
        {"alibi": True},
        *({"window": 20, "cache_dtype": each} for each in FP8_CACHES),
    ],
    ids=str,
)
def test_an_images_tokens_see_each_other_and_a_window_bounds_only_the_past(name, dtype, options):
    """Chunks begin inside an image and in text, and end with an image and with text."""
    check(name, dtype, 6, 2, 32, 16, [30, 164, 55, 2, 70], [1, 130, 55, 2, 17], run=50, **options)


@both
@pytest.mark.parametrize("window", [0, 40])
def test_an_image_crosses_tiles_and_pieces(name, window):
    check(name, "float16", 1, 1, 16, 16, [533], [513], run=280, window=window)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("cache_dtype", [None, FP8_CACHES[0]])
@pytest.mark.parametrize("window", [0, 24])
@pytest.mark.parametrize("size", [128, 256, 512])
def test_images_are_right_with_wide_heads_in_their_default_shapes(dtype, cache_dtype, window, size):
    case = attention_case(
        nan_cache(8, 1, 16, size, cache_dtype or dtype),
        *(2, [100], [90]),
        dtype=getattr(torch, dtype),
        window=window,
    )
    need = CacheNeed(1, size, cache_dtype or dtype, 16)
    prefill, case = PrefillAttention(dtype, 2, need, window, two_way=True), with_images(case, 40)
    for tiles in prefill.launch_shapes(Site(""), detect_device(envs.read()), search=False):
        out = case.run(partial(prefill_attention, tiles=tiles, chiplets=1))
        assert_close(out, exact_attention(case), dtype)


@pytest.mark.parametrize("window", [0, 1, 33, 70])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"one_loop": True},
        {"masks_edges": True},
        {"tracks_top": True},
        {"score_dims": 16, "value_dims": 16},
    ],
    ids=str,
)
def test_images_are_right_with_every_option_of_the_tiles(window, options):
    case = attention_case(
        nan_cache(16, 1, 16, 32, "float16"), 2, [131, 60], [37, 60], window=window
    )
    case, tiles = with_images(case, 45), Tiles(32, 16, warps=4, stages=1, **options)
    out = case.run(partial(prefill_attention, tiles=tiles, chiplets=2))
    assert_close(out, exact_attention(case), "float16")


@both
def test_causal_layers_ignore_images_in_a_batch_that_they_share_with_two_way_ones(name):
    text = attention_case(nan_cache(4, 1, 16, 16, "float16"), 2, [40], [30])
    images, out = with_images(text, 25), text.query.new_empty(text.query.shape)
    for case in (text, images, text):
        kernel("prefill_attention", name, "float16")(
            case.query, case.cache, images.batch, case.params, out
        )
        assert_close(out, exact_attention(case), "float16")


def test_two_way_layers_never_get_the_fused_kernel_and_their_probe_finds_a_causal_one():
    causal = PrefillAttention("float16", 2, CacheNeed(1, 16, "float16", 16))
    two_way, card = replace(causal, two_way=True), Setup(CARDS["gfx942"], envs.read({}))
    assert ["fused" in next(each.sites(card)).rivals for each in (causal, two_way)] == [True, False]
    probe = two_way.probe(Site(""), Inputs(detect_device(envs.read()), "float16", 64))
    right = kernel("prefill_attention", "triton", "float16")

    def blind(query, cache, batch, params, out):
        right(query, cache, replace(batch, ahead=None), params, out)

    def passes(rival):
        errors = map(relative_error, probe.outputs(rival), probe.outputs(two_way.reference))
        return [error <= probe.tolerance for error in errors]

    assert (passes(right), passes(blind)) == ([True, True, True], [True, False, True])


@triton.jit
def _note_tiles(out_ptr, CHIPLETS: tl.constexpr, SHARES: tl.constexpr):
    tile, kv_head = _tile_and_head(CHIPLETS, SHARES)
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(out_ptr + program, kv_head * 100 + tile)


@pytest.mark.parametrize(("kv_heads", "shares"), [(1, 8), (2, 4), (8, 1), (16, 1)])
def test_a_kv_head_takes_the_fewest_chiplets_and_each_gets_early_and_late_tiles(kv_heads, shares):
    noted = torch.empty(kv_heads * shares * 3, dtype=torch.int32, device=DEVICE)
    _note_tiles[3, kv_heads * shares](noted, 8, shares)
    by_chiplet = noted.view(-1, 8).T
    assert sum(len(each.unique()) for each in by_chiplet // 100) == max(8, kv_heads)
    assert (by_chiplet % 100 // shares).tolist() == [[2, 1, 0] * max(1, kv_heads // 8)] * 8


@pytest.mark.parametrize("target_parts", [1, 3, 200])
def test_every_split_of_a_context_gives_the_same_result(target_parts):
    check("triton", "float32", 2, 1, 16, 16, [2700, 70], [1, 1], target_parts=target_parts)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_parts_planned_for_a_longer_context_may_be_empty(dtype):
    case = attention_case(nan_cache(64, 1, 16, 64, dtype), 2, [1000])
    case.batch.seq_lens.fill_(20)  # the host's lengths are only upper bounds
    decode = kernel("decode_attention", "triton", dtype, 2, 1, 64)
    assert_close(case.run(decode), exact_attention(case), dtype)


@given(st.lists(st.integers(1, 200_000), min_size=1, max_size=300), st.integers(1, 1000))
def test_the_split_covers_each_row_once_within_tables_of_fixed_size(lens, target_parts):
    slots = np.arange(len(lens), dtype=np.int32)[::-1]
    parts, merges = split_decodes(np.array(lens, np.int32), slots, target_parts)
    assert (len(parts), len(merges)) == table_sizes(len(lens), target_parts)
    counts = {row: count for row, _, _, count, *_ in parts.tolist() if count}
    expected = [
        [row, slots[row], i, counts[row]] for row in range(len(lens)) for i in range(counts[row])
    ]
    assert parts[: len(expected), :4].tolist() == expected
    assert not parts[len(expected) :].any()
    merged = {row: (parts[first, 0], parts[first, 2], n) for row, first, n, _ in merges if n}
    assert merged == {row: (row, 0, count) for row, count in counts.items() if count > 1}


@both
@pytest.mark.parametrize("edge", [2**15, 2**16, 2**17], ids=["2GiB", "4GiB-2G-elements", "8GiB"])
def test_blocks_either_side_of_a_32_bit_offset_are_written_and_read(name, edge):
    """A block is 64 KiB here, so the second edge is block 65,536 too. Most pages stay untouched."""
    kv_heads, block_size, size, length = 2, 128, 128, 130
    if not torch.cuda.is_available() and edge > 2**16:
        pytest.skip("needs a GPU: a CPU may refuse to reserve 16 GiB")
    low = nan_cache(2, kv_heads, block_size, size, "float16")
    high = low.new_empty(2, edge + 1, kv_heads, block_size, size)
    outputs = []
    for cache, blocks in ((low, [0, 1]), (high, [edge - 1, edge])):
        options = {"dtype": "float16", "heads": 2, "kv_heads": kv_heads, "size": size}
        decode = attention_case(cache, 2, [length], blocks=blocks)
        prefill = attention_case(cache, 2, [length], [4], blocks=blocks)
        qkv = prefill.query.repeat(1, 3, 1)
        places = torch.arange(-2, 2, device=cache.device) + blocks[1] * block_size
        angles = Angles(*torch.full((2, 4, size // 2), 0.5**0.5, device=cache.device))
        kernel("rope_and_cache", name, **options)(qkv, angles, cache, places, RopeParams())
        assert torch.equal(cache[1, blocks[1], :, 1], qkv[3, 4:])
        outputs.append(torch.cat([
            decode.run(kernel("decode_attention", name, **options)),
            prefill.run(kernel("prefill_attention", name, **options)),
        ]))  # fmt: skip
    assert torch.equal(*outputs)
