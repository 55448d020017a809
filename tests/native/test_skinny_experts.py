"""The 16-bit and FP8 experts of a few tokens, against the reference in float32."""

import pytest
import torch

from tests.support.kernels import assert_close, randn, random_weight
from tests.support.native import TARGETS, device_of, library_for, own_format
from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.arguments import GELU, SILU, ExpertParams, Gate, Routing
from vllm_rocm.kernels.encodings.base import widened
from vllm_rocm.kernels.native.library import NativeError
from vllm_rocm.kernels.native.skinny_experts import experts
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.route import Route

pytestmark = pytest.mark.parametrize("target", [*TARGETS, "gfx1030"])
# Whether scales cover 128 columns, and how many rows.
SCALES = {"16-bit": (None, 1), "blocks": (True, 128), "rows": (True, 1), "channels": (False, 1)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", SCALES)
def test_it_sums_the_experts_that_a_rank_holds(target, dtype, kind):
    blockwise, block_rows = SCALES[kind]
    fp8 = None if blockwise is None else Fp8Config(own_format(target), blockwise, False)
    for tokens, hidden, inner, top_k, held, gate in [
        (1, 144, 80, 2, 5, SILU),
        (3, 32, 16, 3, 2, GELU),  # some routes go to another rank
        (2, 16, 144, 4, 5, Gate("clamped", 0.5, 1.7, 1.0)),
    ]:
        x = randn(tokens, hidden, dtype=dtype).to(device_of(target))
        weights = [
            random_weight((held, *shape), x, fp8, block_rows, padded=True, seed=seed)
            for seed, shape in enumerate([(2 * inner, hidden), (hidden, inner)])
        ]
        logits = randn(tokens, 5, seed=2).to(x.device)
        routes = Route.reference(logits, Routing(top_k, 0.0, held=(0, held)))
        out = experts(x, routes, *weights, fp8, ExpertParams(gate), library=library_for(target))
        wide = (widened(each).float() for each in weights)
        exact = Experts.reference(x.float(), routes, *wide, None, ExpertParams(gate))
        assert_close(out, exact, dtype)


def test_threads_take_several_turns_along_long_rows(target):
    for hidden, inner in [(4112, 16), (16, 2064)] if target == "gpu" else [(16, 2064)]:
        x = randn(1, hidden, dtype="float16").to(device_of(target))
        weights = random_weight((2, 2 * inner, hidden), x), random_weight((2, hidden, inner), x)
        routes = Route.reference(x[:, :2].float(), Routing(2, 0.0))
        out = experts(x, routes, *weights, None, library=library_for(target))
        exact = Experts.reference(x.float(), routes, *(each.float() for each in weights), None)
        assert_close(out, exact, "float16")


def test_a_token_with_no_expert_on_this_rank_gets_zeros(target):
    x = randn(1, 16, dtype="float16").to(device_of(target))
    routes = torch.full((1, 2), 3, dtype=torch.int32, device=x.device), x[:, :2].float() * 0
    weights = x.new_full((3, 32, 16), torch.nan), x.new_full((3, 16, 16), torch.nan)
    assert not experts(x, routes, *weights, None, library=library_for(target)).any()


def test_it_refuses_rows_that_are_not_whole_loads(target):
    x = randn(1, 24, dtype="float16").to(device_of(target))
    routes = Route.reference(x[:, :2].float(), Routing(1, 0.0))
    weights = x.new_ones(2, 32, 24), x.new_ones(2, 24, 16)
    with pytest.raises(NativeError, match="does not take"):
        experts(x, routes, *weights, None, library=library_for(target))
