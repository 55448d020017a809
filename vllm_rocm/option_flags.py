"""Adds options to an argparse parser, or to one of its groups."""

import argparse
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm_rocm.option_values import literal

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "enable_expert_parallel": ["-ep"],
    "data_parallel_size": ["-dp"],
}
_LISTS = ("cudagraph_capture_sizes", "logits_processors")


def add_flag(
    group: Any, name: str, parse: Callable[[str], Any], doc: str, choices: Any = None
) -> None:
    """`bool` makes a switch, and `list` takes several words."""
    how: dict[str, Any] = {"type": parse, "choices": choices}
    if parse is bool:
        how = {"action": argparse.BooleanOptionalAction}
    elif parse is list:
        how = {"nargs": "+"}
    elif name in _LISTS:
        how["nargs"] = "+"
    elif name == "hf_token":
        how |= {"nargs": "?", "const": True}
    group.add_argument("--" + name.replace("_", "-"), *_SHORT_FLAGS.get(name, ()), help=doc, **how)


def add_other_flags(
    group: Any,
    ignored: Collection[str],
    lacking: Mapping[str, tuple[Any, ...]],
    switches: Collection[str],
) -> None:
    """vLLM's, which the help leaves out. `switches` are those of `ignored` that take no value."""
    for name in (*ignored, *lacking):
        is_switch = name in switches or any(each is False for each in lacking.get(name, ()))
        add_flag(group, name, bool if is_switch else literal, argparse.SUPPRESS)
