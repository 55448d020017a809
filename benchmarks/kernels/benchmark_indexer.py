#!/usr/bin/env python3
"""Check and time sparse attention's indexer, by default DeepSeek V3.2's. Every size takes a list.

The tokens of `decodes` and `top_k` are sequences of that length. Those of `prompts` end one.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
from sweep import Bench, Calls, Row

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.ops.common.probe import Inputs, Kernel
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.index_cache import IndexCache
from vllm_rocm.ops.index_scores import IndexScores
from vllm_rocm.ops.top_k import TopK

KINDS = ["cache", "decodes", "prompts", "top_k"]
SIZES = ("operation", "tokens", "seq_len", "heads", "top_k", "dtype")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--operation", choices=KINDS, default=KINDS)
    add("--tokens", default=[2, 128], least=2)
    add("--seq-len", help="Default: 8192 and 131072, on a GPU.")
    add("--heads", default=[64])
    add("--top-k", default=[2048])
    add("--dtype", choices=["half", "float16", "bfloat16", "float32"], default=["bfloat16"])
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    args.seq_len = args.seq_len or ([8192, 131072] if bench.device.is_gpu else [2304])
    for sizes in itertools.product(*(getattr(args, size) for size in SIZES)):
        case = dict(zip(SIZES, sizes, strict=True))
        if case["operation"] != "cache":
            yield case
        elif (case["tokens"], case["seq_len"]) == (args.tokens[0], args.seq_len[0]):
            yield case | {"tokens": 8192, "seq_len": 8192}  # its probe's


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    name, tokens, length, heads, k, dtype = case.values()
    if length <= k or (name == "prompts" and length < tokens):
        yield "", sweep.skip("seq_len must exceed top_k, and hold a prompt's tokens")
        return
    inputs = Inputs(bench.device, dtype := DTYPE_NAMES[dtype], 1)
    sizes, lens = (dtype, heads, CacheNeed(1, 64, dtype, 16)), [length] * tokens
    scores = IndexScores(*sizes, top_k=k, of_prompts=name == "prompts")
    top = TopK(dtype, k, -(-length // 16) * 16)
    operation = {"cache": IndexCache(*sizes, False), "top_k": top}.get(name, scores)
    probe = operation.probe(Site(name), inputs)

    def choices(kernel: Kernel) -> tuple[Calls, int]:
        """Later rounds leave survivors among the scores, which changes the time little."""
        return [partial(kernel, *top.arguments(inputs, lens))], 4 * sum(lens)

    shape = ([length], tokens) if name == "prompts" else (lens, 1)
    timed = {"cache": probe.timed, "top_k": choices}.get(
        name, partial(scores.timed, inputs, *shape)
    )
    expected = probe.outputs(operation.reference)[0]
    for kernel_name, kernel in sweep.fast_ones(bench.kernels(operation, tokens)):
        # For the top k, any other position is beyond this.
        options = {"graph": kernel_name != "torch", "tolerance": probe.tolerance or 1e-30}
        figures = bench.measure(probe.outputs(kernel)[0], expected, *timed(kernel), **options)
        products = 2 * 128 * heads * sum(lens) if operation is scores else 0
        yield kernel_name, sweep.with_tflops(figures, products)
    yield from bench.skipped(operation, tokens)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure, ["tflops"]))
