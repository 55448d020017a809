"""What a model would need, found by building it without any memory."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.layers.context import LayerContext, SplitError
from vllm_rocm.models.family import Model
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms import dispatch
from vllm_rocm.platforms.binding import REFERENCES
from vllm_rocm.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Survey:
    """For one rank. All ranks need the same."""

    use: KernelUse
    weight_bytes: int
    is_fp8: Callable[[str], bool]

    @property
    def kv_bytes_per_token(self) -> int:
        shape = self.use.shape
        return (
            shape.kv_bytes_per_token // shape.num_layers * (shape.num_layers + self.use.draft_head)
        )


def survey(config: EngineConfig, checkpoint: Checkpoint | None = None) -> Survey:
    """An FP8 checkpoint knows better than its config's skip list which of its layers are FP8."""
    try:
        return _survey(config, checkpoint)
    except SplitError as error:
        whole = config.args.enable_expert_parallel
        sizes, others = (list(possible_splits(config, each)) for each in (whole, not whole))
        message = f"{error}. tensor_parallel_size can be {', '.join(map(str, sizes))}"
        if more := [str(size) for size in others if size not in sizes]:
            message += f", and {'without' if whole else 'with'} enable_expert_parallel also "
        raise ValueError(f"{message}{', '.join(more)}.") from None


def possible_splits(config: EngineConfig, whole_experts: bool) -> dict[int, EngineConfig]:
    """By the number of ranks."""
    found, heads = {}, config.model.shape.num_heads
    for size in (size for size in range(1, heads + 1) if heads % size == 0):
        args = copy(config.args)  # its checks would object to the other options
        args.tensor_parallel_size, args.enable_expert_parallel = size, whole_experts
        with suppress(SplitError):
            _survey(split := replace(config, args=args), None)
            found[size] = split
    return found


def _survey(config: EngineConfig, checkpoint: Checkpoint | None) -> Survey:
    group = Group(0, config.args.tensor_parallel_size)
    model, whole = config.model, config.model.shape
    heads, kv_heads = whole.num_heads // group.size, max(1, whole.num_kv_heads // group.size)
    shape = replace(whole, num_heads=heads, num_kv_heads=kv_heads)
    use = KernelUse(shape, config.scheduler.block_size)
    use.whole_experts = config.args.enable_expert_parallel
    speculation = config.scheduler.speculation
    use.draft_head = speculation is not None and speculation.method == "mtp"
    use = dispatch.weight_layout(config.device, use, config.env)
    ctx = LayerContext(REFERENCES, use, group, torch.device("meta"))
    if quantization := model.quantization:
        ctx.is_fp8 = checkpoint.is_fp8 if checkpoint else quantization.covers
    tied = bool(model.hf_config.tie_word_embeddings)
    (family := FAMILIES[model.architecture])(ctx, model.hf_config, tied)
    if use.draft_head and family.draft is Model.draft:
        raise ValueError(f"mtp needs the draft head of ERNIE 4.5 MoE, not a {model.architecture}")
    return Survey(use, ctx.weight_bytes, ctx.is_fp8)
