"""The YAML file of `--config`."""

import argparse
import json
from typing import Any

import yaml

from vllm_rocm.text_files import read_text


def read(path: str) -> dict[str, tuple[Any, Any]]:
    """Each key's value, and the same as it was typed: YAML makes the revision 0123 into 83."""
    text = read_text(path)
    try:
        values, typed = (yaml.load(text, each) for each in (yaml.SafeLoader, yaml.BaseLoader))
    except (yaml.YAMLError, ValueError) as error:
        # Its own message quotes the line, or a word of it, which may be a key.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise ValueError(f"{place}: not valid YAML. A value may need quotes") from None
    if not isinstance(values, dict | None):
        raise ValueError(f"{path} must hold flags and their values, as in `port: 8000`")
    return {str(key): (value, typed.get(key, value)) for key, value in (values or {}).items()}


def words(action: argparse.Action, key: str, value: Any, typed: Any) -> list[str]:
    """As a command line would have the value."""
    if not isinstance(value, list | dict):
        return [str(typed)]
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [json.dumps(each) if isinstance(each, dict) else str(each) for each in typed]
    if action.type in (None, str):
        raise ValueError(f"{key} takes one plain value")
    return [json.dumps(value, default=str)]
