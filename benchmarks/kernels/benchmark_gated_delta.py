#!/usr/bin/env python3
"""Check and time the gated delta rule, by default Qwen3.5 9B's. Every size takes a list.

A step decodes one token of each sequence, and its bytes are only the matrices, read and written.
`keep` applies some of each sequence's drafts to two layers.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
from sweep import Bench, Row

from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.delta_chunks import DeltaChunks
from vllm_rocm.ops.delta_keep import PROBE_LAYERS, DeltaKeep
from vllm_rocm.ops.delta_step import DeltaStep

KINDS = {"step": DeltaStep, "chunks": DeltaChunks, "keep": DeltaKeep}
SIZES = ("key_heads", "value_heads", "head_size", "decay_by", "dtype")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--operation", choices=list(KINDS), default=list(KINDS))
    add("--sequences", help="Default: 1, 32 and 128, or 1 and 4 prompts.")
    add("--tokens", default=[8192], help="Of all prompts together.")
    add("--drafts", default=[3], help="For keep.")
    add("--key-heads", default=[16])
    add("--value-heads", default=[32])
    add("--head-size", default=[128])
    add("--decay-by", choices=["head", "channel"], default=["head"], help="Kimi's is by channel.")
    add("--dtype", choices=["half", "float16", "bfloat16", "float32"], default=["bfloat16"])
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    for name in args.operation:
        counts = args.sequences or ([1, 4] if name == "chunks" else [1, 32, 128])
        for count, *sizes in itertools.product(counts, *(getattr(args, size) for size in SIZES)):
            own = {"step": [1], "keep": [1 + drafts for drafts in args.drafts]}
            for each in own.get(name, [-(-tokens // count) for tokens in args.tokens]):
                row = {"operation": name, "sequences": count, "tokens_each": each}
                yield row | dict(zip(SIZES, sizes, strict=True))


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    name, count, tokens, *heads, size, decay_by, dtype = case.values()
    by_channel = decay_by == "channel"
    if heads[1] % heads[0] or (by_channel and heads[0] != heads[1]):
        yield "", sweep.skip("key heads must divide value heads, and by channel equal them")
        return
    shape = DeltaShape(*heads, size, size, 4, tokens - 1 if name == "keep" else 0, by_channel)
    operation = KINDS[name](DTYPE_NAMES[dtype], shape)
    inputs, moved = Inputs(bench.device, operation.dtype, 1), operation.moved_bytes(count)
    if name == "chunks":
        copies = [operation.case(inputs, [0] * count, (), [tokens] * count)]
        moved = copies[0].x.nbytes + 2 * copies[0].out.nbytes
    else:
        make = operation.decodes if name == "step" else operation.arguments
        moved *= PROBE_LAYERS if name == "keep" else 1
        copies = [make(inputs, count) for _ in range(min(24, bench.copies(moved // 2)))]
    probe = operation.probe(Site(name), inputs)
    expected = probe.outputs(operation.reference)
    for kernel_name, kernel in sweep.fast_ones(bench.kernels(operation, 1)):
        calls = [partial(kernel, *each) for each in copies]
        found, graph = probe.outputs(kernel), kernel_name != "torch"
        yield kernel_name, bench.measure(found[0], expected[0], calls, moved, graph=graph)
    yield from bench.skipped(operation, 1)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure))
