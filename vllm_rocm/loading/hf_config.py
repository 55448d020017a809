"""Reads config.json and generation_config.json, and refuses what would run wrongly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.config import ModelConfig, ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import DTYPE_NAMES, GENERATION_CONFIG_KEYWORDS, EngineArgs
from vllm_rocm.envs import Env
from vllm_rocm.loading.config_class import build_config, named_architecture
from vllm_rocm.loading.pooling import load_pooling
from vllm_rocm.loading.vision import load_vision
from vllm_rocm.logger import warn_once
from vllm_rocm.models.family import Model
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text_files import read_json
from vllm_rocm.weights import files
from vllm_rocm.weights.dialects.base import Destination
from vllm_rocm.weights.dialects.registry import dialect_of

_FIXED_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "proportional")
ROPE_TYPES = (*_FIXED_ROPE_TYPES, "dynamic", "longrope")
# Their activations grow past float16's range.
_NEED_WIDE_RANGE = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss")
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
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
)


def load_model_config(args: EngineArgs, device: DeviceSpec, env: Env) -> ModelConfig:
    hf, named = _load_hf_config(args)
    is_fallback = _is_fallback(args, hf)
    pooling, usual_length = load_pooling(args, hf, named, is_fallback)
    generation = _generation_config(args)
    # config.json's id may be stale, or only its class's default.
    eos = _as_list(generation.get("eos_token_id", getattr(hf, "eos_token_id", None)))
    rope, dtype = _rope(hf), _dtype(args, hf, device, pools=bool(pooling))
    if (cached := args.kv_cache_dtype).endswith("float16") and cached != dtype:
        raise ValueError(
            f"kv_cache_dtype is {cached}, but the model computes in {dtype}, and a 16-bit cache "
            f"has the model's type. Set dtype to {cached} too, or kv_cache_dtype to auto."
        )
    dynamic, switches = (rope["rope_type"] == kind for kind in ("dynamic", "longrope"))
    dialect = dialect_of(hf, args.quantization, Destination(dtype, device, env))
    context = _max_model_len(args, hf, env, usual_length)
    vision = "Pooling takes only text" if pooling else load_vision(args, hf, context, is_fallback)
    return ModelConfig(
        hf_config=hf,
        architecture=hf.architectures[0],
        shape=ModelShape(
            dtype=dtype,
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            num_layers=hf.num_hidden_layers,
            num_heads=hf.num_attention_heads,
            cache_format=device.stored_fp8 if args.kv_cache_dtype.startswith("fp8") else None,
        ),
        max_model_len=context,
        eos_token_ids=tuple(dict.fromkeys(eos)),
        sampling_defaults=_sampling_defaults(args, generation),
        rope_rescales_after=hf.max_position_embeddings if dynamic else None,
        rope_switches_after=rope["original_max_position_embeddings"] if switches else None,
        weight_format=str(dialect),
        is_fallback=is_fallback,
        vision=None if isinstance(vision, str) else vision,
        why_no_images=vision if isinstance(vision, str) else "",
        block_size=FAMILIES.get(hf.architectures[0], Model).BLOCK_SIZE,
        pooling=pooling,
    )


def _is_fallback(args: EngineArgs, hf: Any) -> bool:
    return args.model_impl == "transformers" or hf.architectures[0] not in FAMILIES


def _rope(hf: Any) -> Any:
    """Of the whole model. One whose layers differ in it has scaled its length already."""
    rope = getattr(hf, "rope_parameters", None)
    return rope if rope and not _is_by_layer_type(rope) else {"rope_type": "default"}


def _is_by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(each, Mapping) for each in rope.values())


def _kv_heads(hf: Any) -> int:
    """By the class: a family without shared heads ignores such a key in its file."""
    return int(
        hf.num_key_value_heads if _has(hf, "num_key_value_heads") else hf.num_attention_heads
    )


def _has(hf: Any, name: str) -> bool:
    """Whether the family reads that key, under any of its names."""
    real = hf.attribute_map.get
    return any(real(field.name, field.name) == real(name, name) for field in fields(hf))


def _load_hf_config(args: EngineArgs) -> tuple[Any, str]:
    """And the architecture that it names."""
    if (path := files.find(args, "config.json")) is None:
        raise ValueError(f"{args.model} has no config.json")
    values = files.read_config(args, path)
    with _naming(path):
        named, hf = named_architecture(args, values), build_config(args, values)
    if callable(args.hf_overrides):
        hf = args.hf_overrides(hf)
    if _is_fallback(args, hf):
        from vllm_rocm.models.fallback.family import check_config  # imports transformers' models

        check_config(hf)
        return hf, named
    with _naming(path):
        for each in hf.per_layer_config if hf.is_heterogeneous else [hf]:
            _check(each)
    return hf, named


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers has kinds of its own, and so may the model's code
        raise ValueError(f"{path} cannot be used: {error}") from error


def _check(hf: Any) -> None:
    for name in _SIZES:
        if _has(hf, name):
            checks.integer(name, getattr(hf, name), 1)
    for name in _OPTIONAL_SIZES:
        if _has(hf, name):
            checks.integer(name, getattr(hf, name) or 1, 1)
    if _has(hf, "rope_parameters"):
        checks.integer("head_dim", getattr(hf, "head_dim", None) or 1, 1)
    for name in _LAYER_INDICES:
        if _has(hf, name):
            checks.integer(name, getattr(hf, name))
    if hf.num_attention_heads % _kv_heads(hf):
        heads = f"{hf.num_attention_heads} attention heads"
        raise ValueError(f"Its {heads} cannot share {_kv_heads(hf)} KV heads")
    for name in _OPTIONAL_FACTORS:
        if _has(hf, name) and getattr(hf, name) is not None:
            checks.positive(name, getattr(hf, name))
    layer_types = FAMILIES[hf.architectures[0]].LAYER_TYPES
    for kind in hf.layer_types or () if _has(hf, "layer_types") else ():
        checks.one_of("A layer's type", kind, layer_types)
    if "linear_attention" in layer_types and "full_attention" not in hf.layer_types:
        raise ValueError("At least one of its layers must have the type full_attention")
    rope = getattr(hf, "rope_parameters", None) or {"rope_type": "default"}
    if not _is_by_layer_type(rope):
        _check_rope(hf, rope, ROPE_TYPES)
    elif stray := [name for name, each in rope.items() if not isinstance(each, Mapping | None)]:
        kinds = " and ".join(layer_types)
        raise ValueError(f"Its RoPE differs by layer, so {stray[0]} belongs under {kinds}")
    else:
        for each in filter(None, rope.values()):
            _check_rope(hf, each, _FIXED_ROPE_TYPES)
    checks.one_of("is_causal", getattr(hf, "is_causal", True), (True,))
    if _has(hf, "use_bidirectional_attention"):
        two_way = hf.use_bidirectional_attention
        checks.one_of("use_bidirectional_attention", two_way, (None, False, "vision"))
    FAMILIES[hf.architectures[0]].check(hf)


def _check_rope(hf: Any, rope: Mapping[str, Any], types: tuple[str, ...]) -> None:
    checks.one_of("rope_type", kind := rope.get("rope_type"), types)
    for name in _ROPE_NUMBERS:
        derived = name == "factor" and kind in ("default", "yarn", "longrope")
        if name in rope and not (derived and rope[name] is None):
            checks.positive(name, rope[name])
    share = rope.get("partial_rotary_factor", 1.0)
    if kind == "proportional" or FAMILIES[hf.architectures[0]].ROTATES_PARTLY:
        checks.positive("partial_rotary_factor", share, 1)
    else:
        checks.one_of("partial_rotary_factor", share, (1.0,))


def _generation_config(args: EngineArgs) -> dict[str, Any]:
    if args.generation_config in GENERATION_CONFIG_KEYWORDS:  # even `vllm` needs its EOS ids
        path = files.find(args, "generation_config.json")
    elif not (path := Path(args.generation_config, "generation_config.json")).is_file():
        raise ValueError(f"generation_config must be auto, vllm or a folder; {path} does not exist")
    if path is None:
        return {}
    if not path.read_bytes().strip():  # transformers goes by config.json then
        warn_once(f"{path} is empty, so the EOS ids come from config.json")
        return {}
    generation = read_json(path)
    with _naming(path):
        for token in _as_list(generation.get("eos_token_id")):
            checks.integer("eos_token_id", token)
    for name in _SAMPLING_DEFAULTS:
        try:
            SamplingParams(**_as_sampling_options({name: generation.get(name)}))
        except ValueError as error:  # transformers loads such a file, and greedy runs work
            warn_once(f"{path}: {error}. The engine's own default is used.")
            del generation[name]
    return generation


def _as_sampling_options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "max_tokens" if name == "max_new_tokens" else name: values[name]
        for name in _SAMPLING_DEFAULTS
        if values.get(name) is not None
    }


def _sampling_defaults(args: EngineArgs, generation: dict[str, Any]) -> dict[str, Any]:
    known = {} if args.generation_config == "vllm" else generation
    overrides = args.override_generation_config or {}
    wanted = {**known, **checks.known_options(overrides, _SAMPLING_DEFAULTS, (), {})}
    defaults = _as_sampling_options(wanted)
    if overrides:
        SamplingParams(**defaults)  # refuses a bad value now rather than at the first request
    return defaults


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _dtype(args: EngineArgs, hf: Any, device: DeviceSpec, *, pools: bool) -> str:
    if args.dtype != "auto":
        return DTYPE_NAMES[args.dtype]
    stored = str(hf.dtype).removeprefix("torch.")
    if hf.model_type.startswith(_NEED_WIDE_RANGE) and device.is_gpu:
        return "bfloat16" if device.has_bfloat16 else "float32"
    if not device.is_gpu:
        return "bfloat16" if stored == "bfloat16" and device.has_bfloat16 else "float32"
    if pools and stored != "bfloat16":  # as in vLLM: its result shows the rounding, unlike a token
        return "float16"
    return "bfloat16" if stored != "float16" and device.has_bfloat16 else "float16"


def _max_model_len(args: EngineArgs, hf: Any, env: Env, usual_length: int | None) -> int:
    family = FAMILIES.get(hf.architectures[0])
    # Bloom's configs name no length, or name it otherwise.
    limit = int(getattr(hf, "max_position_embeddings", None) or getattr(hf, "seq_length", 2048))
    limit -= (family or Model).unused_positions(hf)
    rope = _rope(hf)
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        limit = int(limit * factor)
    if args.max_model_len is None:
        return min(limit, usual_length or limit)
    if rope["rope_type"] == "yarn":  # often switched on without raising max_position_embeddings
        limit = max(limit, int(rope["original_max_position_embeddings"] * factor))
    message = f"max_model_len is {args.max_model_len}, but the model supports {limit} tokens."
    learns_positions = family.LEARNS_POSITIONS if family else not _has(hf, "rope_parameters")
    if args.max_model_len > limit and learns_positions:
        raise ValueError(f"{message} It has no embeddings for later positions.")
    if args.max_model_len > limit and not env.allow_long_max_model_len:
        raise ValueError(f"{message} Set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go past that.")
    return args.max_model_len
