"""Reads a LoRA adapter as PEFT saves it. What the engine cannot apply is refused by name."""

import hashlib
import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.config import EngineConfig
from vllm_rocm.kernels.encodings.base import Matrix, widened
from vllm_rocm.layers.adapters import Factors
from vllm_rocm.loading.saved_names import SavedNames
from vllm_rocm.loading.tensor_names import of_text_model
from vllm_rocm.models.registry import family_of
from vllm_rocm.plan import Adapter
from vllm_rocm.text_files import read_json
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.dialects.base import Entry
from vllm_rocm.weights.tensor_files import FLOAT_TYPES, Stored, TensorFiles

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_LACKING = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "target_parameters": "adapters of experts",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT names each variant use_... or ..._config. These change nothing once training has ended.
_PLAIN_VARIANTS = re.compile(r"use_rslora|(eva|corda|astra|loftq|lora_ga|velora|runtime)_config")
# With the others, PEFT changed the base model's weights before the training.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class _Up(Entry):
    """An adapter's second factor. It has its projection's rows, and so is cut as that is."""

    module: str = ""


class _Ups(Checkpoint):
    def transpose(self, name: str, *, keeps_blocks: bool = False) -> None:
        """PEFT lays out its factors alike, however the model stores its weights."""


def read_adapter(
    config: EngineConfig, shapes: Mapping[str, tuple[int, int]], settings_file: Path, weights: Path
) -> Adapter:
    """`shapes` are those of the projections that it may change."""
    settings, dtype = read_json(settings_file), getattr(torch, config.model.shape.dtype)
    _check_settings(settings)
    downs, ups = _pairs(TensorFiles([weights]).tensors)
    factors, digest, read = {}, hashlib.sha256(), dict[str, Tensor]()
    for name, up in sorted(_by_projection(config, ups, shapes).items()):
        module, (rank, inputs) = up.module, downs[up.module].shape
        if name not in shapes:
            _pass_over(module, up.read())
            continue
        if (up.shape[0], inputs) != shapes[name]:
            raise ValueError(
                f"It was made for another model: its {module} gives {name} the shape "
                f"{[up.shape[0], inputs]}, not {list(shapes[name])}"
            )
        if rank > (most := config.args.max_lora_rank):
            raise ValueError(f"It has the rank {rank}, but max_lora_rank is {most}")
        if module not in read:  # a copy, for the file may be written again
            read[module] = downs[module].read().to(dtype, copy=True).contiguous()
        scaled = widened(up.read()) * _scale(settings, module, rank)
        factors[name] = Factors(read[module], scaled.to(dtype).contiguous())
        digest.update(f"{name} {rank}".encode())
        for each in factors[name]:
            if not each.isfinite().all():
                raise ValueError(f"Its {module} has numbers that are not finite in {dtype}")
            digest.update(each.flatten().view(torch.uint8).numpy().data)
    return Adapter(digest.digest(), factors)


def _check_settings(settings: Mapping[str, Any]) -> None:
    checks.one_of("peft_type", settings.get("peft_type") or "LORA", ["LORA"])
    for key, value in settings.items():
        is_variant = re.fullmatch(r"use_.*|.*_config", key) and not _PLAIN_VARIANTS.fullmatch(key)
        if value and (key in _LACKING or is_variant):
            what = _LACKING.get(key, "this variant of LoRA")
            raise ValueError(f"It sets {key}, but the engine cannot apply {what}")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise ValueError(
            f"With init_lora_weights={start!r} it belongs to changed base weights. Have PEFT "
            "convert it, with path_initial_model_for_weight_conversion"
        )


def _pairs(tensors: Mapping[str, Stored]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The first factors and the second, by module."""
    found: dict[str, dict[str, Stored]] = {"A": {}, "B": {}}
    for name, tensor in tensors.items():
        factor = _FACTOR.fullmatch(str(name))
        if not factor or len(tensor.shape) != 2 or tensor.dtype not in FLOAT_TYPES:
            raise ValueError(f"It holds {name}, which is not a LoRA factor of a linear layer")
        found[factor[2]][factor[1]] = tensor
    downs, ups = found.values()
    if not tensors:
        raise ValueError("It holds no tensors")
    for module in downs | ups:
        rank = downs[module].shape[0] if module in downs else 0
        if not rank or module not in ups or ups[module].shape[1] != rank:
            raise ValueError(f"Its {module} needs a lora_A and a lora_B of one rank")
    return downs, ups


def _by_projection(
    config: EngineConfig, ups: Mapping[str, Stored], known: Container[str]
) -> dict[str, _Up]:
    """Under the names that layers use, with fused projections apart."""
    family, hf = family_of(config.model), config.model.hf_config
    entries = {f"{n}.weight": _Up(up.shape, up.dtype, up.read, module=n) for n, up in ups.items()}
    of_text = of_text_model(entries)
    for module in sorted(ups.keys() - {each.module for each in of_text.values()}):
        _pass_over(module, ups[module].read())  # a tower's

    def rearranged(named: dict[str, Entry]) -> dict[str, _Up]:
        (each := _Ups(named, "")).add_prefix(family.BASE, but=family.HEAD)
        family.rearrange(each, hf)
        return {name.removesuffix(".weight"): cast(_Up, up) for name, up in each.entries.items()}

    found, names = rearranged(dict(of_text)), SavedNames(hf)
    if not (unknown := {up.module for name, up in found.items() if name not in known}):
        return found
    for name, up in list(of_text.items()):
        if up.module in unknown and len(saved := names.as_saved(name, widened(up.read()))) == 1:
            of_text[next(iter(saved))] = of_text.pop(name)
    return rearranged(dict(of_text))


def _pass_over(module: str, up: Matrix) -> None:
    """Only if it adds nothing. Training on text alone leaves a tower's factors so."""
    if widened(up).any():
        raise ValueError(
            f"It changes {module}. Adapters apply to the attention and the dense feed-forward "
            "layers of this model, and not to experts, routers, embeddings, the head or a tower"
        )


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    of_module = partial(_setting_of, settings, module)
    if (stated := of_module("r", "rank_pattern")) != rank:
        raise ValueError(f"Its {module} has the rank {rank}, but adapter_config.json says {stated}")
    alpha = checks.number("lora_alpha", of_module("lora_alpha", "alpha_pattern"), -1e30, 1e30)
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _setting_of(settings: Mapping[str, Any], module: str, key: str, patterns: str) -> Any:
    """The first pattern that matches the end of the module's name wins."""
    try:
        for pattern, value in (settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
    except (re.error, AttributeError):
        raise checks.invalid(patterns, "a dict of regexes", settings[patterns]) from None
    return settings.get(key)
