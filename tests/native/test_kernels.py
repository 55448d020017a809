"""The unchanged sources, through the same C ABI and wrappers, against float64."""

import math
import shutil
from functools import partial

import pytest
import torch

from tests.support.kernels import assert_close, exact_attention, nan_cache, randn
from tests.support.native import (
    EMULATED,
    TARGETS,
    compile_emulated,
    device_of,
    library_for,
    load_copy,
)
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.native import builder
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.kernels.native.paged_attention import decode_attention
from vllm_rocm.kernels.native.skinny_gemm import linear

every_target = pytest.mark.parametrize("target", TARGETS)
both_types = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def check_attention(
    target,
    dtype,
    heads,
    kv_heads,
    size,
    block_size,
    lens,
    library=None,
    cache_dtype=None,
    gap=0,
    **options,
):
    blocks = sum(-(-length // block_size) for length in lens) + 3
    shape = blocks, kv_heads, block_size, size
    cache = nan_cache(*shape, cache_dtype or dtype, device_of(target), gap)
    case = attention_case(cache, heads, lens, dtype=getattr(torch, dtype), **options)
    kernel = partial(decode_attention, library=library or library_for(target))
    assert_close(case.run(kernel), exact_attention(case), dtype)


def check_gemm(target, dtype, entry_point, tokens, n, k, library=None, bias=True, padding=0):
    def padded(rows, seed):
        whole = randn(rows, k + padding, dtype=dtype, seed=seed).to(device_of(target))
        whole[:, k:] = math.nan
        return whole[:, :k]

    x, weight = padded(tokens, 1), padded(n, 2)
    bias = randn(n, dtype=dtype).to(x.device) * k**0.5 if bias else None
    out = linear(x, weight, bias, library=library or library_for(target), entry_point=entry_point)
    assert_close(out, x.double() @ weight.double().T + (0 if bias is None else bias), dtype)


@every_target
@both_types
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("block_size", [16, 32])
def test_attention_takes_ragged_lengths_and_ignores_nan_in_unused_places(
    target, dtype, size, block_size
):
    check_attention(
        target, dtype, 6, 2, size, block_size, [333, 1, 15, 16, 17, 33, 130], target_parts=6
    )


@every_target
@pytest.mark.parametrize("group", range(1, 17))
def test_attention_takes_1_to_16_query_heads_a_kv_head(target, group):
    check_attention(target, "bfloat16", 2 * group, 2, 64 << group % 2, 16, [150, 7], alibi=True)


@every_target
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "options"),
    [
        ("bfloat16", 4, 2, 256, {"window": 100}),
        ("float16", 11, 1, 256, {"alibi": True}),
        ("bfloat16", 16, 1, 512, {}),
        ("float16", 10, 2, 512, {"window": 20, "alibi": True}),
    ],
    ids=str,
)
def test_teams_of_waves_take_wide_heads(target, dtype, heads, kv_heads, size, options):
    lens = [233, 1, 17, 33, 70]
    check_attention(target, dtype, heads, kv_heads, size, 16, lens, target_parts=6, **options)


@every_target
@pytest.mark.parametrize(("heads", "size", "window"), [(16, 64, 0), (16, 64, 128), (4, 256, 0)])
def test_attention_counts_sinks_once_in_blocks_that_lie_apart(target, heads, size, window):
    options = {"sinks": True, "gap": 3, "window": window, "target_parts": 6}
    check_attention(target, "bfloat16", heads, 2, size, 16, [300, 1, 21], **options)


@every_target
@pytest.mark.parametrize(("window", "alibi"), [(1, False), (20, False), (150, True)])
def test_attention_hides_the_nan_just_outside_a_window(target, window, alibi):
    check_attention(
        target, "float16", 4, 2, 64, 32, [300, 21, 20, 3, 165], window=window, alibi=alibi
    )


@every_target
@pytest.mark.parametrize("target_parts", [1, 200])
def test_attention_gives_the_same_result_unsplit_and_in_many_parts(target, target_parts):
    check_attention(target, "float16", 2, 1, 128, 128, [2700, 70], target_parts=target_parts)


