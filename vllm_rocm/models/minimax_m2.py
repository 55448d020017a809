"""MiniMax-M2: Mixtral with biased sigmoid routing, and norms over all heads of queries and keys."""

from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.moe import ExactRouter, MixtureOfExperts
from vllm_rocm.models.family import check_fixed
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.models.mixtral import Mixtral
from vllm_rocm.models.mixtures import LEAST_SIGMOID_TOTAL, NUMBERED_NAMES

# transformers ignores these keys, but other values would mean other arithmetic.
_FIXED = {"scoring_func": "sigmoid", "use_qk_norm": True, "qk_norm_type": "per_layer"}


class MiniMaxM2(Mixtral):
    ROTATES_PARTLY = True

    @staticmethod
    def respell(values: dict[str, Any]) -> None:
        """transformers 5.17 overlooks `rotary_dim`."""
        if (rotated := values.get("rotary_dim")) is not None:
            size = checks.integer("head_dim", values.get("head_dim", 128), 1)
            share = checks.integer("rotary_dim", rotated, 2, size) / size
            values.setdefault("partial_rotary_factor", share)

    @staticmethod
    def check(hf: Any) -> None:
        check_fixed(hf, _FIXED)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        return {"joint_norm_eps": hf.rms_norm_eps, "rotated": self.rotated}

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        name, count = f"{name}.block_sparse_moe", hf.num_local_experts
        bias = ctx.replicated(f"{name}.e_score_correction_bias", count, dtype="float32")
        return MixtureOfExperts(
            ctx,
            f"{name}.experts",
            count,
            hf.intermediate_size,
            hf.hidden_act,
            ExactRouter(ctx, f"{name}.gate", count),
            Routing(hf.num_experts_per_tok, LEAST_SIGMOID_TOTAL, bias, shares="sigmoid"),
            names=NUMBERED_NAMES,
        )
