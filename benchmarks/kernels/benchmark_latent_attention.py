#!/usr/bin/env python3
"""Check and time decoding over latents (MLA): native and Triton. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
from sweep import Bench, Row

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.kernels.latents import LatentShape
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.latent_decode import LatentDecode

SIZES = ("heads", "batch_size", "seq_len", "top_k")
# A rank of DeepSeek's on eight GPUs, then all of its heads, and GLM-4.7-Flash.
SUITE = [
    *((16, 128, 4096, 0), (16, 128, 8192, 2048), (128, 32, 4096, 0)),
    *((20, 1, 128, 0), (20, 1, 640, 0), (20, 1, 16000, 0), (20, 32, 1100, 0), (20, 4, 16000, 0)),
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--heads", default=[16], help="Of one rank.")
    add("--batch-size", help="Default: 128, or 2 on a CPU.")
    add("--seq-len", "--context-len", help="Default: 4096, or 256 on a CPU.")
    add("--top-k", default=[0], least=0, help="The tokens that a row chooses. 0: all.")
    add("--block-size", default=[16])
    add("--dtype", choices=["half", "float16", "bfloat16"], default=["bfloat16"])
    add("--kv-cache-dtype", choices=["auto", "fp8"], default=["auto"])
    parser.add_argument("--suite", action="store_true", help="Eight shapes of real models.")
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    args.batch_size = args.batch_size or [128 if bench.device.is_gpu else 2]
    args.seq_len = args.seq_len or [4096 if bench.device.is_gpu else 256]
    sizes = SUITE if args.suite else itertools.product(*(getattr(args, name) for name in SIZES))
    others = ("block_size", "dtype", "kv_cache_dtype")
    for size, *rest in itertools.product(sizes, *(getattr(args, name) for name in others)):
        yield dict(zip(SIZES + others, (*size, *rest), strict=True))


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    heads, batch, length, top_k = (case[name] for name in SIZES)
    dtype, block_size = DTYPE_NAMES[case["dtype"]], case["block_size"]
    if block_size & (block_size - 1):
        yield "", sweep.skip("blocks must be a power of two")
        return
    cache_dtype = f"float8_{bench.device.stored_fp8}" if case["kv_cache_dtype"] == "fp8" else dtype
    need, lens = CacheNeed(1, 288, cache_dtype, block_size), [length] * batch
    bench.copies(sum(lens) * need.bytes_per_token)  # it raises if a CPU has no room
    shape = LatentShape(heads, 512, 128, 64, 128)
    operation = LatentDecode(dtype, heads, need, shape=shape, top_k=top_k)
    inputs, kernels = Inputs(bench.device, dtype, 0), bench.kernels(operation, batch)
    step = operation.case(inputs, lens)
    kernels["torch"](*(expected := operation.arguments(inputs, step)))
    for name, kernel in sweep.fast_ones(kernels):
        kernel(*(found := operation.arguments(inputs, step)))
        timed = operation.timed(inputs, lens, kernel)
        # The reference reads lengths on the host, so it cannot be timed in a graph.
        yield name, bench.measure(found.out, expected.out, *timed, graph=name != "torch")
    yield from bench.skipped(operation, batch)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure))
