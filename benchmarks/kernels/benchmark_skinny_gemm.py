#!/usr/bin/env python3
"""Check and time the skinny GEMMs beside the vendor's library. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
import torch
from sweep import Bench, Row

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.kernels.cases import exact_linear
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.ops.linear import PlainLinear

LLAMA_8B = [*sweep.LLAMA_8B_LAYER, (128256, 4096)]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--tokens", default=[1, 4, 16])
    sweep.add_weight_flags(parser)
    add("--padding", default=[0], least=0, help="Times 8, the numbers added to each row's pitch.")
    add("--dtype", choices=["half", "float16", "bfloat16"], default=["bfloat16"])
    parser.add_argument("--bias", action="store_true")
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    weights = sweep.weight_shapes(args, bench.device, LLAMA_8B)
    for tokens, (rows, k), padding, dtype in itertools.product(
        args.tokens, weights, args.padding, args.dtype
    ):
        yield {
            "tokens": tokens,
            "rows": rows,
            "k": k,
            "padding": padding,
            "dtype": dtype,
            "bias": args.bias,
        }


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    tokens, rows, k, dtype = case["tokens"], case["rows"], case["k"], DTYPE_NAMES[case["dtype"]]
    random = partial(torch.randn, dtype=getattr(torch, dtype), device=bench.device.torch_device)
    moved = rows * k * DTYPE_BYTES[dtype]
    weights = [random(rows, k + 8 * case["padding"])[:, :k] for _ in range(bench.copies(moved))]
    x, bias = random(tokens, k), random(rows) if case["bias"] else None
    expected = exact_linear(x, weights[0], bias)
    gemm = PlainLinear(dtype, (rows, k), Plain(dtype))
    for name, kernel in bench.kernels(gemm, tokens).items():
        calls: sweep.Calls = [partial(kernel, x, weight, bias) for weight in weights]
        yield name, bench.measure(kernel(x, weights[0], bias), expected, calls, moved)
    yield from bench.skipped(gemm, tokens)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure))
