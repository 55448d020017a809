"""What the kernel benchmarks share: lists of values in, and a table, CSV, JSON and a plot out."""

import argparse
import csv
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import envs
from vllm_rocm.config import Fp8Config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.cases import TOLERANCE, copy_of, relative_error
from vllm_rocm.kernels.encodings.coded import Code
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.native.builder import BuildError
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import site_for
from vllm_rocm.ops.dispatch import bind, sites_of
from vllm_rocm.ops.quantize import quantized
from vllm_rocm.platforms import native
from vllm_rocm.platforms.detect import detect_device, versions
from vllm_rocm.weights.dialects.base import Destination
from vllm_rocm.worker.profiler import Profiler

Row = dict[str, Any]
Calls = list[Callable[[], object]]
Shapes = list[tuple[int, int]]
UNAVAILABLE = {"status": "not for this device, shape or flags"}
LLAMA_8B_LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# The code, the group, and whether groups have zeros of their own.
PACKED_FORMATS: dict[str, tuple[Code, int, bool]] = {
    "int4": ("int4", 32, False),
    "awq": ("int4", 128, True),
    "int8": ("int8", 0, False),
    "mxfp4": ("fp4", 32, False),
    "nvfp4": ("fp4", 16, False),
    "mxfp8": ("fp8", 32, False),
}
_FIGURES = {"microseconds": ".1f", "gb_per_s": ".0f", "bandwidth_share": ".0%", "error": ".1e"}


def add_list(parser: argparse.ArgumentParser, *flags: str, **options: Any) -> None:
    """A flag that takes `1 2 4` or `1,2,4`."""

    class Flatten(argparse.Action):
        def __call__(self, _: Any, namespace: Any, values: Any, flag: Any = None) -> None:
            words = [word for value in values for word in value.split(",") if word]
            if allowed and not set(words) <= set(allowed):
                parser.error(f"{flag} takes {', '.join(allowed)}")
            if not words or not (allowed or all(w.isdecimal() and int(w) >= least for w in words)):
                parser.error(f"{flag} takes whole numbers, from {least}")
            setattr(namespace, self.dest, words if allowed else list(map(int, words)))

    allowed, least = options.pop("choices", None), options.pop("least", 1)
    metavar = "|".join(allowed) if allowed else "N"
    parser.add_argument(*flags, nargs="+", action=Flatten, metavar=metavar, **options)


def add_weight_flags(parser: argparse.ArgumentParser) -> None:
    add_list(parser, "--rows", help="Of the weight. With neither size: Llama 3.1 8B's, on a GPU.")
    add_list(parser, "--k", help="The weight's columns.")


def weight_shapes(args: argparse.Namespace, device: DeviceSpec, on_gpu: Shapes) -> Shapes:
    if args.rows or args.k:
        return list(itertools.product(args.rows or [4096], args.k or [4096]))
    return on_gpu if device.is_gpu else [(512, 512)]


def add_fp8_flags(parser: argparse.ArgumentParser) -> None:
    add = partial(add_list, parser)
    add("--activations", choices=["fp8", "wide"], help="Default: fp8, if the card multiplies it.")
    add("--padding", choices=["off", "on"], default=["off", "on"])
    add("--dtype", choices=["half", "float16", "bfloat16"], default=["bfloat16"])


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--profile", action="store_true", help="Write a torch profiler trace.")
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path, help="A .png or .svg file. It needs matplotlib.")


