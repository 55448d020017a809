"""The native kernels on FP8, against float64 on the dequantized operands."""

import itertools
from functools import partial

import pytest
import torch

from tests.support.kernels import assert_close, exact_attention, nan_cache, randn, random_weight
from tests.support.native import TARGETS, device_of, library_for, own_format
from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.encodings.base import widened
from vllm_rocm.kernels.encodings.fp8 import Scaled
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.kernels.native.paged_attention import decode_attention
from vllm_rocm.kernels.native.skinny_fp8 import fp8_linear
from vllm_rocm.ops.quantize import Quantize

pytestmark = pytest.mark.parametrize("target", TARGETS)
both_types = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def check_gemm(target, dtype, fp8, tokens, n, k, block_rows=128, kind="matrix"):
    x = randn(tokens, k, dtype=dtype).to(device_of(target))
    weight, bias = random_weight((n, k), x, fp8, block_rows, padded=True), x.new_ones(n)
    x = Quantize.reference(x, fp8) if fp8.activations else x
    out = fp8_linear(x, weight, bias, library=library_for(target), entry_point=f"skinny_fp8_{kind}")
    assert_close(out, widened(x).double() @ weight.widened().double().T + bias, dtype)


@both_types
@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.parametrize(("blockwise", "block_rows"), [(True, 128), (True, 1), (False, 1)])
def test_the_skinny_gemm_takes_every_kind_of_scale_and_ragged_edges(
    target, dtype, activations, blockwise, block_rows
):
    fp8 = Fp8Config(own_format(target), blockwise, activations)
    for n, k in [(37, 16), (150, 336), (9, 8336)]:
        check_gemm(target, dtype, fp8, 1, n, k, block_rows, "stream")
    if activations and target in ("gfx90a", "gfx1100"):
        with pytest.raises(NativeError, match="no matrix instructions for FP8"):
            check_gemm(target, dtype, fp8, 1, 16, 128)
        return
    for tokens, n, k in [(1, 37, 16), (9, 150, 336), (16, 20, 2560), (3, 1637, 16)]:
        check_gemm(target, dtype, fp8, tokens, n, k, block_rows)


def test_a_token_of_nan_stays_nan(target):
    fp8 = Fp8Config(own_format(target), True, True)
    x = torch.full((1, 128), torch.nan, dtype=torch.float16, device=device_of(target))
    weight, nan = random_weight((8, 128), x, fp8), Quantize.reference(x, fp8)
    nan.scales.fill_(1)  # a maximum may pass over NaN
    out = fp8_linear(
        nan, weight, None, library=library_for(target), entry_point="skinny_fp8_stream"
    )
    assert out.isnan().all()


def test_the_other_format_is_never_read_as_the_cards_own(target):
    other = "e4m3fn" if own_format(target) == "e4m3fnuz" else "e4m3fnuz"
    for kind, activations in itertools.product(("stream", "matrix"), (True, False)):
        with pytest.raises(NativeError, match="reads the other FP8 format"):
            check_gemm(target, "float16", Fp8Config(other, True, activations), 1, 16, 128, 1, kind)
    cache = nan_cache(1, 1, 16, 64, f"float8_{other}", device_of(target))
    case = attention_case(cache, 1, [3], dtype=torch.float16)
    with pytest.raises(NativeError, match="reads the other FP8 format"):
        case.run(partial(decode_attention, library=library_for(target)))
    with pytest.raises(NativeError, match="does not take this shape"):
        check_gemm(target, "float16", Fp8Config(own_format(target), True, False), 1, 16, 136)


@both_types
def test_every_finite_byte_is_widened_exactly(target, dtype):
    format = getattr(torch, f"float8_{own_format(target)}")
    every = torch.arange(256, dtype=torch.uint8, device=device_of(target))
    values = every.where(every.view(format).float().isfinite(), 0).view(format).view(16, 16)
    x = torch.eye(16, dtype=getattr(torch, dtype), device=every.device)
    weight = Scaled(values, x.new_ones(16, 1).float(), dtype=x.dtype)
    run = partial(fp8_linear, weight=weight, bias=None, library=library_for(target))
    assert torch.equal(run(x, entry_point="skinny_fp8_matrix").T.float(), values.float())
    rows = [run(token[None], entry_point="skinny_fp8_stream") for token in x]
    assert torch.equal(torch.cat(rows).T.float(), values.float())


@both_types
@pytest.mark.parametrize(
    ("heads", "size"), [(6, 64), (6, 128), (24, 64), (24, 128), (4, 256), (18, 512)]
)
def test_attention_reads_an_fp8_cache_with_its_scales(target, dtype, heads, size):
    cache = nan_cache(24, 2, 16, size, f"float8_{own_format(target)}", device_of(target))
    case = attention_case(
        cache, heads, [270, 1, 17, 33], dtype=getattr(torch, dtype), window=200, target_parts=6
    )
    kernel = partial(decode_attention, library=library_for(target))
    assert_close(case.run(kernel), exact_attention(case), dtype)


@pytest.mark.parametrize("size", [64, 256])
def test_a_token_of_nan_in_an_fp8_cache_spoils_its_own_row_alone(target, size):
    cache = nan_cache(3, 1, 16, size, f"float8_{own_format(target)}", device_of(target))
    case = attention_case(cache, 2, [20, 9], dtype=torch.float16, blocks=[0, 1, 2])
    cache[:, 0, :, 13] = cache[:, 1, :, 15]
    out = case.run(partial(decode_attention, library=library_for(target)))
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
