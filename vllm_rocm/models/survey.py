"""What a model would need, found by building it without any memory."""

from dataclasses import dataclass, replace

import torch

from vllm_rocm.config import ModelConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms.binding import REFERENCES


@dataclass(frozen=True)
class Survey:
    """For one rank."""

    use: KernelUse
    weight_bytes: int


def survey(config: ModelConfig, block_size: int, group: Group) -> Survey:
    whole = config.shape
    heads, kv_heads = whole.num_heads // group.size, max(1, whole.num_kv_heads // group.size)
    use = KernelUse(replace(whole, num_heads=heads, num_kv_heads=kv_heads), block_size)
    ctx = LayerContext(REFERENCES, use, group, getattr(torch, whole.dtype), torch.device("meta"))
    FAMILIES[config.architecture](ctx, config, bool(config.hf_config.tie_word_embeddings))
    return Survey(use, sum(weight.target.nbytes for weight in ctx.weights.values()))
