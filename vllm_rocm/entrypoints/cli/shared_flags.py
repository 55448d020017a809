"""Flags that several commands have."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from vllm_rocm.engine_args import EngineArgs, check_alone
from vllm_rocm.entrypoints.cli.parsing import check_with, flags_of
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.option_values import json_object
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.syntaxes import REASONING_PARSERS
from vllm_rocm.vllm_options import LACKING_OPTIONS

# Not in `EngineArgs.add_cli_args`, where they would clash with a script's own.
SHORT_FLAGS = {
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-sc": "--speculative-config",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-asc": "--api-server-count",
}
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


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
    EngineArgs.add_cli_args(parser)
    flags_of(parser)["--reasoning-parser"].choices = REASONING_PARSERS
    parser.set_defaults(disable_log_stats=True)
    check_with(parser, [*(each.name for each in fields(EngineArgs)), *LACKING_OPTIONS], check_alone)


def add_short_flags(parser: argparse.ArgumentParser) -> None:
    """A command's own stay, such as the -q of `chat`."""
    flags = flags_of(parser)
    for short, name in SHORT_FLAGS.items():
        if name in flags:
            flags.setdefault(short, flags[name])


def engine_args(args: argparse.Namespace) -> EngineArgs:
    if args.model and args.model_tag:
        raise ValueError(f"Two models were named: {args.model_tag!r} and {args.model!r}")
    args.model, args.model_tag = args.model or args.model_tag, None
    return EngineArgs.from_cli_args(args)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling options (default: the model's generation config)")
    for name, how in _SAMPLING.items():
        group.add_argument("--" + name.replace("_", "-"), **how)
    check_with(parser, _SAMPLING, _check_sampling)


def _check_sampling(name: str, value: Any) -> None:
    replace(SamplingParams(max_tokens=None), **{name: value})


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
