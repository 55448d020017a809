"""The packed layout, and Triton's GEMMs for it."""

import importlib.util

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import DEVICE, DTYPES, assert_close, randn
from tests.support.packed import KINDS, coded_weight, packed_weight
from vllm_rocm.kernels.arguments import ExpertParams, Gate, Routing
from vllm_rocm.kernels.encodings.coded import Coded
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton import gemm, packed, product
from vllm_rocm.kernels.triton.experts import experts
from vllm_rocm.kernels.triton.gemm import linear
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.route import Route

every_kind = pytest.mark.parametrize("kind", KINDS)
both_types = pytest.mark.parametrize("dtype", DTYPES[1:])


@given(st.sampled_from(list(KINDS)), st.booleans(), st.data())
def test_any_share_holds_exactly_the_numbers_of_its_file(kind, fnuz, data):
    encoding = Grouped("bfloat16", *KINDS[kind], fnuz and kind == "mxfp8")
    size = data.draw(st.integers(1, 9)) * max(2, encoding.column_unit)
    ranks = data.draw(st.integers(1, 3))
    first = data.draw(st.integers(0, ranks - 1)) * size
    index = slice(data.draw(st.integers(0, 4)), 5), slice(first, first + size)
    coded, exact = coded_weight(kind, 5, ranks * size, seed=size)
    encoding = encoding.with_shares_of(size) if ranks > 1 else encoding
    share = encoding.share_of(coded, index, lambda x: x)
    torch.testing.assert_close(share.widened(), exact[index].float(), rtol=3e-7, atol=0)


def test_scales_far_apart_in_a_row_or_zero_lose_only_what_float32_would():
    scales = torch.tensor([[2.0**20, 2.0**-7, 2.0**-60, 0.0], [2.0**-90] * 4])
    coded = Coded(torch.full((2, 64), 0x7F).byte(), scales, "fp4", 128, 32, dtype=torch.float32)
    held = Grouped("float16", "fp4", 32).share_of(coded, (slice(0, 2), slice(0, 128)), lambda x: x)
    expected = coded.widened()
    expected[0, 64:96] = 0
    assert torch.equal(held.widened(), expected)


@both_types
@every_kind
def test_the_gemm_reads_every_kind_at_ragged_sizes_and_with_splits(kind, dtype):
    for tokens, n, k, tiles in [
        (3, 70, 296, GemmTiles(16, 64, 128, 4, 3, splits=2)),
        (65, 128, 256, GemmTiles(64, 128, 128, 4, 1)),
    ]:
        x, bias = randn(tokens, k, dtype=dtype), randn(n, dtype=dtype, seed=1)
        weight, exact = packed_weight(kind, (n, k), x, fnuz=tokens == 3)
        assert_close(linear(x, weight, bias, tiles=tiles), x.double() @ exact.T + bias, dtype)


@both_types
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize(
    ("first", "second"), [("mxfp4", "mxfp4"), ("int4-64", "int8-32"), ("int4-128", None)]
)
def test_the_two_stacks_of_experts_may_differ_and_reorder_their_input(first, second, tokens, dtype):
    x = randn(tokens, 160, dtype=dtype)
    gate_up, exact_gate_up = packed_weight(first, (4, 2 * 40, 160), x)
    down, exact_down = packed_weight(second or first, (4, 160, 40), x, seed=9)
    down = down if second else exact_down.to(x.dtype)
    routes = Route.reference(randn(tokens, 5, seed=1), Routing(2, 0.0, held=(0, 4)))
    gate, order = Gate("clamped", 1.0, 1.702), randn(4, 160).argsort().int()
    biases = randn(4, 80, dtype=dtype), randn(4, 160, dtype=dtype)
    arguments = x, routes, gate_up, down, None, ExpertParams(gate, *biases, order)
    out = experts(*arguments, tiles=GemmTiles(16, 64, 64, 4, 2))
    wide = ExpertParams(gate, *(each.float() for each in biases), order)
    weights = exact_gate_up.float(), exact_down.float()
    assert_close(out, Experts.reference(x.float(), routes, *weights, None, wide), dtype)


@triton.jit
def _widen_a_block(out_ptr, codes_ptr, scales_ptr, zeros_ptr, FORM: tl.constexpr):
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    scales, zeros = tl.load(scales_ptr + row), None
    if zeros_ptr is not None:
        zeros = tl.load(zeros_ptr + row)
    for step in tl.static_range(4):
        codes = tl.load(codes_ptr + (step * FORM.bits // 16 * 16 + row) * 32 + column)
        wide = packed._step(codes, scales, zeros, step, tl.bfloat16, FORM)
        tl.store(out_ptr + row * 128 + step * 32 + column, wide)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU compiles only its own branches")
@every_kind
def test_amds_loop_of_one_stage_widens_to_bfloat16(kind):
    """The interpreter cannot multiply that type, but it can make it."""
    out = torch.empty(16, 128, dtype=torch.bfloat16)
    weight, exact = packed_weight(kind, out.shape, out)
    given = product.product_arguments(out, weight, GemmTiles(16, 16, 128, 1, 1))
    names = "weight_ptr", "weight_scales_ptr", "zeros_ptr", "FORM"
    _widen_a_block[(1,)](out, *map(given.get, names))
    form = given["FORM"]
    unit = packed._unit(form.is_integer, form.bits, form.fnuz, False, True)
    found = out.double() * unit * weight.factors
    torch.testing.assert_close(found, exact, rtol=2**-7 * 0.71, atol=exact.abs().max() / 1e6)


@triton.constexpr_function
def always():
    return True


def loaded_again(module, **replaced):
    """Triton remembers what it made of a function, and would not see a patch."""
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    vars(copy).update(replaced)
    return copy


@pytest.mark.gpu
@every_kind
def test_amds_way_to_bfloat16_holds_on_any_gpu(kind):
    """The interpreter takes AMD's branches, but cannot run them in this type."""
    loop = loaded_again(packed, is_lean=always).packed_product
    lean = loaded_again(gemm, product=loaded_again(product, packed_product=loop).product)
    x = torch.eye(296, dtype=torch.bfloat16, device="cuda")
    weight, exact = packed_weight(kind, (70, 296), x)
    out = lean.linear(x, weight, None, tiles=GemmTiles(64, 64, 128, 4, 2))
    errors = (out - exact.T) / exact.T.abs().clamp(min=exact.abs().max() / 1e4)
    assert errors.abs().max() < 2**-7 * (0.71 + 0.5)  # it is cut, and the result is rounded
    assert (errors * exact.T.sign()).mean().abs() < 2**-11
