"""What a model would need, found by building it without any memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models.checkpoint import Checkpoint
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms import dispatch
from vllm_rocm.platforms.binding import REFERENCES


@dataclass(frozen=True)
class Survey:
    """For one rank."""

    use: KernelUse
    weight_bytes: int
    is_fp8: Callable[[str], bool]


def survey(config: EngineConfig, group: Group, checkpoint: Checkpoint | None = None) -> Survey:
    """An FP8 checkpoint knows better than its config's skip list which of its layers are FP8."""
    model, whole = config.model, config.model.shape
    heads, kv_heads = whole.num_heads // group.size, max(1, whole.num_kv_heads // group.size)
    shape = replace(whole, num_heads=heads, num_kv_heads=kv_heads)
    use = KernelUse(shape, config.scheduler.block_size)
    use = dispatch.weight_layout(config.device, use, config.env)
    ctx = LayerContext(REFERENCES, use, group, torch.device("meta"))
    if quantization := model.quantization:
        ctx.is_fp8 = checkpoint.is_fp8 if checkpoint else quantization.covers
    FAMILIES[model.architecture](ctx, model.hf_config, bool(model.hf_config.tie_word_embeddings))
    return Survey(use, ctx.weight_bytes, ctx.is_fp8)
