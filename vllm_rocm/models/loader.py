"""Builds a model and fills its weights."""

import torch

from vllm_rocm.config import ModelConfig
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models import files
from vllm_rocm.models.checkpoint import Checkpoint
from vllm_rocm.models.registry import FAMILIES, Model


def load_model(args: EngineArgs, config: ModelConfig, ctx: LayerContext) -> Model:
    family, tied = FAMILIES[config.architecture], bool(config.hf_config.tie_word_embeddings)
    if args.load_format == "dummy":
        model = family(ctx, config, tied)
        _randomize(ctx)
        return model
    checkpoint = Checkpoint(files.weight_files(args))
    embedding, head = f"{family.EMBEDDING}.weight", f"{family.HEAD}.weight"
    has_embedding, has_head = embedding in checkpoint.tensors, head in checkpoint.tensors
    if tied and has_embedding and has_head:
        tied = checkpoint.equal(embedding, head)  # like transformers, trust the weights
    model = family(ctx, config, tied)
    if tied and has_head and not has_embedding:
        ctx.weights[head] = ctx.weights.pop(embedding)
    # Old checkpoints store the rotary frequencies, which follow from the config.
    spare = {name for name in checkpoint.tensors if name.endswith("rotary_emb.inv_freq")}
    checkpoint.load_into(ctx.weights, spare | {head})
    return model


def _randomize(ctx: LayerContext) -> None:
    """The range of vLLM's dummy weights, so that both engines are timed on like numbers."""
    generator = torch.Generator(ctx.device).manual_seed(0)
    for weight in ctx.weights.values():
        weight.target.uniform_(-1e-3, 1e-3, generator=generator)
