"""Show the device, versions, flags and each kernel's verdict, and explain the usual faults."""

import argparse
import json
import os

from vllm_rocm.entrypoints.cli import shared_flags
from vllm_rocm.entrypoints.diagnostics import doctor_text
from vllm_rocm.platforms import cards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--card",
        "--arch",
        "--memory",
        action="append",
        help="Show what an AMD card would get, without one. Give its name (7900xtx, mi325x), its "
        "target (gfx942), its memory (16GB), or the memory with either.",
    )
    parser.add_argument("--prompt", help="Run the model on it, each kernel beside its reference.")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if anything is wrong."""
    named = bool(args.model or args.model_tag)
    if args.prompt is not None and (args.card or not named):
        raise ValueError("--prompt needs --model, and runs on the device that is here: no --card")
    if (word := args.model_tag) and cards.is_known(word) and not os.path.exists(word):
        raise ValueError(f"{word} is a card, not a model: say --card {word!r}")
    card = cards.find(" ".join(args.card)) if args.card else None
    from vllm_rocm.entrypoints.diagnostics import doctor_report  # imports torch

    with doctor_report.stand_in_model() as stand_in:
        if not named:
            args.model = stand_in
        report = doctor_report.examine(shared_flags.engine_args(args), named, card, args.prompt)
    print(json.dumps(report, indent=1) if args.json else "\n".join(doctor_text.lines(report)))
    return int(bool(report["faults"]))
