"""Puts together what layers are built with: from the config, the device and the checkpoint."""

import math
from functools import cache, partial

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.encodings.base import Encoding, widened
from vllm_rocm.kernels.encodings.plain import Widened
from vllm_rocm.layers.adapters import Adapters
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.dispatch import Kernels
from vllm_rocm.platforms import traits
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.dialects.base import Destination, Dialect
from vllm_rocm.weights.dialects.registry import dialect_of
from vllm_rocm.weights.table import WeightTable

_CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale")


def dialect_for(config: EngineConfig) -> Dialect:
    to = Destination(config.model.shape.dtype, config.device, config.env)
    return dialect_of(config.model.hf_config, config.args.quantization, to)


def layer_context(
    config: EngineConfig,
    group: Group,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    kernels: Kernels | None = None,
) -> LayerContext:
    """With no `kernels`, layers get the references."""
    args, dialect, speculation = config.args, dialect_for(config), config.scheduler.speculation
    # Stored weights know better than the config's skip list which of them are encoded.
    source = checkpoint if checkpoint and dialect.is_stored else dialect

    @cache  # layers ask several times, and a config's patterns are slow
    def encoding_of(projection: str) -> Encoding | None:
        encoding = source.encoding_of(projection)
        if encoding and widens_on_load(config, encoding):
            return Widened(encoding.dtype, encoding)
        return encoding

    return LayerContext(
        shape=config.model.shape,
        block_size=config.scheduler.block_size,
        max_len=config.model.max_model_len,
        group=group,
        device=device,
        kernels=kernels or Kernels(Setup(config.device, config.env)),
        weights=WeightTable(device),
        encoding_of=encoding_of,
        order_of=checkpoint.order_of if checkpoint else lambda _: None,
        stored_cache_scales=partial(_cache_scales, checkpoint, config.model.shape.cache_format),
        pads_experts=traits.pads_rows(config.device, config.env.moe_padding),
        pads_plain=traits.pads_plain_weights(config.device, config.env),
        whole_experts=args.enable_expert_parallel,
        wants_draft_head=speculation is not None and speculation.method == "mtp",
        vision=config.model.vision,
        adapters=Adapters(args.max_loras, args.max_lora_rank) if args.enable_lora else None,
        pooling=config.model.pooling,
        num_drafts=speculation.num_speculative_tokens if speculation else 0,
    )


def widens_on_load(config: EngineConfig, encoding: Encoding) -> bool:
    """A CPU has no quick way to widen, so it does that once, unless a flag asks for kernels."""
    env = config.env
    flags = (env.triton_fp8_gemm, env.packed_gemm, env.triton_packed_gemm, env.widened_gemm)
    return not (config.device.is_gpu or encoding.input_form or any(flags))


def _cache_scales(
    checkpoint: Checkpoint | None, cache_format: str | None, attention: str
) -> tuple[float, float]:
    entries = checkpoint.entries if checkpoint and cache_format else {}

    def scale_of(letter: str) -> float:
        names = (f"{attention}.{name.format(letter)}" for name in (*_CACHE_SCALES, "kv_scale"))
        if (name := next((n for n in names if n in entries), None)) is None:
            return 1.0
        # One for each head becomes the largest, under which none of them clips.
        scale = float(widened(entries[name].read()).max())
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} must be above 0 and finite, but is {scale}")
        return scale * (2 if cache_format == "e4m3fnuz" else 1)  # it was made for e4m3fn's range

    return scale_of("k"), scale_of("v")
