"""Reads config.json and generation_config.json, and refuses what would run wrongly."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from vllm_rocm import checks
from vllm_rocm.config import ModelConfig, ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import DTYPE_NAMES, EngineArgs
from vllm_rocm.envs import Env
from vllm_rocm.models import files
from vllm_rocm.models.quantization import read_quantization
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.sampling_params import SamplingParams

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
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
    hf = _load_hf_config(args)
    generation = _generation_config(args)
    # config.json's id may be stale, or only its class's default.
    eos = _as_list(generation.get("eos_token_id", getattr(hf, "eos_token_id", None)))
    dynamic = _rope(hf)["rope_type"] == "dynamic"
    stored = getattr(hf, "quantization_config", None) or getattr(hf, "compression_config", None)
    fp8, quantization = read_quantization(stored, args.quantization, device, env)
    return ModelConfig(
        hf_config=hf,
        architecture=hf.architectures[0],
        shape=ModelShape(
            dtype=_dtype(args, hf, device),
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            num_layers=hf.num_hidden_layers,
            num_heads=hf.num_attention_heads,
            num_kv_heads=_kv_heads(hf),
            head_size=_head_size(hf),
            fp8=fp8,
            cache_format=None if args.kv_cache_dtype == "auto" else device.stored_fp8,
        ),
        max_model_len=_max_model_len(args, hf, env),
        eos_token_ids=tuple(dict.fromkeys(eos)),
        sampling_defaults=_sampling_defaults(args, generation),
        rope_rescales_after=hf.max_position_embeddings if dynamic else None,
        quantization=quantization,
    )


def _rope(hf: Any) -> Any:
    return getattr(hf, "rope_parameters", None) or {"rope_type": "default"}


def _kv_heads(hf: Any) -> int:
    """By the class: a family without shared heads ignores such a key in its file."""
    return int(
        hf.num_key_value_heads if _has(hf, "num_key_value_heads") else hf.num_attention_heads
    )


def _head_size(hf: Any) -> int:
    given = getattr(hf, "head_dim", None) if _has(hf, "rope_parameters") else None
    return int(given or hf.hidden_size // hf.num_attention_heads)


def _has(hf: Any, name: str) -> bool:
    return any(field.name == name for field in fields(hf))


def _load_hf_config(args: EngineArgs) -> Any:
    if args.model.startswith(("/", ".")) and not Path(args.model).is_dir():
        raise ValueError(f"The model folder {args.model} does not exist")
    if (path := files.find(args, "config.json")) is None:
        raise ValueError(f"{args.model} has no config.json")
    values = files.read_json(path)
    older = {name: v for name in ("rope_scaling", "rope_theta") if (v := getattr(args, name))}
    newer = args.hf_overrides if isinstance(args.hf_overrides, Mapping) else {}
    values = _overridden(values, {**older, **newer})
    architecture = (values.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise ValueError(
            f"The architecture {architecture} is not supported. These are: {', '.join(FAMILIES)}"
        )
    try:
        # Built from the overridden values, so that transformers derives the rest from them.
        hf = AutoConfig.for_model(**values)
    except Exception as error:
        raise ValueError(f"{path} is not a valid config: {error}") from error
    if callable(args.hf_overrides):
        hf = args.hf_overrides(hf)
    if hf.num_attention_heads % _kv_heads(hf):
        heads = f"{hf.num_attention_heads} attention heads"
        raise ValueError(f"The config's {heads} cannot share {_kv_heads(hf)} KV heads")
    checks.one_of("The config's rope_type", _rope(hf).get("rope_type"), ROPE_TYPES)
    rotated = _rope(hf).get("partial_rotary_factor", 1.0)
    checks.one_of("The config's partial_rotary_factor", rotated, (1.0,))
    checks.one_of("The config's is_causal", getattr(hf, "is_causal", True), (True,))
    return hf


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides may spell RoPE or the type one way and the file the other. They still win."""
    merged = {**values, **overrides}
    if "torch_dtype" in overrides:
        merged["dtype"] = merged.pop("torch_dtype")
    if "num_hidden_layers" in overrides and merged.get("layer_types"):
        merged["layer_types"] = merged["layer_types"][: overrides["num_hidden_layers"]]
    spellings = ("rope_scaling", "rope_parameters")
    if not any(name in overrides for name in (*spellings, "rope_theta")):
        return merged
    stored: Any = next((values[name] for name in spellings if values.get(name)), {})
    rope = dict(next((overrides[name] or {} for name in spellings if name in overrides), stored))
    theta = rope.get("rope_theta") or stored.get("rope_theta") or values.get("rope_theta")
    if theta := overrides.get("rope_theta", theta):
        rope["rope_theta"] = theta
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": rope}


def _generation_config(args: EngineArgs) -> dict[str, Any]:
    if args.generation_config in ("auto", "vllm"):  # even `vllm` needs its EOS ids
        path = files.find(args, "generation_config.json")
        return files.read_json(path) if path else {}
    path = Path(args.generation_config, "generation_config.json")
    if not path.is_file():
        raise ValueError(f"generation_config must be auto, vllm or a folder; {path} does not exist")
    return files.read_json(path)


def _sampling_defaults(args: EngineArgs, generation: dict[str, Any]) -> dict[str, Any]:
    known = {} if args.generation_config == "vllm" else generation
    overrides = args.override_generation_config or {}
    wanted = {**known, **checks.known_options(overrides, _SAMPLING_DEFAULTS, (), {})}
    defaults = {name: wanted[name] for name in _SAMPLING_DEFAULTS if wanted.get(name) is not None}
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    if overrides:
        SamplingParams(**defaults)  # refuses a bad value now rather than at the first request
    return defaults


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids


def _dtype(args: EngineArgs, hf: Any, device: DeviceSpec) -> str:
    if args.dtype != "auto":
        return DTYPE_NAMES[args.dtype]
    stored = str(hf.dtype).removeprefix("torch.")
    if not device.is_gpu:
        return "bfloat16" if stored == "bfloat16" and device.has_bfloat16 else "float32"
    return "bfloat16" if stored != "float16" and device.has_bfloat16 else "float16"


def _max_model_len(args: EngineArgs, hf: Any, env: Env) -> int:
    # Bloom's configs name no length, or name it otherwise.
    limit = int(getattr(hf, "max_position_embeddings", None) or getattr(hf, "seq_length", 2048))
    rope = _rope(hf)
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        limit = int(limit * factor)
    if args.max_model_len is None:
        return limit
    if rope["rope_type"] == "yarn":  # often switched on without raising max_position_embeddings
        limit = max(limit, int(rope["original_max_position_embeddings"] * factor))
    message = f"max_model_len is {args.max_model_len}, but the model supports {limit} tokens."
    if args.max_model_len > limit and FAMILIES[hf.architectures[0]].LEARNS_POSITIONS:
        raise ValueError(f"{message} It has no embeddings for later positions.")
    if args.max_model_len > limit and not env.allow_long_max_model_len:
        raise ValueError(f"{message} Set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go past that.")
    return args.max_model_len
