#!/usr/bin/env python3
"""Check and time the FP8 GEMMs: native, Triton and the vendor's. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import sweep
from sweep import Bench, Row

from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.ops.fp8_linear import Fp8Linear

OTHERS = ("scales", "activations", "padding", "dtype")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--tokens", default=[1, 32, 256, 4096])
    sweep.add_weight_flags(parser)
    add("--scales", choices=["block", "channel"], default=["block"])
    sweep.add_fp8_flags(parser)
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    weights = sweep.weight_shapes(args, bench.device, sweep.LLAMA_8B_LAYER)
    args.activations = args.activations or ["fp8" if bench.device.fp8_format else "wide"]
    others = (getattr(args, name) for name in OTHERS)
    for tokens, (rows, k), *rest in itertools.product(args.tokens, weights, *others):
        yield {"tokens": tokens, "rows": rows, "k": k, **dict(zip(OTHERS, rest, strict=True))}


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    tokens, rows, k, dtype = case["tokens"], case["rows"], case["k"], DTYPE_NAMES[case["dtype"]]
    fp8 = bench.fp8(dtype, case["scales"], case["activations"])
    gemm = Fp8Linear(dtype, (rows, k), replace(fp8, padded=case["padding"] == "on"))
    yield from bench.measure_gemm(gemm, tokens, args.seed, gemm.tolerance)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure, more_figures=["tflops"]))