@pytest.mark.parametrize("target", ["gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_attention_reaches_past_128k_tokens(target):
    check_attention(target, "bfloat16", 2, 1, 64, 16, [140_001], target_parts=500)


@every_target
@pytest.mark.parametrize("size", [64, 256])
def test_attention_parts_planned_for_a_longer_context_may_be_empty(target, size):
    case = attention_case(nan_cache(64, 1, 16, size, "float16", device_of(target)), 2, [1000])
    case.batch.seq_lens.fill_(20)
    kernel = partial(decode_attention, library=library_for(target))
    assert_close(case.run(kernel), exact_attention(case), "float16")


@every_target
@pytest.mark.parametrize("edge", [2**15, 2**16], ids=["2GiB", "4GiB-2G-elements-block-65536"])
def test_attention_reads_blocks_either_side_of_a_32_bit_offset(target, edge):
    kernel = partial(decode_attention, library=library_for(target))
    low = nan_cache(2, 8, 32, 128, "float16", device_of(target))
    high = low.new_empty(2, edge + 1, 8, 32, 128)
    assert torch.equal(
        attention_case(low, 8, [40], blocks=[0, 1]).run(kernel),
        attention_case(high, 8, [40], blocks=[edge - 1, edge]).run(kernel),
    )


@every_target
@both_types
@pytest.mark.parametrize(
    ("entry_point", "tokens"),
    [*(("skinny_stream", t) for t in (1, 2, 3, 4)), *(("skinny_matrix", t) for t in (1, 5, 9, 16))],
)
def test_skinny_gemm_takes_any_k_that_is_a_multiple_of_8(target, dtype, entry_point, tokens):
    for k in (8, 72, 576, 4096, 4104, 14336):
        check_gemm(target, dtype, entry_point, tokens, 37, k, bias=k % 16, padding=k % 48)


@every_target
def test_skinny_gemm_gives_workgroups_16_rows_of_a_tall_weight(target):
    check_gemm(target, "bfloat16", "skinny_matrix", 7, 1637, 72)


@every_target
def test_streaming_keeps_subnormal_weights(target):
    """gfx90a's dot product would not."""
    x = torch.full((1, 8), 1024, dtype=torch.float16, device=device_of(target))
    weight = torch.full_like(x, 2**-20)
    out = linear(x, weight, None, library=library_for(target), entry_point="skinny_stream")
    assert out.item() == 2**-7


@every_target
def test_attention_keeps_the_many_small_weights_beside_one_large_one(target):
    """As halves they are subnormal, and gfx90a's matrix cores flush those."""
    cache = nan_cache(64, 1, 16, 64, "float16", device_of(target))
    case = attention_case(cache, 1, [1024], blocks=list(range(64)), target_parts=1)
    case.query.fill_(1), cache[0].zero_(), cache[1].fill_(1)
    cache[0, 0, 0, 0], cache[1, 0, 0, 0] = 10 / (64 * case.params.scale), 0
    out = case.run(partial(decode_attention, library=library_for(target)))
    assert_close(out, exact_attention(case), "float16")


@every_target
@pytest.mark.parametrize("entry_point", ["skinny_stream", "skinny_matrix"])
def test_skinny_gemm_reads_rows_past_a_32_bit_offset(target, entry_point):
    x, near = (randn(3, 64, dtype="float16", seed=s).to(device_of(target)) for s in (1, 2))
    far = near.new_empty(3, 2**30 + 8)[:, :64].copy_(near)
    run = partial(linear, library=library_for(target), entry_point=entry_point)
    assert torch.equal(run(x, far, None), run(x, near, None))


@every_target
def test_a_shape_that_a_kernel_cannot_take_is_an_error(target):
    for size, block_size, heads in [(32, 16, 1), (80, 16, 1), (64, 8, 1), (64, 16, 17)]:
        with pytest.raises(NativeError, match="does not take this shape"):
            check_attention(target, "float16", heads, 1, size, block_size, [5])
    for dtype, entry_point, tokens, k in [
        ("float16", "skinny_stream", 5, 64),
        ("float16", "skinny_matrix", 17, 64),
        ("float16", "skinny_stream", 1, 60),
        ("float32", "skinny_stream", 1, 64),
    ]:
        with pytest.raises(NativeError, match="does not take this shape"):
            check_gemm(target, dtype, entry_point, tokens, 8, k)


def test_gfx1030_streams_for_real_and_its_stubs_return_an_error():
    check_gemm("gfx1030", "float16", "skinny_stream", 4, 37, 4104)
    with pytest.raises(NativeError, match="no matrix instructions"):
        check_gemm("gfx1030", "float16", "skinny_matrix", 4, 37, 64)
    with pytest.raises(NativeError, match="no matrix instructions"):
        check_attention("gfx1030", "float16", 2, 1, 64, 16, [5])


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.slow
def test_swapping_two_lanes_in_the_tile_header_is_caught(target, tmp_path):
    header = shutil.copytree(builder.SOURCES, tmp_path / "csrc") / "common/tile.h"
    right = "DEVICE int row(int) { return lane_id() % 16; }"
    swapped = "DEVICE int row(int) { return lane_id() < 2 ? 1 - lane_id() : lane_id() % 16; }"
    assert right in header.read_text()
    header.write_text(header.read_text().replace(right, swapped))
    only = "paged_attention", "skinny_gemm"
    broken = load_copy(compile_emulated(target, tmp_path / "csrc", only))
    with pytest.raises(AssertionError):
        check_attention(target, "float16", 4, 1, 64, 16, [40], library=broken)
    with pytest.raises(AssertionError):
        check_gemm(target, "float16", "skinny_matrix", 8, 32, 64, library=broken)
