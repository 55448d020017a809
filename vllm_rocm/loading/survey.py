"""What a model would need, found by building it without any memory."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace

import torch

from vllm_rocm.cache_layout import CacheLayout, LayerCache, StateNeed, lay_out
from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.loading.context import layer_context
from vllm_rocm.models.registry import FAMILIES, family_of
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.projection import SplitError


@dataclass(frozen=True)
class Survey:
    """What the layers of one rank declare. All ranks need the same."""

    operations: list[Operation]
    caches: list[LayerCache]
    state: StateNeed
    weight_bytes: int
    widest_mlp: int
    adaptable: dict[str, tuple[int, int]]  # the shapes of the projections that adapters may change


def survey(config: EngineConfig, checkpoint: Checkpoint | None = None) -> Survey:
    try:
        return _survey(config, checkpoint)
    except SplitError as error:
        whole = config.args.enable_expert_parallel
        sizes, others = (
            [split.args.tensor_parallel_size for split, _ in possible_splits(config, each)]
            for each in (whole, not whole)
        )
        message = f"{error}. tensor_parallel_size can be {', '.join(map(str, sizes))}"
        if more := [str(size) for size in others if size not in sizes]:
            message += f", and {'without' if whole else 'with'} enable_expert_parallel also "
        raise ValueError(f"{message}{', '.join(more)}.") from None


def cache_layout(config: EngineConfig, model: Survey, draft: Survey | None = None) -> CacheLayout:
    """One pool for both. KV that goes to another server must have every token in every layer."""
    of_draft = [layer._replace(for_drafts=True) for layer in draft.caches] if draft else []
    transfers = config.args.kv_transfer_config is not None
    if model.state.rows and transfers:
        raise ValueError("kv_transfer_config cannot move the states of recurrent layers")
    if draft and draft.state.rows:
        raise ValueError('A draft model cannot have recurrent layers. Try the method "mtp".')
    # A state may resume from far behind the KV, where a window would be gone.
    slides = not (transfers or model.state.rows or config.model.needs_whole_prompts)
    return lay_out([*model.caches, *of_draft], model.state, slides=slides)


def possible_splits(
    config: EngineConfig, whole_experts: bool
) -> Iterator[tuple[EngineConfig, Survey]]:
    """The fewest ranks first. Each takes a second if the model has hundreds of experts."""
    heads = config.model.shape.num_heads
    for size in (size for size in range(1, heads + 1) if heads % size == 0):
        args = copy(config.args)  # its checks would object to the other options
        args.tensor_parallel_size, args.enable_expert_parallel = size, whole_experts
        with suppress(SplitError):
            yield (split := replace(config, args=args)), _survey(split, None)


def _survey(config: EngineConfig, checkpoint: Checkpoint | None) -> Survey:
    model, group = config.model, Group(0, config.args.tensor_parallel_size)
    ctx = layer_context(config, group, torch.device("meta"), checkpoint)
    (family := family_of(model))(ctx, model.hf_config, model.is_tied)
    if ctx.wants_draft_head and not family.DRAFT_HEAD:
        names = ", ".join(name for name, each in FAMILIES.items() if each.DRAFT_HEAD)
        raise ValueError(f"mtp needs the draft head of one of {names}, not a {model.architecture}")
    needs, adaptable = ctx.declared, ctx.adapters.shapes if ctx.adapters else {}
    return Survey(
        needs.operations, needs.caches, needs.state, ctx.weights.nbytes, needs.widest_mlp, adaptable
    )
