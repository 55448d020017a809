"""Makes the `ModelConfig`, from a model's files and the options."""

from typing import Any

from vllm_rocm.config import ModelConfig, ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import DTYPE_NAMES, EngineArgs
from vllm_rocm.envs import Env
from vllm_rocm.loading.config_checks import check_own_config, has_key
from vllm_rocm.loading.config_class import build_config, layer_kinds, named_architecture
from vllm_rocm.loading.generation_config import (
    eos_token_ids,
    read_generation_config,
    sampling_defaults,
)
from vllm_rocm.loading.pooling import load_pooling
from vllm_rocm.loading.vision import load_vision
from vllm_rocm.models.registry import FAMILIES, own_family
from vllm_rocm.weights import files
from vllm_rocm.weights.dialects.base import Destination
from vllm_rocm.weights.dialects.registry import dialect_of

# Their activations grow past float16's range.
_NEED_WIDE_RANGE = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss")


def load_model_config(args: EngineArgs, device: DeviceSpec, env: Env) -> ModelConfig:
    hf, named = _load_hf_config(args)
    is_fallback = _is_fallback(args, hf)
    pooling, usual_length = load_pooling(args, hf, named, is_fallback)
    generation = read_generation_config(args)
    rope, dtype = _rope(hf), _dtype(args, hf, device, pools=bool(pooling))
    if (cached := args.kv_cache_dtype).endswith("float16") and cached != dtype:
        raise ValueError(
            f"kv_cache_dtype is {cached}, but the model computes in {dtype}, and a 16-bit cache "
            f"has the model's type. Set dtype to {cached} too, or kv_cache_dtype to auto."
        )
    is_dynamic, is_longrope = rope["rope_type"] == "dynamic", rope["rope_type"] == "longrope"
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
        eos_token_ids=eos_token_ids(generation, hf),
        sampling_defaults=sampling_defaults(args, generation),
        rope_rescales_after=hf.max_position_embeddings if is_dynamic else None,
        rope_switches_after=rope["original_max_position_embeddings"] if is_longrope else None,
        weight_format=str(dialect),
        is_fallback=is_fallback,
        vision=None if isinstance(vision, str) else vision,
        why_no_images=vision if isinstance(vision, str) else "",
        block_size=own_family(hf).BLOCK_SIZE,
        pooling=pooling,
    )


def _is_fallback(args: EngineArgs, hf: Any) -> bool:
    return args.model_impl == "transformers" or hf.architectures[0] not in FAMILIES


def _rope(hf: Any) -> Any:
    """Of the whole model. One whose layers differ in it has scaled its length already."""
    rope = getattr(hf, "rope_parameters", None)
    return rope if rope and not layer_kinds(rope) else {"rope_type": "default"}


def _load_hf_config(args: EngineArgs) -> tuple[Any, str]:
    """And the architecture that it names."""
    if (path := files.find(args, "config.json")) is None:
        raise ValueError(f"{args.model} has no config.json")
    values = files.read_config(args, path)
    with files.blaming(path):
        named, hf = named_architecture(args, values), build_config(args, values)
    if callable(args.hf_overrides):
        hf = args.hf_overrides(hf)
    if _is_fallback(args, hf):
        from vllm_rocm.models.fallback.family import check_config  # imports transformers' models

        check_config(hf)
        return hf, named
    with files.blaming(path):
        check_own_config(own_family(hf), hf)
    return hf, named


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
    limit -= own_family(hf).unused_positions(hf)
    rope = _rope(hf)
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        limit = int(limit * factor)
    if args.max_model_len is None:
        return min(limit, usual_length or limit)
    if rope["rope_type"] == "yarn":  # often switched on without raising max_position_embeddings
        limit = max(limit, int(rope["original_max_position_embeddings"] * factor))
    message = f"max_model_len is {args.max_model_len}, but the model supports {limit} tokens."
    learns_positions = family.LEARNS_POSITIONS if family else not has_key(hf, "rope_parameters")
    if args.max_model_len > limit and learns_positions:
        raise ValueError(f"{message} It has no embeddings for later positions.")
    if args.max_model_len > limit and not env.allow_long_max_model_len:
        raise ValueError(f"{message} Set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go past that.")
    return args.max_model_len
