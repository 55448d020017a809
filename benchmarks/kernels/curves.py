"""Draws a sweep: time and the share of bandwidth against size, with a line for each kernel."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
_WIDTH, _PANEL_HEIGHT, _LINE_HEIGHT = 11, 3.2, 0.17  # in inches
_MARKERS = "os^Dv<>PX*"


class Panel(NamedTuple):
    rows: list[Row]
    sizes: list[str]  # that change along its x axis


def panels(rows: list[Row], axes: list[str]) -> Iterator[Panel]:
    """The size with the most values goes along x. What else varies gets panels of its own."""
    words = [name for name in axes if any(isinstance(row[name], str | bool) for row in rows)]
    numbers = [name for name in axes if name not in words]
    for alike in _split(rows, words):
        sizes = _varied(alike, numbers) or numbers[:1]
        for x in sorted(sizes, key=lambda name: -len(_split(alike, [name]))):
            parts = _split(alike, [name for name in sizes if name != x])
            if all(_varied(part, [x]) for part in parts):
                yield from (Panel(part, [x]) for part in parts)
                break
        else:  # a list of shapes, and not a grid
            yield Panel(alike, sizes)


def fastest_shapes(rows: list[Row], axes: list[str]) -> list[Row]:
    """A kernel's launch shapes change with the size, so each would be a stray point."""
    timed = [r | {"kernel": r["kernel"].partition("/")[0]} for r in rows if r["status"] == "ok"]
    rivals = _split(timed, [*axes, "kernel"])
    return [min(shapes, key=lambda row: row["microseconds"]) for shapes in rivals]


def draw(path: Path, rows: list[Row], axes: list[str], title: str, notes: list[str]) -> None:
    """`axes` names the columns that make up a case."""
    from matplotlib.figure import Figure

    timed = fastest_shapes(rows, axes)
    shown, kernels = list(panels(timed, axes)), list(dict.fromkeys(r["kernel"] for r in timed))
    varied = _varied(rows, axes)
    fixed = _settings(rows[0], [name for name in axes if name not in varied])
    texts = [fixed, *notes, *_without_a_time(rows)]
    if any("/" in row["kernel"] for row in rows):
        texts.append("Each point of triton is its fastest launch shape at that size.")
    footer = [line for text in texts for line in textwrap.wrap(text, 150)]
    heights = [_PANEL_HEIGHT * len(shown) or 0.5, _LINE_HEIGHT * (len(footer) + 1)]
    figure = Figure(figsize=(_WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, weight="bold")
    top, bottom = figure.subfigures(2, 1, height_ratios=heights)
    bottom.text(0.01, 0.5, "\n".join(footer), va="center", size=9, parse_math=False)
    places = top.subplots(len(shown), 2, squeeze=False) if shown else []
    for pair, panel in zip(places, shown, strict=True):
        _draw_panel(*pair, panel, kernels)
        heading = _settings(panel.rows[0], [name for name in varied if name not in panel.sizes])
        pair[0].set_title(heading, loc="left", size=10)
    figure.savefig(path, dpi=min(100, 30000 / figure.get_figheight()))


def _draw_panel(time: Any, share: Any, panel: Panel, kernels: list[str]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    ticks = _ticks(panel)
    for own in _split(panel.rows, ["kernel"]):
        own = sorted(own, key=lambda row: ticks[_values(row, panel.sizes)])
        xs, index = [ticks[_values(r, panel.sizes)] for r in own], kernels.index(own[0]["kernel"])
        style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5}
        time.plot(xs, [row["microseconds"] for row in own], **style)
        share.plot(xs, [row["bandwidth_share"] for row in own], label=kernels[index], **style)
    times = [row["microseconds"] for row in panel.rows]
    time.set(yscale="log", ylabel="microseconds", ylim=(min(times) / 1.7, max(times) * 1.7))
    time.yaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if max(times) < 300 * min(times) else (1,))
    )
    time.yaxis.set_major_formatter("{x:,.10g}")
    time.yaxis.set_minor_formatter(NullFormatter())
    highest = max(1, *(row["bandwidth_share"] for row in panel.rows))
    share.set(ylabel="share of bandwidth", ylim=(0, 1.05 * highest))
    share.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    share.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    labels = [", ".join(map(str, values)) for values in ticks]
    slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 36 else {}
    for chart in (time, share):
        if len(panel.sizes) == 1 and min(ticks.values()) > 0:
            chart.set_xscale("log")
        chart.set_xticks(list(ticks.values()), labels, size=9, **slant)
        chart.set_xticks([], minor=True)
        chart.set_xlabel(", ".join(panel.sizes))
        chart.grid(alpha=0.3)


def _ticks(panel: Panel) -> dict[tuple[int, ...], int]:
    """Where each case lies. Shapes that differ in several sizes go by the bytes that they move."""
    if len(panel.sizes) == 1:
        return {values: values[0] for values in (_values(r, panel.sizes) for r in panel.rows)}
    by_bytes = sorted(panel.rows, key=lambda row: round(row["gb_per_s"] * row["microseconds"]))
    return {
        _values(alike[0], panel.sizes): i for i, alike in enumerate(_split(by_bytes, panel.sizes))
    }


def _without_a_time(rows: list[Row]) -> Iterator[str]:
    for alike in _split([row for row in rows if row["status"] != "ok"], ["kernel", "status"]):
        cases = "1 case" if len(alike) == 1 else f"{len(alike)} cases"
        yield f"{alike[0]['kernel'] or 'Every kernel'}, in {cases}, was {alike[0]['status']}."


def _values(row: Row, names: list[str]) -> tuple[Any, ...]:
    return tuple(row[name] for name in names)


def _split(rows: list[Row], names: list[str]) -> list[list[Row]]:
    """Into those that agree in these columns."""
    parts: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        parts.setdefault(_values(row, names), []).append(row)
    return list(parts.values())


def _varied(rows: list[Row], names: list[str]) -> list[str]:
    return [name for name in names if len(_split(rows, [name])) > 1]


def _settings(row: Row, names: list[str]) -> str:
    return ", ".join(f"{name} {row[name]}" for name in names)
