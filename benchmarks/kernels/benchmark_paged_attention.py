#!/usr/bin/env python3
"""Check and time paged decode attention: native, Triton and torch. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import sweep
import torch
from sweep import Bench, Row

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.ops.decode_attention import DecodeAttention

SIZES = ("batch_size", "seq_len", "num_query_heads", "num_kv_heads", "head_size")
SUITE = [
    (8, 4096, 64, 8, 128),
    (1, 1024, 32, 8, 128),
    (1, 32768, 32, 8, 128),
    (32, 1024, 32, 8, 128),
    (128, 2048, 32, 8, 128),
    (32, 4096, 32, 8, 64),
    (16, 4096, 32, 32, 128),
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--version", choices=["v1", "v2"], default=["v2"], help="v1: unsplit. v2: split contexts.")
    add("--batch-size", help="Default: 8, or 2 on a CPU.")
    add("--seq-len", "--seq_len", "--context-len", help="Default: 4096, or 256 on a CPU.")
    add("--num-query-heads", default=[64])
    add("--num-kv-heads", default=[8])
    add("--head-size", default=[128])
    add("--block-size", default=[16])
    add("--sliding-window", default=[0], least=0)
    add("--dtype", choices=["half", "float16", "bfloat16", "float", "float32"], default=["half"])
    add("--kv-cache-dtype", choices=["auto", "fp8"], default=["auto"])
    parser.add_argument("--use-alibi", action="store_true")
    parser.add_argument("--custom-paged-attn", action="store_true", help="Only the native kernel.")
    parser.add_argument("--suite", action="store_true", help="The seven shapes of the docs.")
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    args.batch_size = args.batch_size or [8 if bench.device.is_gpu else 2]
    args.seq_len = args.seq_len or [4096 if bench.device.is_gpu else 256]
    sizes = SUITE if args.suite else itertools.product(*(getattr(args, name) for name in SIZES))
    others = ("block_size", "sliding_window", "dtype", "kv_cache_dtype", "version")
    for size, *rest in itertools.product(sizes, *(getattr(args, name) for name in others)):
        yield dict(zip(SIZES + others, (*size, *rest), strict=True)) | {"alibi": args.use_alibi}


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    batch, length, heads, kv_heads, size = (case[name] for name in SIZES)
    dtype = DTYPE_NAMES[case["dtype"]]
    block_size = case["block_size"]
    window = case["sliding_window"]
    if heads % kv_heads or block_size & (block_size - 1):
        yield "", sweep.skip("KV heads must divide query heads, and blocks be a power of two")
        return
    blocks = batch * -(-length // block_size)
    cache_dtype = f"float8_{bench.device.stored_fp8}" if case["kv_cache_dtype"] == "fp8" else dtype
    need = CacheNeed(kv_heads, size, cache_dtype, block_size)
    token_bytes, shape = need.bytes_per_token, need.shape(blocks)
    copies = bench.copies(blocks * block_size * token_bytes)
    cache = torch.empty(shape, dtype=getattr(torch, cache_dtype), device=bench.device.torch_device)
    target_parts = parts_to_fill(bench.device, kv_heads) if case["version"] == "v2" else 1
    inputs = attention_case(
        cache,
        heads,
        [length] * batch,
        dtype=getattr(torch, dtype),
        window=window,
        alibi=case["alibi"],
        target_parts=target_parts,
        seed=args.seed,
    )
    caches = [cache, *(cache.clone() for _ in range(copies - 1))]
    out = inputs.query.new_empty(inputs.query.shape)
    operation = DecodeAttention(dtype, heads, need)
    kernels, skipped = bench.kernels(operation, batch), dict(bench.skipped(operation, batch))
    expected = inputs.run(kernels["torch"])
    moved = batch * min(window or length, length) * token_bytes
    for name in ["native"] if args.custom_paged_attn else ["native", "triton", "torch"]:
        if name not in kernels:
            yield name, skipped[name]
            continue
        calls: sweep.Calls = [
            partial(kernels[name], inputs.query, each, inputs.batch, inputs.params, out)
            for each in caches
        ]
        # The reference reads lengths on the host, so it cannot be timed in a graph.
        yield (
            name,
            bench.measure(inputs.run(kernels[name]), expected, calls, moved, graph=name != "torch"),
        )


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure))
