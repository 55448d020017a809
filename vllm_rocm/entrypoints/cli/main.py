"""Parses the command line, and turns a refusal into one line and an exit status."""

import argparse
import io
import os
import select
import signal
import sys
from types import ModuleType
from typing import Any

from vllm_rocm import envs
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
from vllm_rocm.entrypoints.cli.parsing import Parser
from vllm_rocm.version import __version__


def build_parser(version: str = __version__) -> argparse.ArgumentParser:
    parser = Parser(prog="vllm-rocm", description="LLM inference for AMD GPUs.")
    parser.add_argument("-v", "--version", action="version", version=version)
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
    parser = commands.add_parser(name, help=doc, description=doc)
    parser.add_argument(
        "--config", metavar="FILE", help="Flags in YAML. Those on the command line win."
    )
    if runs_engine:
        shared_flags.add_engine_flags(parser)
    module.add_arguments(parser)
    if runs_engine:
        shared_flags.add_short_flags(parser)
    parser.set_defaults(run=module.run, runs_engine=runs_engine)


def main(argv: list[str] | None = None, version: str = __version__) -> int:
    """Under the name `vllm`, the version is that of vLLM's API."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the output
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser(version).parse_args(argv)
        if args.runs_engine:
            envs.warn_of_unread()
        status = int(args.run(args))
        print(end="", flush=True)  # at exit, a closed pipe could not be handled
        return status
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, RuntimeError) as error:
        if isinstance(error, BrokenPipeError) and _has_lost_its_reader(1):  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes again at exit
            return 128 + signal.SIGPIPE
        print(f"vllm-rocm: error: {error}", file=sys.stderr)
        return 1


def _has_lost_its_reader(descriptor: int) -> bool:
    """The pipe that broke may be another, such as the one to an engine."""
    poll = select.poll()
    poll.register(descriptor, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))
