#!/usr/bin/env python3
"""Check the custom all-reduce against RCCL, and time both, on the GPUs of this machine."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import sweep
import torch

from vllm_rocm import envs
from vllm_rocm.distributed import custom_all_reduce as custom
from vllm_rocm.executor.local_launch import LocalLaunch
from vllm_rocm.executor.rank_process import Rank
from vllm_rocm.executor.ranks import Ranks
from vllm_rocm.option_values import integers

WAYS = ("library_us", "one_shot_us", "two_shots_us")


def connect(rank: Rank, dtype: str) -> str | None:
    """Returns why not."""
    try:
        rank.state = rank.group.checked_kernel(getattr(torch, dtype))
    except custom.Unusable as reason:
        return str(reason)
    return None


def time_size(rank: Rank, dtype: str, size: int, graph: bool) -> list[float]:
    x = torch.zeros(size, dtype=torch.uint8, device=rank.group.device).view(getattr(torch, dtype))
    return custom.time_ways(rank.group, rank.state, x, graph=graph, repeats=15)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-ids", type=integers, help="One a rank. Default: every GPU.")
    sweep.add_list(parser, "--kib", default=[size // 1024 for size in custom.SIZES])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--eager", action="store_true", help="Launch each call, with no graph.")
    parser.add_argument("--csv", type=Path)
    return parser


def main() -> None:
    parser = build_parser()
    args = parser.parse_args()
    devices = args.device_ids or list(range(torch.cuda.device_count()))
    if len(devices) < 2 or not torch.cuda.is_available():
        parser.error("This needs at least two GPUs")
    ranks = Ranks(LocalLaunch(devices), replace(envs.read(), custom_all_reduce=True))
    device = ranks.join()
    print(f"{len(devices)} ranks on {device.name}, {args.dtype}")
    if reason := ranks.ask_all(connect, args.dtype)[0]:
        sys.exit(f"The custom all-reduce is unusable: {reason}")
    rows = [("kib", *WAYS)]
    print(*(f"{name:>13}" for name in rows[0]))
    for kib in args.kib:
        times = ranks.ask_all(time_size, args.dtype, kib * 1024, not args.eager)[0]
        rows.append((kib, *(round(each, 1) for each in times)))
        print(*(f"{cell:>13}" for cell in rows[-1]), flush=True)
    if args.csv:
        sweep.write_csv(args.csv, [dict(zip(rows[0], r, strict=True)) for r in rows[1:]], device)


if __name__ == "__main__":
    import benchmark_all_reduce  # the ranks find functions by their module's name

    benchmark_all_reduce.main()
