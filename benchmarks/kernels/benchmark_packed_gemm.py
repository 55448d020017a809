#!/usr/bin/env python3
"""Check and time the GEMMs for integer, FP4 and MXFP8 weights. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
from sweep import Bench, Row

from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.ops.packed_linear import PackedLinear


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--tokens", default=[1, 16, 32, 256, 4096])
    sweep.add_weight_flags(parser)
    add("--weights", choices=list(sweep.PACKED_FORMATS), default=["awq"])
    add("--dtype", choices=["half", "float16", "bfloat16"], default=["float16"])
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    shapes = sweep.weight_shapes(args, bench.device, sweep.LLAMA_8B_LAYER)
    for tokens, (rows, k), *rest in itertools.product(
        args.tokens, shapes, args.weights, args.dtype
    ):
        yield {"tokens": tokens, "rows": rows, "k": k, "weights": rest[0], "dtype": rest[1]}


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    dtype, shape = DTYPE_NAMES[case["dtype"]], (case["rows"], case["k"])
    gemm = PackedLinear(dtype, shape, bench.packed(dtype, case["weights"]))
    yield from bench.measure_gemm(gemm, case["tokens"], args.seed)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure, more_figures=["tflops"]))
