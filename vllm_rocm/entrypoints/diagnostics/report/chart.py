"""Bars of vllm_rocm's speed over vLLM's. Drawing needs matplotlib, from the `bench` extra."""

import importlib
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from vllm_rocm.entrypoints.diagnostics.report.markdown import figure
from vllm_rocm.entrypoints.diagnostics.report.workloads import WORKLOADS, Figures, speed

# There is no background, and these have a contrast of 4 on both GitHub's white and its black.
_INK, _FASTER, _SLOWER = "#737b85", "#2f81d8", "#c2661a"
_LONGEST_BAR = 3.0  # one far longer would flatten the differences near 1
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "vllm_rocm",  # the same figures give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,
}


class Bar(NamedTuple):
    workload: str
    ours: Figures
    theirs: Figures


def bars(ours: Iterable[Figures], theirs: Iterable[Figures]) -> list[Bar]:
    """For the workloads that both engines ran. Of repeats, the last counts."""
    a, b = (
        {each["workload"]: each for each in results if each.get("workload") in WORKLOADS}
        for results in (ours, theirs)
    )
    both = [Bar(name, a[name], b[name]) for name in WORKLOADS if name in a and name in b]
    return [bar for bar in both if speed(bar.ours) and speed(bar.theirs)]


def draw(rows: list[Bar], title: str, path: Path) -> None:
    """In the format of the path's suffix. Raises ImportError without matplotlib."""
    style, figures = map(importlib.import_module, ("matplotlib.style", "matplotlib.figure"))
    heading = textwrap.wrap(title, 76) or [""]
    top, bottom = -1.7 - 0.75 * len(heading), len(rows) + 0.3
    with style.context(["default", _STYLE]):
        picture = figures.Figure(figsize=(8, 0.34 * (bottom - top)))
        # A row is one unit high, and the picture one unit wide.
        axes = picture.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(bottom, top))
        axes.set_axis_off()
        for index, line in enumerate(heading):
            _write(axes, 0.01, top + 0.55 + 0.75 * index, line, "left", size=11.5, weight="bold")
        _draw_rows(axes, rows)
        undated = {"Date": None} if path.suffix == ".svg" else None
        picture.savefig(path, transparent=True, metadata=undated)


def _draw_rows(axes: Any, rows: list[Bar]) -> None:
    ratios = [speed(row.ours) / speed(row.theirs) for row in rows]
    longest = max([1.25, *(min(ratio, _LONGEST_BAR) for ratio in ratios)])
    left, unit = 0.125, 0.51 / longest
    _write(axes, left, -1, "Speed over vLLM's", "left")
    _write(axes, 0.87, -1, "vllm_rocm", "right")
    _write(axes, 0.99, -1, "vLLM", "right")
    for y, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        length = min(ratio, _LONGEST_BAR) * unit
        pieces = [(left, length)]
        if ratio > _LONGEST_BAR:  # a broken bar
            pieces = [(left, length - 0.05), *((left + length - x, 0.014) for x in (0.042, 0.02))]
        axes.broken_barh(pieces, (y - 0.3, 0.6), color=_FASTER if ratio >= 1 else _SLOWER, lw=0)
        _write(axes, left - 0.012, y, row.workload, "right")
        label = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
        _write(axes, left + max(length, unit) + 0.01, y, label, "left", weight="bold")
        _write(axes, 0.87, y, figure(row.ours), "right")
        _write(axes, 0.99, y, figure(row.theirs), "right")
    axes.plot([left + unit] * 2, [-0.55, len(rows) - 0.45], color=_INK, lw=1.4)
    _write(axes, left + unit, len(rows) - 0.1, "1.0", "center", size=9)
    _write(axes, 0.99, len(rows) - 0.1, "tokens a second", "right", size=9)


def _write(axes: Any, x: float, y: float, text: str, align: str, **font: Any) -> None:
    axes.text(x, y, text, ha=align, va="center", **font)
