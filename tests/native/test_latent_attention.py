"""The native latent decode kernel, against the operation's reference in float32."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.kernels import assert_close, nan_cache, randn
from tests.support.native import TARGETS, device_of, library_for, own_format
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.encodings.fp8 import as_bytes
from vllm_rocm.kernels.latents import DecodeArguments
from vllm_rocm.kernels.native.latent_attention import latent_decode
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.ops.latent_decode import LatentDecode

pytestmark = pytest.mark.parametrize("target", TARGETS)


def arguments_for(target, dtype, heads, lens, *, fp8=False, block_size=16, top_k=0, parts=4):
    """With a model's strides, in blocks that lie apart. What a row must not read is NaN."""
    device, rows = device_of(target), len(lens)
    blocks = sum(-(-length // block_size) for length in lens) + 3
    cache_dtype = f"float8_{own_format(target)}" if fp8 else dtype
    cache = nan_cache(blocks, 1, block_size, 288, cache_dtype, device, gap=1)
    case = attention_case(cache, 1, lens, dtype=getattr(torch, dtype), target_parts=parts)
    query = randn(heads, rows, 512, dtype=dtype).to(device).transpose(0, 1)
    turned = randn(rows, heads, 192, dtype=dtype, seed=1).to(device)[..., 128:]
    params, out = replace(case.params, scale=0.08), query.new_full(query.shape, math.nan)
    chosen = torch.full((rows, top_k), -1, dtype=torch.int32, device=device) if top_k else None
    arguments = DecodeArguments(query, turned, cache, case.batch, params, chosen, out)
    for row, length in enumerate(lens if top_k else []):
        order = torch.randperm(length, generator=torch.Generator().manual_seed(row)).to(device)
        chosen[row, :length] = order[:top_k]
        spoil(arguments, row, order[top_k:])
    return arguments


def spoil(arguments, row, positions, numbers=slice(None)):
    cache, batch = arguments.cache, arguments.batch
    blocks = batch.block_table[batch.slots[row], positions // cache.shape[3]]
    nan = as_bytes(torch.full((1,), math.nan, device=cache.device).to(cache.dtype))
    as_bytes(cache)[:, blocks, 0, positions % cache.shape[3], numbers] = nan


def check(target, dtype, arguments):
    expected = arguments.out.float()
    LatentDecode.reference(*arguments._replace(out=expected))
    latent_decode(*arguments, library=library_for(target))
    assert_close(arguments.out, expected, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])
@pytest.mark.parametrize("heads", [16, 20])
def test_it_takes_ragged_lengths_in_one_part_or_several(target, dtype, fp8, heads):
    check(target, dtype, arguments_for(target, dtype, heads, [270, 1, 17, 33], fp8=fp8))


@pytest.mark.parametrize(("heads", "lens"), [(3, [40, 7]), (20, [140]), (40, [140, 7])], ids=str)
def test_it_takes_any_number_of_heads_and_larger_blocks(target, heads, lens):
    check(target, "bfloat16", arguments_for(target, "bfloat16", heads, lens, block_size=64))


@pytest.mark.parametrize(("heads", "fp8", "parts"), [(8, True, 1), (32, False, 4)])
def test_a_row_reads_only_what_it_has_chosen(target, heads, fp8, parts):
    options = {"fp8": fp8, "top_k": 150, "parts": parts}
    check(target, "float16", arguments_for(target, "float16", heads, [400, 21], **options))


def test_parts_planned_for_a_longer_context_may_be_empty(target):
    arguments = arguments_for(target, "float16", 8, [300])
    arguments.batch.seq_lens.fill_(20)
    check(target, "float16", arguments)


@pytest.mark.parametrize("numbers", [slice(256), slice(256, None)], ids=["latent", "key"])
def test_a_token_of_nan_in_an_fp8_cache_spoils_its_own_row_alone(target, numbers):
    arguments = arguments_for(target, "bfloat16", 16, [140, 20, 3], fp8=True)
    spoil(arguments, 0, 77, numbers)
    spoil(arguments, 1, 19, numbers)
    latent_decode(*arguments, library=library_for(target))
    assert arguments.out[:2].isnan().all()
    assert arguments.out[2].isfinite().all()


def test_small_blocks_are_refused(target):
    arguments = arguments_for(target, "float16", 8, [20], block_size=8)
    with pytest.raises(NativeError, match="error -1"):
        latent_decode(*arguments, library=library_for(target))
