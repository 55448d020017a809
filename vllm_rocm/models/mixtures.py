"""The mixtures of experts that several families share: Mixtral's, and DeepSeek V3's."""

import math
from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Gate, Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GATED_NAMES, GatedMLP
from vllm_rocm.layers.moe import ExactRouter, MixtureOfExperts, linear_router
from vllm_rocm.models.family import check_fixed
from vllm_rocm.weights.checkpoint import Checkpoint

NUMBERED_NAMES = ("w1", "w3", "w2")  # of the gate, up and down projections
LEAST_SIGMOID_TOTAL = 1e-20  # unlike those of a softmax, the chosen shares may all be 0
# transformers ignores these keys, but other values would mean other arithmetic.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def rename_numbered(checkpoint: Checkpoint) -> None:
    """From `NUMBERED_NAMES` to the usual ones."""
    for numbered, usual in zip(NUMBERED_NAMES, GATED_NAMES, strict=True):
        checkpoint.rename(rf"\.{numbered}\.", f".{usual}.")


def softmax_experts(
    ctx: LayerContext,
    name: str,
    hf: Any,
    count: int,
    inner: int,
    *,
    router: str = "gate",
    normalized: bool = True,
    names: tuple[str, str, str] = GATED_NAMES,
) -> MixtureOfExperts:
    """If `normalized`, the weights of a token's experts add up to 1."""
    return MixtureOfExperts(
        ctx,
        f"{name}.experts",
        count,
        inner,
        hf.hidden_act,
        linear_router(ctx, f"{name}.{router}", count),
        Routing(hf.num_experts_per_tok, least_total=0.0 if normalized else None),
        names=names,
    )


def check_sigmoid_routing(hf: Any, count: int) -> None:
    check_fixed(hf, _FIXED)
    checks.number("routed_scaling_factor", hf.routed_scaling_factor, 0, math.inf)
    size, rest = divmod(count, hf.n_group)
    if rest or size < 2:
        raise ValueError(f"Its {count} experts do not make {hf.n_group} equal groups of 2 or more")
    kept = checks.integer("topk_group", hf.topk_group, 1, hf.n_group)
    checks.integer("num_experts_per_tok", hf.num_experts_per_tok, 1, kept * size)


def sigmoid_routing(ctx: LayerContext, name: str, hf: Any, count: int) -> Routing:
    return Routing(
        hf.num_experts_per_tok,
        least_total=LEAST_SIGMOID_TOTAL if hf.norm_topk_prob else None,
        bias=ctx.replicated(f"{name}.gate.e_score_correction_bias", count, dtype="float32"),
        shares="sigmoid",
        groups=(hf.n_group, hf.topk_group),
        factor=float(hf.routed_scaling_factor),
    )


def sigmoid_experts(
    ctx: LayerContext, name: str, hf: Any, count: int, activation: str | Gate
) -> MixtureOfExperts:
    inner, routing = hf.moe_intermediate_size, sigmoid_routing(ctx, name, hf, count)
    return experts_with_shared(
        ctx, name, count, inner, activation, routing, inner * hf.n_shared_experts
    )


def experts_with_shared(
    ctx: LayerContext,
    name: str,
    count: int,
    inner: int,
    activation: str | Gate,
    routing: Routing,
    width: int,
) -> MixtureOfExperts:
    """`width` is the shared expert's."""
    shared: GatedMLP | str = f"{name}.shared_experts"
    if width != inner:
        shared = GatedMLP(ctx, str(shared), width, activation, False, after_rms_norm=False)
    router = ExactRouter(ctx, f"{name}.gate", count)
    return MixtureOfExperts(
        ctx, f"{name}.experts", count, inner, activation, router, routing, shared=shared
    )
