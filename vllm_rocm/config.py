"""Settings with every default resolved. They are fixed before anything starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.envs import Env
from vllm_rocm.pooling import Pooling
from vllm_rocm.pooling_params import PoolerConfig as PoolerConfig
from vllm_rocm.speculation import Speculation

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Fp8Config:
    """How FP8 layers compute on this device."""

    format: str  # e4m3fn or e4m3fnuz
    blockwise: bool  # a scale for each 128 inputs, or else one for all
    activations: bool  # quantized at run time, or else the weights are widened
    power_of_two: bool = False  # of the scales that are made here


@dataclass(frozen=True)
class ModelShape:
    """What holds for the whole model. Each layer declares the rest for itself."""

    dtype: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int  # the number of ranks must divide it
    cache_format: str | None = None  # of an FP8 cache

    @property
    def cache_dtype(self) -> str:
        return f"float8_{self.cache_format}" if self.cache_format else self.dtype


@dataclass(frozen=True)
class ModelConfig:
    hf_config: Any
    architecture: str
    shape: ModelShape
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, Any]
    # Dynamic RoPE: past this length, the keys of a prompt depend on how long the prompt is.
    rope_rescales_after: int | None
    rope_switches_after: int | None  # LongRoPE: past this length, all keys are turned otherwise
    weight_format: str  # for comparing: the dialect, and how its layers compute
    is_fallback: bool = False  # it runs through transformers' own code
    vision: Any = None  # a `Vision`, if it takes images
    why_no_images: str = ""
    block_size: int = 16  # that suits it, unless an option names another
    pooling: Pooling | None = None  # if it does not generate

    @property
    def needs_whole_prompts(self) -> bool:
        return self.pooling is not None and self.pooling.needs_whole_prompts

    @property
    def is_tied(self) -> bool:
        """Whether the config says that the head is the embedding."""
        return bool(getattr(self.hf_config, "tie_word_embeddings", False))


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int = 16
    prefix_caching: bool = True
    chunked_prefill: bool = True
    overlap: bool = False
    speculation: Speculation | None = None
    max_model_len: int = 2**31
    max_loras: int = 0


@dataclass(frozen=True)
class EngineConfig:
    args: EngineArgs
    env: Env
    device: DeviceSpec
    model: ModelConfig
    scheduler: SchedulerConfig
    draft: "EngineConfig | None" = None  # of a draft model
    # The weights fill most of a small card, so large steps would take the room of the KV cache.
    is_crowded: bool = False

    def fitted_to(self, longest: int) -> "EngineConfig":
        """With a context that the KV cache holds. Workers refuse a longer one if it was given."""
        length = min(self.model.max_model_len, longest)
        return replace(
            self,
            model=replace(self.model, max_model_len=length),
            scheduler=replace(self.scheduler, max_model_len=length),
        )

    @property
    def wants_graphs(self) -> bool:
        is_eager = self.args.enforce_eager or self.model.pooling is not None  # it never decodes
        return self.device.is_gpu and self.env.graphs is not False and not is_eager


def _default_step(device: DeviceSpec, is_crowded: bool) -> tuple[int, int]:
    """Its most tokens, and its most sequences."""
    if not device.is_gpu:
        return 512, 256
    if is_crowded:
        return 2048, 64
    return (16384, 1024) if device.memory_bytes >= 70 * 2**30 else (8192, 256)


def scheduler_config(
    args: EngineArgs, env: Env, device: DeviceSpec, model: ModelConfig, is_crowded: bool = False
) -> SchedulerConfig:
    default_tokens, default_seqs = _default_step(device, is_crowded)
    max_model_len, vision = model.max_model_len, model.vision
    if max_model_len > 2**19:  # every slot has room for that many tokens, which would take GiB
        default_seqs = min(default_seqs, 256)
    if vision and vision.two_way:  # a step holds a whole image, with the words among its crops
        uncut = min(vision.most_tokens(vision.options) + 128, max_model_len)
        default_tokens = max(default_tokens, uncut)
    budget = args.max_num_batched_tokens or default_tokens
    is_chunked = args.enable_chunked_prefill and not model.needs_whole_prompts
    if not is_chunked and budget < max_model_len:
        if args.max_num_batched_tokens:
            why = ". This model pools each prompt in one step." if model.needs_whole_prompts else ""
            raise ValueError(
                f"Without chunked prefill, max_num_batched_tokens ({budget}) must be at least "
                f"max_model_len ({max_model_len}){why}"
            )
        budget = max_model_len
    max_num_seqs = min(args.max_num_seqs or default_seqs, budget)
    drafts = args.speculative_config
    return SchedulerConfig(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=min(budget, max_num_seqs * max_model_len),
        block_size=args.block_size or model.block_size,
        prefix_caching=args.enable_prefix_caching and not model.needs_whole_prompts,
        chunked_prefill=is_chunked,
        overlap=device.is_gpu if env.overlap is None else env.overlap,
        speculation=None if drafts is None else Speculation.read(drafts),
        max_model_len=max_model_len,
        max_loras=args.max_loras if args.enable_lora else 0,
    )
