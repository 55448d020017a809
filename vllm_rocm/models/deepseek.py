"""DeepSeek V3 and V3.2. Kimi K2 and GLM-4.7-Flash are built like the first, and GLM-5 the next."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from vllm_rocm import checks
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.indexer import Indexer
from vllm_rocm.layers.latent_attention import LatentAttention
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.models.llama import Attention, DraftHead, FeedForward, Llama
from vllm_rocm.models.mixtures import check_sigmoid_routing, sigmoid_experts
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts
from vllm_rocm.weights.projection import Projection


class DeepseekMoe(Llama):
    """V3's experts and draft layer, with any attention."""

    DRAFT_HEAD = r"^model\.layers\.\d+\.(?=enorm\.)"

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        if not ctx.wants_draft_head:
            return
        ctx, index, size = replace(ctx, in_draft_head=True), hf.num_hidden_layers, hf.hidden_size
        name, norm = f"model.layers.{index}", partial(RMSNorm, ctx, eps=hf.rms_norm_eps)
        # Where the layer has an embedding and a head, they are copies of the model's.
        self.draft_head = DraftHead(
            norm(f"{name}.enorm"),
            norm(f"{name}.hnorm"),
            Linear(ctx, Projection(f"{name}.eh_proj", size, 2 * size)),
            self._layer(ctx, name, hf, index, partial(_experts, ctx, f"{name}.mlp", hf)),
            norm(f"{name}.shared_head.norm"),
        )

    @staticmethod
    def check(hf: Any) -> None:
        check_sigmoid_routing(hf, hf.n_routed_experts)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split_experts(checkpoint)

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        kinds = getattr(hf, "mlp_layer_types", None)
        is_sparse = kinds[layer] == "sparse" if kinds else layer >= hf.first_k_dense_replace
        if is_sparse:
            return _experts(ctx, f"{name}.mlp", hf)
        return GatedMLP(ctx, f"{name}.mlp", hf.intermediate_size, hf.hidden_act, False)


def _experts(ctx: LayerContext, name: str, hf: Any) -> MixtureOfExperts:
    return sigmoid_experts(ctx, name, hf, hf.n_routed_experts, hf.hidden_act)


def latent_attention(
    ctx: LayerContext, name: str, hf: Any, gain: float = 1.0, **options: Any
) -> LatentAttention:
    """`gain` multiplies the usual scale of its scores."""
    return LatentAttention(
        ctx,
        name,
        heads=hf.num_attention_heads,
        query_rank=hf.q_lora_rank,
        rank=hf.kv_lora_rank,
        nope_size=hf.qk_nope_head_dim,
        rope_size=hf.qk_rope_head_dim,
        value_size=hf.v_head_dim,
        scale=(hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5 * gain,
        interleaved=bool(getattr(hf, "rope_interleave", True)),
        bias=hf.attention_bias,
        **options,
    )


class DeepseekV3(DeepseekMoe):
    @staticmethod
    def respell(values: dict[str, Any]) -> None:
        """Files give either of a head's sizes, and transformers would turn so many dimensions."""
        values.pop("head_dim", None)

    @staticmethod
    def check(hf: Any) -> None:
        DeepseekMoe.check(hf)
        if hf.q_lora_rank is not None:
            checks.integer("q_lora_rank", hf.q_lora_rank, 1)

    def attention(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> Attention:
        rope, name, gain = hf.rope_parameters, f"{name}.self_attn", 1.0
        if rope["rope_type"] != "default" and (slope := rope.get("mscale_all_dim")):
            gain = (1 + 0.1 * slope * math.log(max(rope["factor"], 1))) ** 2
        return latent_attention(
            ctx,
            name,
            hf,
            gain,
            # As in vLLM and SGLang, with which GLM's makers serve it. transformers fixes 1e-6.
            eps=hf.rms_norm_eps,
            indexer=self.indexer(ctx, f"{name}.indexer", hf, layer),
        )

    def indexer(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> Indexer | None:
        return None


class DeepseekV32(DeepseekV3):
    LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")  # the same, renamed
    SPARE = r"\.indexer\."  # of the layers that share a selection
    INTERLEAVES_INDEXER: ClassVar[bool] = False

    @staticmethod
    def check(hf: Any) -> None:
        DeepseekMoe.check(hf)
        checks.integer("q_lora_rank", hf.q_lora_rank, 1)
        checks.integer("index_head_dim", hf.index_head_dim, hf.qk_rope_head_dim)
        kinds = _indexer_types(hf)
        if len(kinds) < hf.num_hidden_layers or kinds[0] != "full" or {*kinds} - {"full", "shared"}:
            expected = "full or shared for each layer, and full for the first"
            raise checks.invalid("indexer_types", expected, kinds)

    def indexer(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> Indexer:
        if ctx.in_draft_head or _indexer_types(hf)[layer] == "full":
            self._last_indexer = Indexer(
                ctx,
                name,
                heads=hf.index_n_heads,
                size=hf.index_head_dim,
                top_k=hf.index_topk,
                query_rank=hf.q_lora_rank,
                interleaved=getattr(hf, "indexer_rope_interleave", self.INTERLEAVES_INDEXER),
            )
        return self._last_indexer


class Glm5(DeepseekV32):
    INTERLEAVES_INDEXER = True


def _indexer_types(hf: Any) -> list[str]:
    """GLM-5's config class derives them from a pattern or a frequency, if the file has those."""
    return getattr(hf, "indexer_types", None) or ["full"] * hf.num_hidden_layers
