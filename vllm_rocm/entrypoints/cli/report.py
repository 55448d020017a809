"""Check the kernels, time a model here and in your vLLM, and write a report."""

import argparse
import os
import shutil
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli import shared_flags
from vllm_rocm.entrypoints.diagnostics.report.measurement import CPU_SHRINK, Measurement, succeeded
from vllm_rocm.entrypoints.diagnostics.report.output import Output
from vllm_rocm.entrypoints.diagnostics.report.workloads import WORKLOADS
from vllm_rocm.vllm_options import IGNORED_OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vllm-python",
        metavar="PATH",
        help="The interpreter, or the virtualenv, that has vLLM. Default: this one.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="A folder, or a .md or .json file. Default: a new folder, named by the time.",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"Some of {', '.join(WORKLOADS)}. Default: all.",
    )
    parser.add_argument(
        "--shrink",
        type=shared_flags.positive,
        metavar="N",
        help=f"Divide the workloads' requests and lengths by N. Default: 1, CPU {CPU_SHRINK}.",
    )


def run(args: argparse.Namespace) -> int:
    """The status is 1 if the checks find a fault, or if vllm_rocm fails."""
    model = shared_flags.engine_args(args).model
    python = None if args.vllm_python is None else _interpreter(args.vllm_python)
    output = Output((args.output or Path(time.strftime("report-%Y%m%d-%H%M%S"))).expanduser())
    names = list(dict.fromkeys(args.workloads))
    measurement = Measurement(model, _given_options(args), names, args.shrink, output.save)
    try:
        measurement.run(python)
    finally:
        if output.written:
            output.finish(measurement.report)
            print("Wrote", ", ".join(map(str, output.written)))
    return int(not succeeded(measurement.report))


def _given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Each engine keeps its own defaults. Options that we ignore may matter to vLLM."""
    names = (*(option.name for option in fields(EngineArgs)), *IGNORED_OPTIONS)
    implied = (("model", args.model), ("disable_log_stats", True), ("max_model_len", -1))
    given = ((name, getattr(args, name)) for name in names)
    return {name: value for name, value in given if not (value is None or (name, value) in implied)}


def _interpreter(given: str) -> str:
    path = os.path.expanduser(given)
    if not (found := shutil.which(os.path.join(path, "bin/python")) or shutil.which(path)):
        raise ValueError(f"--vllm-python: {given!r} is neither an interpreter nor a virtualenv")
    return os.path.abspath(found)  # links stay: a virtualenv's python is one to the system's
