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

import curves
import torch
from torch import Tensor

from vllm_rocm import envs
from vllm_rocm.config import Fp8Config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.entrypoints.diagnostics.report.specimens import PACKED_FORMATS
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.cases import TOLERANCE, copy_of, relative_error
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.native.builder import BuildError
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import NATIVE, TRITON, site_for
from vllm_rocm.ops.dispatch import bind, sites_of
from vllm_rocm.ops.quantize import quantized
from vllm_rocm.platforms import native
from vllm_rocm.platforms.detect import detect_device, versions
from vllm_rocm.weights.dialects.base import Destination
from vllm_rocm.worker.profiler import Profiler

Row = dict[str, Any]
Calls = list[Callable[[], object]]
Shapes = list[tuple[int, int]]
LLAMA_8B_LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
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

    def skipped(self, operation: Operation, rows: int) -> Iterator[tuple[str, Row]]:
        """The operation's other kernels, each with the reason why it does not run."""
        setup = Setup(self.device, self.env)
        sites = list(sites_of([operation], setup))
        site = site_for(rows, sites)
        for rival in operation.rivals(setup, site.rows):
            if rival.name not in (*site.rivals, "torch"):
                serves = [each.rows for each in sites if rival.name in each.rivals]
                yield rival.name, skip(self._why_not(rival, operation.dtype, serves))

    def _why_not(self, rival: Rival, dtype: str, serves: list[tuple[int, int]]) -> str:
        """`serves` has the ranges of tokens in which it does run."""
        device, is_native = self.device, rival.name.startswith(NATIVE)
        if self.env.reference_kernels or rival.flag is False:
            return "a VLLM_ variable switches it off"
        if is_native and not device.runs_native:
            return f"no native kernels are built for {device.arch}"
        if is_native and dtype == "float32":
            return "native kernels take no float32"
        if rival.name == TRITON and not device.is_gpu and not (rival.flag and rival.fits):
            return "Triton needs a GPU"
        if rival.fits:
            return "a VLLM_ variable forces another kernel"
        if not serves:
            return f"it does not take this shape and type on {device.arch}"
        fewest, most = serves[0][0], serves[-1][1]
        span = f"{fewest} to {most}" if most else f"{fewest} or more"
        return f"it takes only {'1 token' if most == 1 else f'{span} tokens'}"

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
        x = quantized(wide, encoding.input_form)
        weight = encoding.for_probes((rows, k), wide.device, seed)
        weights = [weight, *(copy_of(weight) for _ in range(copies - 1))]
        kernels = self.kernels(gemm, tokens)
        expected = kernels["torch"](x, weight, None)
        for name, kernel in fast_ones(kernels):
            calls: Calls = [partial(kernel, x, each, None) for each in weights]
            result = kernel(x, weight, None)
            figures = self.measure(result, expected, calls, weight.nbytes, tolerance=tolerance)
            yield name, with_tflops(figures, 2 * tokens * rows * k)
        yield from self.skipped(gemm, tokens)


def skip(reason: str) -> Row:
    return {"status": f"skipped: {reason}"}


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
        yield "", skip("it does not fit in memory")


def _print(row: Row, header: bool) -> None:
    widths = {name: max(len(name), 26 if name == "kernel" else 8) for name in row}
    if header:
        print(" ".join(name.rjust(widths[name]) for name in row))
    cells = {n: "" if v is None else format(v, _FIGURES.get(n, "")) for n, v in row.items()}
    print(" ".join(cell.rjust(widths[name]) for name, cell in cells.items()), flush=True)


def provenance(device: DeviceSpec) -> dict[str, str]:
    """What a file must say for its figures to be compared with others."""
    return {
        "device": f"{device.name} ({device.arch})",
        "versions": ", ".join(f"{name} {value}" for name, value in versions().items()),
        "flags": " ".join(f"{name}={value}" for name, value in envs.given().items()),
    }


def write_csv(path: Path, rows: list[Row], device: DeviceSpec) -> None:
    about = {"format_version": 1} | provenance(device)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *about])
        writer.writeheader()
        writer.writerows(row | about for row in rows)


def _write(args: argparse.Namespace, bench: Bench, rows: list[Row], axes: list[str]) -> None:
    if args.csv:
        write_csv(args.csv, rows, bench.device)
    if args.json:
        about = {"format_version": 1, "device": asdict(bench.device), "versions": versions()}
        about |= {"flags": envs.given(), "measured_gb_per_s": bench.gb_per_s}
        args.json.write_text(json.dumps(about | {"results": rows}, indent=1) + "\n")
    if args.plot:
        subject = Path(sys.argv[0]).stem.removeprefix("benchmark_")
        device, *notes = provenance(bench.device).values()
        title = f"{subject} on {device}, measured bandwidth {bench.gb_per_s:,.0f} GB/s"
        curves.draw(args.plot, rows, axes, title, notes)
