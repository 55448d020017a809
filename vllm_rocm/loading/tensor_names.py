"""Tells by a tensor's name which part of a model it belongs to, and whether it may go unused."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from vllm_rocm.models.family import Model

Held = TypeVar("Held")

# Activations get their scales at run time, and the cache's are looked up apart.
_OTHER_SCALES = r"[._]((input|input_global|output|activation|[qkv]|kv)_scale|input_zero_point)$"
# Buffers that follow from the config, and what training adds: TRL's value head, FP8 statistics.
_LEFTOVERS = (
    r"rotary_emb\.(\w*inv_freq|(cos|sin)_cached)$|(^|\.)v_head\."
    r"|\.(position_ids|causal_mask|masked_bias|_extra_state)$"
)
_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.|(?=(?P<head>lm_head\.)))?")
_TOWER = re.compile(
    r"^(model\.)?(?=(visual|vision_model|vision_tower|vision_embedder|embed_vision"
    r"|connector|multi_modal_projector|resampler_model)\.)"
)
OTHER_TOWERS = re.compile(r"^(model\.)?(audio_tower|embed_audio|mm_projector|patch_merge_mlp)\.")


def name_in_tower(name: str) -> str | None:
    return _TOWER.sub("", name) if _TOWER.match(name) else None


def name_in_text_model(name: str) -> str:
    return _TEXT_MODEL.sub(lambda found: "" if found["head"] else "model.", name)


def of_text_model(tensors: Mapping[str, Held]) -> dict[str, Held]:
    """Of a model with towers, only those, under the names that they would have on their own."""
    if not any(map(_TEXT_MODEL.match, tensors)):
        return {name: tensor for name, tensor in tensors.items() if not _TOWER.match(name)}
    return {
        name_in_text_model(name): tensor
        for name, tensor in tensors.items()
        if _TEXT_MODEL.match(name) or name.startswith(("lm_head.", "mtp."))
    }


def of_draft_head(family: type[Model], names: Collection[str]) -> list[str]:
    found = map(re.compile(family.DRAFT_HEAD or "(?!)").match, names)
    starts = tuple({each[0] for each in found if each})
    return [name for name in names if name.startswith(starts)]


def spare_pattern(family: type[Model]) -> str:
    """For the tensors that may go unused."""
    return rf"{family.SPARE}|{_LEFTOVERS}|{_OTHER_SCALES}|^{re.escape(family.HEAD)}\.weight$"
