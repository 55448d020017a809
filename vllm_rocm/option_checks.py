"""Checks the value of one engine option, whatever the others are."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import Field
from typing import Any

from vllm_rocm import checks
from vllm_rocm.kv_transfer_config import KVTransfer
from vllm_rocm.option_values import json_object, size
from vllm_rocm.pooling_params import PoolerConfig
from vllm_rocm.speculation import Speculation

# The keys of structured_outputs_config. A schema never allows additional properties unasked.
IGNORED_KEYS = ("backend", "disable_fallback", "disable_additional_properties")
LACKING_KEYS: dict[str, tuple[Any, ...]] = {
    "disable_any_whitespace": (False,),
    "enable_in_reasoning": (False,),
    "reasoning_parser_plugin": ("",),
}
_MEDIA_SIZES = {
    "image": ("width", "height"),
    "video": ("num_frames", "width", "height"),
    "audio": ("length",),
}


def reasoning_parser_in(structured_outputs_config: Mapping[str, Any]) -> str | None:
    name = "reasoning_parser"
    found = checks.known_options(structured_outputs_config, (name,), IGNORED_KEYS, LACKING_KEYS)
    return checks.text(name, found.get(name) or "") or None


def _check_media_limits(limits: Mapping[str, Any]) -> None:
    for kind, limit in limits.items():
        name = f"limit_mm_per_prompt's {checks.text('a kind of media', kind)}"
        if kind not in _MEDIA_SIZES and (hint := checks.suggestion(kind, _MEDIA_SIZES)):
            raise ValueError(f"{name} is no kind of media.{hint}")  # models add kinds of their own
        for key, value in (limit if isinstance(limit, Mapping) else {"count": limit}).items():
            checks.one_of(f"A key of {name}", key, ("count", *_MEDIA_SIZES.get(kind, ())))
            if value is not None:
                checks.integer(f"{name} {key}", value, 0 if key == "count" else 1)


# Beyond what an option's type and choices say.
_CHECKS: dict[str, Callable[[Any], object]] = {
    "gpu_memory_utilization": lambda share: checks.positive("gpu_memory_utilization", share, 1),
    "rope_theta": lambda theta: checks.number("rope_theta", theta, 1, 1e30),
    "speculative_config": Speculation.read,
    "kv_transfer_config": KVTransfer.read,
    "structured_outputs_config": reasoning_parser_in,
    "pooler_config": lambda options: PoolerConfig(**options),
    "limit_mm_per_prompt": _check_media_limits,
}


def checked(option: Field[Any], value: Any) -> Any:
    name, parse = option.name, option.metadata["parse"]
    if value is None or (name == "max_model_len" and value == -1):
        return option.default
    if option.metadata["choices"]:
        checks.one_of(name, value, option.metadata["choices"])
    elif parse in (size, int):
        lowest = {"seed": -math.inf, "max_logprobs": -1}.get(name, 1)
        return checks.integer(name, value, lowest)
    elif parse is bool:
        checks.boolean(name, value)
    elif parse is list:
        return [checks.text(f"each of {name}", each) for each in checks.items(name, value)]
    elif parse is json_object:
        if not (isinstance(value, Mapping) or (name == "hf_overrides" and callable(value))):
            raise checks.invalid(name, "a dict", value)
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif parse is str and name != "hf_token":
        checks.text(name, value)
    if name in _CHECKS:
        _CHECKS[name](value)
    return value
