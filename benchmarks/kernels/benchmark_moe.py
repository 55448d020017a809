#!/usr/bin/env python3
"""Check and time a layer of experts: grouping, both GEMMs and the sum. Every size takes a list."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import sweep
import torch
from sweep import Bench, Row

from vllm_rocm.engine_args import DTYPE_NAMES
from vllm_rocm.kernels.arguments import Routing
from vllm_rocm.kernels.cases import FP8_TOLERANCE, TOLERANCE, on_fp8_grid
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.route import Route

# By flag: the default on a GPU, which is Qwen3-30B-A3B's, and on a CPU.
SIZES = {"experts": (128, 4), "top_k": (8, 2), "hidden": (2048, 256), "inner": (768, 128)}
FP8_SCALES = ("block", "channel")
AXES = ("tokens", *SIZES, "weights", "activations", "padding", "dtype")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(sweep.add_list, parser)
    add("--tokens", default=[1, 32, 256, 4096])
    for name, (on_gpu, on_cpu) in SIZES.items():
        add(f"--{name.replace('_', '-')}", help=f"Default: {on_gpu}, or {on_cpu} on a CPU.")
    kinds = ["wide", *FP8_SCALES, *sweep.PACKED_FORMATS]
    add("--weights", choices=kinds, default=["wide"], help="block and channel are FP8's scales.")
    sweep.add_fp8_flags(parser)
    sweep.add_common_flags(parser)
    return parser


def cases(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    for name, defaults in SIZES.items():
        setattr(args, name, getattr(args, name) or [defaults[not bench.device.is_gpu]])
    args.activations = args.activations or ["fp8" if bench.device.fp8_format else "wide"]
    seen = []
    for values in itertools.product(*(getattr(args, name) for name in AXES)):
        case = dict(zip(AXES, values, strict=True))
        if case["weights"] not in FP8_SCALES:
            case["activations"] = "wide"
        if case["weights"] in sweep.PACKED_FORMATS:
            case["padding"] = "off"
        if case not in seen:
            seen.append(case)
            yield case


def measure(case: Row, args: argparse.Namespace, bench: Bench) -> Iterator[tuple[str, Row]]:
    tokens, count, top_k, hidden, inner = (case[name] for name in ("tokens", *SIZES))
    if top_k > count:
        yield "", sweep.skip("a token cannot have more experts than there are")
        return
    dtype = DTYPE_NAMES[case["dtype"]]
    if (kind := case["weights"]) in FP8_SCALES:
        encoding = bench.fp8(dtype, kind, case["activations"])
    else:
        encoding = Plain(dtype) if kind == "wide" else bench.packed(dtype, kind)
    encoding, fp8 = replace(encoding, padded=case["padding"] == "on"), encoding.input_form
    bench.copies(count * 3 * hidden * inner * 2)  # refuses what a CPU cannot hold
    random = partial(torch.randn, device=bench.device.torch_device)
    x = on_fp8_grid(random(tokens, hidden, dtype=getattr(torch, dtype)), fp8)
    weight = partial(encoding.for_probes, device=x.device)
    weights = weight((count, 2 * inner, hidden)), weight((count, hidden, inner), seed=1)
    routes = [Route.reference(random(tokens, count), Routing(top_k, 0.0)) for _ in range(16)]
    visited = sum(len(ids.unique()) for ids, _ in routes) / len(routes)
    moved = int(sum(each.nbytes for each in weights) * visited / count)
    operation = Experts(dtype, count, top_k, count, hidden, inner, encoding, encoding)
    kernels = bench.kernels(operation, tokens)
    expected = kernels["torch"](x, routes[0], *weights, None)
    for name, kernel in sweep.fast_ones(kernels):
        calls: sweep.Calls = [partial(kernel, x, each, *weights, fp8) for each in routes]
        tolerance = FP8_TOLERANCE if fp8 else TOLERANCE[dtype]
        result = kernel(x, routes[0], *weights, fp8)
        figures = bench.measure(
            result, expected, calls, moved, graph=name != "torch", tolerance=tolerance
        )
        yield name, sweep.with_tflops(figures, 6 * tokens * top_k * hidden * inner)
    yield from bench.skipped(operation, tokens)


if __name__ == "__main__":
    raise SystemExit(sweep.run(build_parser(), cases, measure, more_figures=["tflops"]))