@dataclass(frozen=True)
class Bench:
    device: DeviceSpec
    env: envs.Env
    gb_per_s: float  # measured

    def copies(self, size: int) -> int:
        """How many inputs to cycle through: more than a GPU caches, and well within its memory."""
        if not self.device.is_gpu:
            if size > self.device.memory_bytes // 8:
                raise MemoryError  # before the system runs out, and kills the sweep
            return 1
        return max(1, min(128, max(2, 2**30 // size), torch.cuda.mem_get_info()[0] // 3 // size))

    def fp8(self, dtype: str, scales: str, activations: str) -> Fp8:
        return Fp8(
            dtype, Fp8Config(self.device.stored_fp8, scales == "block", activations == "fp8")
        )

    def packed(self, dtype: str, name: str) -> Grouped:
        code, group, asymmetric = PACKED_FORMATS[name]
        return Destination(dtype, self.device, self.env).grouped(code, group, asymmetric=asymmetric)

    def kernels(self, operation: Operation, rows: int) -> dict[str, Kernel]:
        """Those that dispatch allows for this size, and the reference."""
        setup = Setup(self.device, self.env)
        site = site_for(rows, list(sites_of([operation], setup)))
        return {name: bind(operation, site, name, setup) for name in (*site.rivals, "torch")}

    def measure(
        self,
        result: Tensor,
        expected: Tensor,
        calls: Calls,
        moved: int,
        *,
        graph: bool = True,
        tolerance: float | None = None,
    ) -> Row:
        """A wrong result gets no time."""
        error = relative_error(result, expected)
        if not error <= (tolerance or TOLERANCE[str(result.dtype).removeprefix("torch.")]):
            return {"status": "WRONG", "error": error if math.isfinite(error) else None}
        graph &= self.device.is_gpu
        took = microseconds(calls if graph else calls[:2], 15 if graph else 3, graph=graph)
        speed = moved / took / 1e3
        figures = (took, speed, speed / self.gb_per_s, error)
        return {"status": "ok", **dict(zip(_FIGURES, figures, strict=True))}

    def measure_gemm(
        self, gemm: Gemm, tokens: int, seed: int, tolerance: float | None = None
    ) -> Iterator[tuple[str, Row]]:
        """Each kernel for an encoded weight."""
        (rows, k), encoding = gemm.weight, gemm.encoding
        copies = min(self.copies(rows * k), max(1, 2**14 // tokens))
        wide = torch.randn(tokens, k, dtype=encoding.torch_dtype, device=self.device.torch_device)
        x, weight = (
            quantized(wide, encoding.input_form),
            encoding.for_probes((rows, k), wide.device, seed),
        )
        weights = [weight, *(copy_of(weight) for _ in range(copies - 1))]
        kernels = self.kernels(gemm, tokens)
        expected = kernels["torch"](x, weight, None)
        for name, kernel in fast_ones(kernels):
            calls: Calls = [partial(kernel, x, each, None) for each in weights]
            result = kernel(x, weight, None)
            figures = self.measure(result, expected, calls, weight.nbytes, tolerance=tolerance)
            yield name, with_tflops(figures, 2 * tokens * rows * k)


def fast_ones(kernels: dict[str, Kernel]) -> list[tuple[str, Kernel]]:
    """Without the reference, unless there is nothing else."""
    return [item for item in kernels.items() if item[0] != "torch" or len(kernels) == 1]


def with_tflops(figures: Row, operations: int) -> Row:
    took = figures.get("microseconds")
    return figures | {"tflops": took and round(operations / took / 1e6, 1)}


def _bandwidth(device: DeviceSpec) -> float:
    """The better of a large copy and a large sum."""
    size = min(2**30, torch.cuda.mem_get_info()[0] // 4) if device.is_gpu else 2**26
    source = torch.rand(size // 4, device=device.torch_device)
    tries = ((partial(source.clone().copy_, source), 2 * size), (source.sum, size))
    return max(moved / microseconds([f], 9, graph=device.is_gpu) / 1e3 for f, moved in tries)


def run(
    parser: argparse.ArgumentParser,
    cases: Callable[[argparse.Namespace, Bench], Iterable[Row]],
    measure: Callable[[Row, argparse.Namespace, Bench], Iterator[tuple[str, Row]]],
    more_figures: Iterable[str] = (),
) -> int:
    """Returns 1 if a result was wrong or none was measured. A case that cannot run says why."""
    args = parser.parse_args()
    for path in filter(None, (args.csv, args.json, args.plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"{path} cannot be written")
    if not 0 <= args.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")
    if args.plot and (args.plot.suffix not in (".png", ".svg") or not find_spec("matplotlib")):
        parser.error("--plot needs a .png or .svg file, and matplotlib: pip install '.[bench]'")
    try:
        env = envs.read()
        device = detect_device(env)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    try:
        if device.runs_native:
            native.load(device, env)
    except BuildError as error:
        print(f"There are no native kernels: {error}", file=sys.stderr)
        device = replace(device, runs_native=False)
    bench, profiler = Bench(device, env, _bandwidth(device)), Profiler(device, env.profiler_dir)
    print(f"{device.name} ({device.arch}), measured bandwidth {bench.gb_per_s:.0f} GB/s")
    if args.profile:
        profiler.start()
    rows: list[Row] = []
    all_cases = list(cases(args, bench))
    try:
        for case in all_cases:
            torch.manual_seed(args.seed)
            for kernel, figures in _guarded(measure(case, args, bench)):
                blank = dict.fromkeys([*_FIGURES, *more_figures])
                rows.append(case | {"kernel": kernel} | blank | figures)
                _print(rows[-1], header=len(rows) == 1)
            if device.is_gpu:
                torch.cuda.empty_cache()
    finally:  # a sweep that is cut short keeps what it has
        if rows:
            _write(args, bench, rows, list(all_cases[0]))
    if args.profile:
        print(f"Trace: {profiler.stop()}", file=sys.stderr)
    statuses = {row["status"] for row in rows}
    return int("WRONG" in statuses or "ok" not in statuses)


def _guarded(results: Iterator[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    try:
        yield from results
    except (torch.OutOfMemoryError, MemoryError):
        yield "", {"status": "does not fit in memory"}


def _print(row: Row, header: bool) -> None:
    widths = {name: max(len(name), 26 if name == "kernel" else 8) for name in row}
    if header:
        print(" ".join(name.rjust(widths[name]) for name in row))
    cells = {n: "" if v is None else format(v, _FIGURES.get(n, "")) for n, v in row.items()}
    print(" ".join(cell.rjust(widths[name]) for name, cell in cells.items()), flush=True)


def _write(args: argparse.Namespace, bench: Bench, rows: list[Row], axes: list[str]) -> None:
    if args.csv:
        with args.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0], "format_version"])
            writer.writeheader()
            writer.writerows(row | {"format_version": 1} for row in rows)
    if args.json:
        about = {"format_version": 1, "device": asdict(bench.device), "versions": versions()}
        content = about | {"measured_gb_per_s": bench.gb_per_s, "results": rows}
        args.json.write_text(json.dumps(content, indent=1) + "\n")
    if args.plot:
        _plot(args.plot, bench, [row for row in rows if row["status"] == "ok"], axes)


def _plot(path: Path, bench: Bench, rows: list[Row], axes: list[str]) -> None:
    from matplotlib.figure import Figure

    varied = [name for name in axes if len({row[name] for row in rows}) > 1] or axes
    labels = [", ".join(str(row[name]) for name in varied) for row in rows]
    cases, kernels = list(dict.fromkeys(labels)), list(dict.fromkeys(r["kernel"] for r in rows))
    figure = Figure(
        figsize=(9, min(100, 2 + 0.2 * len(cases) * len(kernels))), layout="constrained"
    )
    chart, height = figure.subplots(), 0.8 / max(1, len(kernels))
    for index, kernel in enumerate(kernels):
        own = [
            (cases.index(at), r)
            for at, r in zip(labels, rows, strict=True)
            if r["kernel"] == kernel
        ]
        places = [case - 0.4 + (index + 0.5) * height for case, _ in own]
        chart.barh(places, [row["gb_per_s"] for _, row in own], height, label=kernel)
    chart.axvline(bench.gb_per_s, color="gray", linestyle="--", label="measured bandwidth")
    chart.set_yticks(range(len(cases)), cases)
    chart.invert_yaxis()
    chart.set(xlabel="GB/s", title=f"{bench.device.name}, by {', '.join(varied)}")
    figure.legend(loc="outside lower center", ncols=len(kernels) + 1)
    figure.savefig(path)
