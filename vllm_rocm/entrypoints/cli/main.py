"""Parses the command line, and turns a refusal into one line and an exit status."""

import argparse
import io
import sys
from types import ModuleType
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.cli import (
    bench_latency,
    bench_serve,
    bench_throughput,
    chat,
    doctor,
    generate,
    report,
    run_batch,
    serve,
    shared_flags,
    tune,
)
from vllm_rocm.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-rocm", description="LLM inference for AMD GPUs.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add(commands, "generate", generate)
    _add(commands, "chat", chat)
    _add(commands, "serve", serve)
    _add(commands, "run-batch", run_batch)
    _add(commands, "doctor", doctor)
    _add(commands, "tune", tune)
    _add(commands, "report", report)
    bench = commands.add_parser("bench", help="Measure speed.")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    _add(benchmarks, "throughput", bench_throughput)
    _add(benchmarks, "latency", bench_latency)
    _add(benchmarks, "serve", bench_serve, runs_engine=False)
    return parser


def _add(commands: Any, name: str, module: ModuleType, *, runs_engine: bool = True) -> None:
    doc = module.__doc__
    parser = commands.add_parser(name, help=doc, description=doc, allow_abbrev=False)
    if runs_engine:
        shared_flags.add_engine_flags(parser)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run, parser=parser)


def with_dashes(word: str) -> str:
    """vLLM takes --max_model_len too."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def main(argv: list[str] | None = None) -> int:
    words = [with_dashes(word) for word in (sys.argv[1:] if argv is None else argv)]
    args, unknown = build_parser().parse_known_args(words)
    if unknown and "prompts" in args and not any(word.startswith("-") for word in unknown):
        args.prompts += unknown  # argparse leaves over the prompts that follow a flag
    elif unknown:
        hint = checks.suggestion(unknown[0].partition("=")[0], shared_flags.flags_of(args.parser))
        args.parser.exit(2, f"vllm-rocm: error: unknown argument {unknown[0]}.{hint}\n")
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the output
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, RuntimeError) as error:
        print(f"vllm-rocm: error: {error}", file=sys.stderr)
        return 1
