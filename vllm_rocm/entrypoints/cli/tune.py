"""Search for this card's fastest kernels for a model. Later starts use what is found."""

import argparse

from vllm_rocm import cache_dir, envs
from vllm_rocm.entrypoints.cli import shared_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear", action="store_true", help="First forget all verdicts. With no model, only that."
    )


def run(args: argparse.Namespace) -> int:
    if args.clear:
        cache_dir.clear(env := envs.read(), "tuning")
        print(f"Cleared {cache_dir.stored(env, 'tuning')}")
        if not (args.model or args.model_tag):
            return 0
    # These import torch.
    from vllm_rocm.engine.startup import resolve_config
    from vllm_rocm.entrypoints.diagnostics import doctor_report, doctor_text

    report = doctor_report.kernels(resolve_config(shared_flags.engine_args(args)), search=True)
    print("\n".join(doctor_text.kernel_lines(report["kernels"])))
    if report["tuning_file"] is None:
        print("There is nothing to tune: this device runs only torch's own kernels.")
    else:
        print(f"Saved in {report['tuning_file']}. To pin it, name a copy in VLLM_ROCM_TUNING_FILE.")
    return 0
