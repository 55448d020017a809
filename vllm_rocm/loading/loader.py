"""Builds a model and fills its weights."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config, ModelConfig
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.kernels import fp8 as formats
from vllm_rocm.kernels.fp8 import BLOCK, Scaled
from vllm_rocm.layers.context import LayerContext, Weight
from vllm_rocm.models.family import Model
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.weights import files
from vllm_rocm.weights.checkpoint import Checkpoint, Entry
from vllm_rocm.weights.tensor_files import TensorFiles
from vllm_rocm.weights.upload import Uploader

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Activations get their scales at run time, and the cache's are looked up apart.
_OTHER_SCALES = r"[._](input|output|[qkv]|kv)_scale$"
# Buffers that follow from the config, and what training adds: TRL's value head, FP8 statistics.
_LEFTOVERS = (
    r"rotary_emb\.(\w*inv_freq|(cos|sin)_cached)$|(^|\.)v_head\."
    r"|\.(position_ids|causal_mask|masked_bias|_extra_state)$"
)
_CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale")
_DUMMY_RANGE = 1e-3  # vLLM's, so that both engines are timed on like numbers


def open_checkpoint(args: EngineArgs, config: ModelConfig) -> Checkpoint | None:
    """None for dummy weights."""
    if args.load_format == "dummy":
        return None
    family, quantization = FAMILIES[config.architecture], config.quantization
    fp8 = config.shape.fp8 if quantization and not quantization.on_load else None
    paths = files.weight_files(args)
    origin = f"{paths[0]} and {len(paths) - 1} more" if paths[1:] else str(paths[0])
    checkpoint = Checkpoint(TensorFiles(paths).tensors, fp8, origin)
    checkpoint.add_prefix(family.BASE, but=family.HEAD)
    family.rearrange(checkpoint, config.hf_config)
    return checkpoint


def load_model(config: ModelConfig, checkpoint: Checkpoint | None, ctx: LayerContext) -> Model:
    family, hf = FAMILIES[config.architecture], config.hf_config
    tied = bool(hf.tie_word_embeddings)
    if checkpoint is None:
        model = family(ctx, hf, tied)
        _randomize(ctx)
        return model
    embedding, head = f"{family.EMBEDDING}.weight", f"{family.HEAD}.weight"
    has_embedding, has_head = embedding in checkpoint.entries, head in checkpoint.entries
    if tied and has_embedding and has_head:
        tied = checkpoint.equal(embedding, head)  # like transformers, trust the weights
    if config.shape.cache_format:
        ctx.cache_scales = partial(_cache_scales, checkpoint, config.shape.cache_format)
    model = family(ctx, hf, tied)
    if tied and has_head and not has_embedding:
        ctx.weights[head] = ctx.weights.pop(embedding)
    spare = checkpoint.matching(f"{family.SPARE}|{_LEFTOVERS}|{_OTHER_SCALES}|^{re.escape(head)}$")
    points = checkpoint.matching("_zero_point$")
    spare += [name for name in points if not checkpoint.entries[name].values.read().float().any()]
    if faults := list(_faults(checkpoint.entries, ctx.weights, {*spare, *ctx.foreign})):
        if ctx.weights.keys().isdisjoint(checkpoint.entries.keys() - {head}):
            raise ValueError(
                f"The tensors in {checkpoint.origin} are not named as transformers names those of "
                f"{config.architecture}. Convert the checkpoint to transformers' format."
            )
        more = [f"and {len(faults) - 10} more"] if len(faults) > 10 else []
        listed = "".join(f"\n  {fault}" for fault in faults[:10] + more)
        raise ValueError(
            f"The checkpoint in {checkpoint.origin} does not match its config:{listed}"
        )
    uploader = Uploader(ctx.device)
    for name, entry in checkpoint.entries.items():
        if name in ctx.weights:
            _fill(ctx.weights[name], entry, config.shape.fp8, uploader)
    return model


def _faults(
    entries: Mapping[str, Entry], weights: Mapping[str, Weight], spare: set[str]
) -> Iterator[str]:
    for name, weight in weights.items():
        if (entry := entries.get(name)) is None:
            yield f"{name} is missing"
        elif entry.values.shape != weight.shape:
            yield f"{name} has the shape {list(entry.values.shape)}, not {list(weight.shape)}"
        elif entry.values.dtype not in _FLOAT_TYPES and entry.scales is None:
            yield f"{name} has the type {entry.values.dtype}, which its config does not explain"
    known = weights.keys() | spare
    yield from (f"{name} is unexpected" for name in entries if name not in known)


def _fill(weight: Weight, entry: Entry, fp8: Fp8Config | None, uploader: Uploader) -> None:
    target, values = weight.target, entry.values.read()
    if isinstance(target, Tensor):
        if entry.scales is not None:  # a head or router, or part of a layer that is not all FP8
            values = Scaled(values, entry.scales(), target.dtype).widened()
        uploader.copy(target, values[weight.index])
        return
    assert fp8 is not None
    rows, columns = weight.index
    if entry.scales is None:  # only the blocks that this rank has a part of
        around = [
            slice(s.start // BLOCK * BLOCK, -(-s.stop // BLOCK) * BLOCK) for s in weight.index
        ]
        blocks = formats.quantize_blocks(uploader.moved(values[tuple(around)]), BLOCK, fp8)
        values, scales = blocks.values, blocks.scales.repeat_interleave(BLOCK, dim=0)
        rows, columns = (
            slice(own.start - wider.start, own.stop - wider.start)
            for own, wider in zip(weight.index, around, strict=True)
        )
    else:
        scales = entry.scales()
    groups = slice(columns.start // BLOCK, -(-columns.stop // BLOCK)) if fp8.blockwise else slice(1)
    share = Scaled(values[rows, columns], scales[rows, groups][:: target.block_rows], target.dtype)
    if share.values.dtype != target.values.dtype:
        share = formats.to_fnuz(replace(share, values=uploader.moved(share.values)))
    uploader.copy(target.values, share.values)
    uploader.copy(target.scales, share.scales.expand_as(target.scales))


def _cache_scales(checkpoint: Checkpoint, cache_format: str, attention: str) -> tuple[float, float]:
    def scale_of(letter: str) -> float:
        names = (f"{attention}.{name.format(letter)}" for name in (*_CACHE_SCALES, "kv_scale"))
        if (name := next((n for n in names if n in checkpoint.entries), None)) is None:
            return 1.0
        # One for each head becomes the largest, under which none of them clips.
        scale = float(checkpoint.entries[name].values.read().float().max())
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} must be above 0 and finite, but is {scale}")
        return scale * (2 if cache_format == "e4m3fnuz" else 1)  # it was made for e4m3fn's range

    return scale_of("k"), scale_of("v")


def _randomize(ctx: LayerContext) -> None:
    generator = torch.Generator(ctx.device).manual_seed(0)
    for target in (weight.target for weight in ctx.weights.values()):
        if isinstance(target, Scaled):
            limit, wide = (
                torch.finfo(target.values.dtype).max,
                target.scales.new_empty(target.shape),
            )
            target.values.copy_(wide.uniform_(-limit, limit, generator=generator))
            target.scales.fill_(_DUMMY_RANGE / limit)
        else:
            target.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
