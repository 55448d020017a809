"""Flags that several commands have."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm_rocm.engine_args import EngineArgs, json_object
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.syntaxes import REASONING_PARSERS

_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int},
    "min_tokens": {"type": int},
    "temperature": {"type": float},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "min_p": {"type": float},
    "presence_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "repetition_penalty": {"type": float},
    "stop": {"action": "append"},
    "stop_token_ids": {"action": "extend", "nargs": "+", "type": int},
    "bad_words": {"action": "append"},
    "logit_bias": {"type": json_object},
    "ignore_eos": {"action": "store_true", "default": None},
}


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(value)


def natural(value: str) -> int:
    if int(value) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(value)


def flags_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """argparse has no public way to list a parser's flags, or to find one."""
    return parser._option_string_actions  # noqa: SLF001


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
    EngineArgs.add_cli_args(parser)
    flags_of(parser)["--reasoning-parser"].choices = REASONING_PARSERS
    parser.set_defaults(disable_log_stats=True)


def engine_args(args: argparse.Namespace) -> EngineArgs:
    if args.model and args.model_tag:
        raise ValueError(f"Two models were named: {args.model_tag!r} and {args.model!r}")
    args.model, args.model_tag = args.model or args.model_tag, None
    return EngineArgs.from_cli_args(args)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling options (default: the model's generation config)")
    for name, how in _SAMPLING.items():
        group.add_argument("--" + name.replace("_", "-"), **how)


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, checked before a model is loaded."""
    options = {name: getattr(args, name) for name in _SAMPLING if getattr(args, name) is not None}
    replace(SamplingParams(max_tokens=None), **options)
    return options


def sampling_params(llm: LLM, options: dict[str, Any], max_tokens: int | None) -> SamplingParams:
    """The flags, then the model's generation config, then the command's own `max_tokens`."""
    limit = max_tokens and max(max_tokens, options.get("min_tokens", 0))
    settings: dict[str, Any] = {
        "max_tokens": limit,
        **llm.llm_engine.model_config.sampling_defaults,
    }
    return SamplingParams(**settings | options)


def add_profile_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        action="store_true",
        help="Write a torch profiler trace into VLLM_TORCH_PROFILER_DIR.",
    )


@contextmanager
def profiled(llm: LLM, enabled: bool) -> Iterator[None]:
    if enabled:
        llm.start_profile()
    yield
    if enabled:
        llm.stop_profile()
