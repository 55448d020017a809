"""One token's GEMM with the norm and the activation in it, against float64."""

import pytest
import torch

from tests.support.kernels import assert_close, randn, random_weight
from tests.support.native import TARGETS, device_of, library_for, own_format
from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.encodings.base import widened
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.kernels.native.skinny_folded import folded_linear

pytestmark = pytest.mark.parametrize("target", [*TARGETS, "gfx1030"])
# Whether scales cover 128 columns, and how many rows.
SCALES = {"16-bit": (None, 1), "blocks": (True, 128), "rows": (True, 1), "channels": (False, 1)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", SCALES)
def test_it_takes_every_weight_with_and_without_each_neighbour(target, dtype, kind):
    blockwise, block_rows = SCALES[kind]
    fp8 = None if blockwise is None else Fp8Config(own_format(target), blockwise, False)
    for n, k, before, gated in [
        (40, 16, "norm", False),
        (296, 336, "add and norm", True),
        (16, 8336, "add and norm", False),
        (8, 4112, None if fp8 else "norm", not fp8),
    ]:
        x, residual, scale = randn(3, 1, k, dtype=dtype).to(device_of(target)) * 7
        weight = random_weight((n, k), x, fp8, block_rows, padded=True)
        bias, stream = randn(n, dtype=dtype, seed=1).to(x.device), torch.zeros_like(x)
        adds, offset = before == "add and norm", 0.0 if gated else 3.0
        norm = before and FoldedNorm(scale[0], 20.0, residual if adds else None, stream, offset)
        out = folded_linear(x, weight, bias, norm, gated, library=library_for(target))

        exact = (x + residual if adds else x).double()
        assert torch.equal(stream.double(), exact * adds)
        if norm:
            exact = exact / (exact.square().mean() + 20).sqrt() * (scale.double() + offset)
        exact = exact @ widened(weight).double().T + bias
        gate, up = exact.chunk(2, dim=1)
        assert_close(out, gate * gate.sigmoid() * up if gated else exact, dtype)


def test_a_stream_near_the_limit_of_float16_does_not_overflow_before_its_norm(target):
    x = torch.full((1, 64), 6e4, dtype=torch.float16, device=device_of(target))
    norm, weight = FoldedNorm(torch.full_like(x[0], 4), 0.0, None, x), x.new_ones(8, 64)
    out = folded_linear(x, weight, None, norm, False, library=library_for(target))
    assert out.tolist() == [[256] * 8]


def test_it_refuses_to_write_the_stream_over_what_it_reads(target):
    x, residual = randn(2, 1, 64, dtype="float16").to(device_of(target))
    for stream in (x, residual):
        norm = FoldedNorm(x[0], 1e-5, residual, stream)
        with pytest.raises(NativeError, match="does not take"):
            folded_linear(x, x.new_ones(8, 64), None, norm, False, library=library_for(target))


def test_it_refuses_the_other_fp8_format(target):
    other = "e4m3fn" if own_format(target) == "e4m3fnuz" else "e4m3fnuz"
    x = randn(1, 64, dtype="float16").to(device_of(target))
    weight = random_weight((8, 64), x, Fp8Config(other, False, False))
    norm = FoldedNorm(x[0], 1e-5, None, x)
    with pytest.raises(NativeError, match="reads the other FP8 format"):
        folded_linear(x, weight, None, norm, False, library=library_for(target))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_residual_add_keeps_every_kind_of_nan(target, dtype):
    x = torch.ones(1, 64, dtype=dtype, device=device_of(target))
    residual, stream = x.clone(), x.clone()
    residual.view(torch.int16)[0, :4] = torch.tensor([0x7FFF, -1, 0x7F81, -0x7F])
    x[0, 4:6], residual[0, 4:6] = torch.inf, -torch.inf
    norm = FoldedNorm(torch.ones_like(x[0]), 1e-5, residual, stream)
    out = folded_linear(x, x.new_ones(8, 64), None, norm, False, library=library_for(target))
    assert stream.isnan().tolist() == [[True] * 6 + [False] * 58]
    assert out.isnan().all()
