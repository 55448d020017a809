"""MiniMax-M3's text model: block-sparse attention, clamped gates, and norms by 1+w."""

from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Gate, Routing
from vllm_rocm.kernels.chosen_blocks import Sparsity
from vllm_rocm.layers.block_sparse import BlockIndex
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.models.family import check_fixed
from vllm_rocm.models.llama import FeedForward, Llama
from vllm_rocm.models.minimax_m2 import MiniMaxM2
from vllm_rocm.models.mixtures import LEAST_SIGMOID_TOTAL, experts_with_shared, rename_numbered
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts, split_rows

# transformers ignores these keys, but other values would mean other arithmetic.
_FIXED = {
    **dict.fromkeys(("use_qk_norm", "use_gemma_norm", "use_routing_bias"), True),
    **{"scoring_func": "sigmoid", "qk_norm_type": "per_head", "attention_output_gate": False},
    **{"n_shared_experts": 1, "swiglu_beta": 1.0},
}
_FIXED_SPARSE = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}
_SPARSE_NAMES = {  # transformers' and the makers'
    **{"index_n_heads": "sparse_num_index_heads", "index_head_dim": "sparse_index_dim"},
    **{"index_block_size": "sparse_block_size", "index_topk_blocks": "sparse_topk_blocks"},
    "index_local_blocks": "sparse_local_block",
}


class MiniMaxM3(Llama):
    LAYER_TYPES = ("full_attention", "indexed_attention", "minimax_m3_sparse")  # the last renamed
    NORM_OFFSET = 1.0
    ROTATES_PARTLY = True
    SPARE = r"(^|\.)mtp\."

    @staticmethod
    def respell(values: dict[str, Any]) -> None:
        """transformers drops the makers' keys, so they are checked here."""
        MiniMaxM2.respell(values)
        sparse = dict(values.get("sparse_attention_config") or {})
        check_fixed(values, _FIXED)
        check_fixed(sparse, _FIXED_SPARSE)
        # transformers saves the first as the second.
        checks.one_of("hidden_act", values.get("hidden_act", "silu"), ("swigluoai", "silu"))
        lists = (sparse.get(f"sparse_{n}", ()) for n in ("attention_freq", "disable_index_value"))
        if any(is_sparse and not is_off for is_sparse, is_off in zip(*lists, strict=False)):
            raise ValueError("sparse_disable_index_value must be 1 for every sparse layer")
        for owner, name in ((values, "moe_layer_freq"), (sparse, "sparse_attention_freq")):
            if name in owner:  # an override may leave fewer layers
                owner[name] = checks.items(name, owner[name])[: values.get("num_hidden_layers")]
        for name in values.keys() & _SPARSE_NAMES:  # an override, which transformers would undo
            sparse[_SPARSE_NAMES[name]] = values[name]
        values["sparse_attention_config"] = sparse

    @staticmethod
    def check(hf: Any) -> None:
        rotated = int(hf.head_dim * hf.rope_parameters.get("partial_rotary_factor", 1))
        checks.one_of("rotary_dim, by partial_rotary_factor,", hf.rotary_dim, (rotated,))
        checks.one_of("index_n_heads", hf.index_n_heads, (hf.num_key_value_heads,))
        checks.even("index_head_dim", hf.index_head_dim, rotated)
        for name in ("index_block_size", "dense_intermediate_size", "shared_intermediate_size"):
            checks.integer(name, getattr(hf, name), 1)
        local = checks.integer("index_local_blocks", hf.index_local_blocks, 1)
        checks.integer("index_topk_blocks", hf.index_topk_blocks, local + 1)
        for name in ("routed_scaling_factor", "swiglu_alpha", "swiglu_limit"):
            checks.positive(name, getattr(hf, name))

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """From transformers' names to the makers', but with one set of names for all experts."""
        split_experts(checkpoint)
        split_rows(checkpoint, "gate_up_proj", gate_proj=1, up_proj=1)
        checkpoint.rename(r"\.indexer\.", ".index_")
        checkpoint.rename(r"\.mlp\.(?=(experts|shared_experts|gate)\.)", ".block_sparse_moe.")
        # transformers 5.17 saves the dense blocks under that name too.
        checkpoint.rename(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)", ".mlp.")
        checkpoint.rename(r"\.gate\.(?=e_score)", ".")
        rename_numbered(checkpoint)

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        local = hf.index_local_blocks
        sparsity = Sparsity(hf.index_block_size, hf.index_topk_blocks - local, local)
        is_sparse = hf.layer_types[layer] != "full_attention"
        return {
            "head_norm_eps": hf.rms_norm_eps,
            "head_norm_offset": self.NORM_OFFSET,
            "rotated": self.rotated,
            "index": BlockIndex(hf.index_head_dim, sparsity) if is_sparse else None,
        }

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        gate = Gate("clamped", float(hf.swiglu_limit), float(hf.swiglu_alpha), shift=1.0)
        if hf.mlp_layer_types[layer] != "sparse":
            return GatedMLP(ctx, f"{name}.mlp", hf.dense_intermediate_size, gate, False)
        name, count, inner = f"{name}.block_sparse_moe", hf.num_local_experts, hf.intermediate_size
        bias = ctx.replicated(f"{name}.e_score_correction_bias", count, dtype="float32")
        top_k, factor = hf.num_experts_per_tok, float(hf.routed_scaling_factor)
        routing = Routing(top_k, LEAST_SIGMOID_TOTAL, bias, shares="sigmoid", factor=factor)
        width = hf.shared_intermediate_size
        return experts_with_shared(ctx, name, count, inner, gate, routing, width)
