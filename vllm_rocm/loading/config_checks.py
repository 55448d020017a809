"""Refuses a config that one of the engine's own families would run wrongly."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from vllm_rocm import checks
from vllm_rocm.loading.config_class import layer_kinds
from vllm_rocm.models.family import Model

_FIXED_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "proportional")
_ROPE_TYPES = (*_FIXED_ROPE_TYPES, "dynamic", "longrope")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "intermediate_size",
    "ffn_dim",
    "word_embed_proj_dim",
    "moe_num_experts",
    "moe_layer_interval",
    "decoder_sparse_step",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    *("linear_conv_kernel_dim", "linear_num_heads", "linear_head_dim"),
    *("n_routed_experts", "n_shared_experts", "n_group"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("index_topk", "index_head_dim", "index_n_heads"),
)
_OPTIONAL_SIZES = ("sliding_window", "n_inner", "num_local_experts")
_OPTIONAL_FACTORS = ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar")
_LAYER_INDICES = ("moe_layer_start_index", "moe_layer_end_index", "first_k_dense_replace")
_ROPE_NUMBERS = (
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


def has_key(hf: Any, name: str) -> bool:
    """Whether the family reads that key, under any of its names. A file may have stray ones."""
    real = hf.attribute_map.get
    return any(real(field.name, field.name) == real(name, name) for field in fields(hf))


def check_own_config(family: type[Model], whole: Any) -> None:
    for hf in whole.per_layer_config if whole.is_heterogeneous else [whole]:
        _check_numbers(hf)
        _check_layer_types(family, hf)
        _check_ropes(family, hf)
        _check_causality(hf)
        family.check(hf)


def _check_numbers(hf: Any) -> None:
    for name in _SIZES:
        if has_key(hf, name):
            checks.integer(name, getattr(hf, name), 1)
    for name in _OPTIONAL_SIZES:
        if has_key(hf, name):
            checks.integer(name, getattr(hf, name) or 1, 1)
    if has_key(hf, "rope_parameters"):
        checks.integer("head_dim", getattr(hf, "head_dim", None) or 1, 1)
    for name in _LAYER_INDICES:
        if has_key(hf, name):
            checks.integer(name, getattr(hf, name))
    if has_key(hf, "num_key_value_heads"):
        heads, kv_heads = hf.num_attention_heads, hf.num_key_value_heads
        if heads % kv_heads:
            raise ValueError(f"Its {heads} attention heads cannot share {kv_heads} KV heads")
    for name in _OPTIONAL_FACTORS:
        if has_key(hf, name) and getattr(hf, name) is not None:
            checks.positive(name, getattr(hf, name))


def _check_layer_types(family: type[Model], hf: Any) -> None:
    if has_key(hf, "layer_types"):
        for kind in hf.layer_types or ():
            checks.one_of("A layer's type", kind, family.LAYER_TYPES)
    if "linear_attention" in family.LAYER_TYPES and "full_attention" not in hf.layer_types:
        raise ValueError("At least one of its layers must have the type full_attention")


def _check_ropes(family: type[Model], hf: Any) -> None:
    rope = getattr(hf, "rope_parameters", None) or {"rope_type": "default"}
    if not layer_kinds(rope):
        _check_rope(family, rope, _ROPE_TYPES)
    elif stray := [name for name, each in rope.items() if not isinstance(each, Mapping | None)]:
        kinds = " and ".join(family.LAYER_TYPES)
        raise ValueError(f"Its RoPE differs by layer, so {stray[0]} belongs under {kinds}")
    else:
        for each in filter(None, rope.values()):
            _check_rope(family, each, _FIXED_ROPE_TYPES)


def _check_rope(family: type[Model], rope: Mapping[str, Any], types: tuple[str, ...]) -> None:
    checks.one_of("rope_type", kind := rope.get("rope_type"), types)
    for name in _ROPE_NUMBERS:
        derived = name == "factor" and kind in ("default", "yarn", "longrope")
        if name in rope and not (derived and rope[name] is None):
            checks.positive(name, rope[name])
    share = rope.get("partial_rotary_factor", 1.0)
    if kind == "proportional" or family.ROTATES_PARTLY:
        checks.positive("partial_rotary_factor", share, 1)
    else:
        checks.one_of("partial_rotary_factor", share, (1.0,))


def _check_causality(hf: Any) -> None:
    checks.one_of("is_causal", getattr(hf, "is_causal", True), (True,))
    if has_key(hf, "use_bidirectional_attention"):
        two_way = hf.use_bidirectional_attention
        checks.one_of("use_bidirectional_attention", two_way, (None, False, "vision"))
