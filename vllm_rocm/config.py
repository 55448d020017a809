"""Settings with every default resolved. They are fixed before anything starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.envs import Env

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class ModelShape:
    """The sizes that kernels and the KV cache depend on."""

    dtype: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size * DTYPE_BYTES[self.dtype]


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


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int = 16
    prefix_caching: bool = True
    chunked_prefill: bool = True
    overlap: bool = False


@dataclass(frozen=True)
class EngineConfig:
    args: EngineArgs
    env: Env
    device: DeviceSpec
    model: ModelConfig
    scheduler: SchedulerConfig


def scheduler_config(
    args: EngineArgs, env: Env, device: DeviceSpec, max_model_len: int
) -> SchedulerConfig:
    large = device.is_gpu and device.memory_bytes >= 70 * 2**30
    budget = args.max_num_batched_tokens or (16384 if large else 8192 if device.is_gpu else 512)
    if not args.enable_chunked_prefill and budget < max_model_len:
        if args.max_num_batched_tokens:
            raise ValueError(
                f"Without chunked prefill, max_num_batched_tokens ({budget}) must be at least "
                f"max_model_len ({max_model_len})"
            )
        budget = max_model_len
    max_num_seqs = min(args.max_num_seqs or (1024 if large else 256), budget)
    return SchedulerConfig(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=min(budget, max_num_seqs * max_model_len),
        block_size=args.block_size,
        prefix_caching=args.enable_prefix_caching,
        chunked_prefill=args.enable_chunked_prefill,
        overlap=device.is_gpu if env.overlap is None else env.overlap,
    )
