"""Builds a model and fills its weights."""

from collections.abc import Iterator, Mapping

from vllm_rocm.config import EngineConfig, ModelConfig
from vllm_rocm.kernels.encodings.plain import Indices
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.vision import Vision
from vllm_rocm.loading.context import dialect_for
from vllm_rocm.loading.pooling import dense_tensors
from vllm_rocm.loading.tensor_names import (
    name_in_tower,
    of_draft_head,
    of_text_model,
    spare_pattern,
)
from vllm_rocm.loading.vision import TEXT_ALONE
from vllm_rocm.models.family import Model
from vllm_rocm.models.registry import family_of
from vllm_rocm.weights import files
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.dialects.base import Entry
from vllm_rocm.weights.dialects.parts import INDEX_TYPES
from vllm_rocm.weights.table import Target, WeightTable
from vllm_rocm.weights.tensor_files import FLOAT_TYPES, TensorFiles


def open_checkpoint(config: EngineConfig) -> Checkpoint | None:
    """None for dummy weights."""
    if config.args.load_format == "dummy":
        return None
    family, paths = family_of(config.model), files.weight_files(config.args)
    origin = f"{paths[0]} and {len(paths) - 1} more" if paths[1:] else str(paths[0])
    dialect, tensors = dialect_for(config), TensorFiles(paths).tensors
    checkpoint = Checkpoint(dialect.entries(of_text_model(tensors)), origin)
    checkpoint.add_prefix(family.BASE, but=family.HEAD)
    family.rearrange(checkpoint, config.model.hf_config)
    if pooling := config.model.pooling:
        checkpoint.entries |= dialect.entries(dense_tensors(config.args, pooling))
    if vision := config.model.vision:
        stored = {own: each for name, each in tensors.items() if (own := name_in_tower(name))}
        if not stored:
            raise ValueError(f"The checkpoint in {origin} has no tower for images. {TEXT_ALONE}")
        checkpoint.entries |= tower_entries(vision, Checkpoint(dialect.entries(stored), origin))
    return checkpoint


def tower_entries(vision: Vision, tower: Checkpoint) -> dict[str, Entry]:
    vision.rearrange(tower)
    for name in [name for name, entry in tower.entries.items() if not entry.shape]:
        tower.replace(name, {name: lambda x: x[None]})
    return tower.entries


def load_model(config: ModelConfig, checkpoint: Checkpoint | None, ctx: LayerContext) -> Model:
    """`ctx.weights.finish` must follow."""
    family, hf, table = family_of(config), config.hf_config, ctx.weights
    tied = config.is_tied
    if checkpoint is None:
        model = family(ctx, hf, tied)
        table.randomize()
        return model
    if ctx.wants_draft_head and not of_draft_head(family, checkpoint.entries):
        raise ValueError(
            f"mtp needs a draft head, but the checkpoint in {checkpoint.origin} has none"
        )
    embedding, head = f"{family.EMBEDDING}.weight", f"{family.HEAD}.weight"
    has_embedding, has_head = embedding in checkpoint.entries, head in checkpoint.entries
    if tied and has_embedding and has_head:
        tied = checkpoint.equal(embedding, head)  # like transformers, trust the weights
    model = family(ctx, hf, tied)
    if tied and has_head and not has_embedding:
        table.targets[head] = table.targets.pop(embedding)
    fill(config, checkpoint, table)
    return model


def fill(config: ModelConfig, checkpoint: Checkpoint, table: WeightTable) -> None:
    """Loads all of a checkpoint, or refuses it before anything has changed."""
    family = family_of(config)
    head, spare = f"{family.HEAD}.weight", checkpoint.matching(spare_pattern(family))
    spare += checkpoint.matching(r"^score\.weight$") if config.pooling else []  # if it embeds
    # These change nothing if they are zero. Some GPTQ files give every layer a bias.
    offsets = {*checkpoint.matching(r"(_zero_point|\.bias)$")} - {*table.targets, *table.foreign}
    spare += [name for name in offsets - {*spare} if checkpoint.is_zero(name)]
    spare += of_draft_head(family, checkpoint.entries)
    if faults := list(_faults(checkpoint.entries, table.targets, {*spare, *table.foreign})):
        if table.targets.keys().isdisjoint(checkpoint.entries.keys() - {head}):
            raise ValueError(
                f"The tensors in {checkpoint.origin} are not named as transformers names those of "
                f"{config.architecture}. Convert the checkpoint to transformers' format."
            )
        more = [f"and {len(faults) - 10} more"] if len(faults) > 10 else []
        listed = "".join(f"\n  {fault}" for fault in faults[:10] + more)
        raise ValueError(
            f"The checkpoint in {checkpoint.origin} does not match its config:{listed}"
        )
    for name, entry in checkpoint.entries.items():
        if name in table.targets:
            table.load(name, entry.read())


def _types_for(target: Target) -> tuple[str, ...]:
    return INDEX_TYPES if isinstance(target.parameter.encoding, Indices) else FLOAT_TYPES


def _faults(
    entries: Mapping[str, Entry], targets: Mapping[str, Target], spare: set[str]
) -> Iterator[str]:
    for name, target in targets.items():
        if (entry := entries.get(name)) is None:
            yield f"{name} is missing"
        elif entry.shape != target.shape:
            yield f"{name} has the shape {list(entry.shape)}, not {list(target.shape)}"
        elif entry.dtype not in _types_for(target) and entry.encoding is None:
            yield f"{name} has the type {entry.dtype}, which its config does not explain"
    known = targets.keys() | spare
    yield from (f"{name} is unexpected" for name in entries if name not in known)
