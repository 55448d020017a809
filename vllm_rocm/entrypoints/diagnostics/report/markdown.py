"""The report, for reading. Text from outside goes in code spans and blocks, where it stays text."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from vllm_rocm.entrypoints.diagnostics import doctor_text
from vllm_rocm.entrypoints.diagnostics.report.workloads import speed

Report = dict[str, Any]
_TITLES = {"vllm_rocm": "vllm_rocm", "vllm": "vLLM"}
_STATUSES = {
    "absent": "was not found, so there is no comparison. `--vllm-python` names its interpreter.",
    "failed": "failed while starting: see its error below.",
    "not run": "was not run.",
}
_METHOD = (
    "Speeds are output tokens a second, and for `prefill` and `prompt60k` all tokens. "
    "`first_token` is the median wait for the first token of prompts that come one at a time. "
    "Prompts are random token ids. Each workload runs twice on fresh prompts, and the faster run "
    "counts. All but `first_token` and `agents` first run once small to warm up. Each engine has "
    "a process of its own.",
    "Start-up runs from the import to the first tokens, with caches as they were found. The kernel "
    "checks had already filled vllm_rocm's, and vLLM starts after the weights were read once. In a "
    "second report, both start warm.",
)


def page(report: Report, chart: str | None) -> str:
    """`chart` is the name of a picture beside the page."""
    return "\n\n".join(_paragraphs(report, chart)) + "\n"


def _paragraphs(report: Report, chart: str | None) -> Iterator[str]:
    checks = report["checks"]
    device = f" on {_code(checks['device']['name'])}" if checks and "device" in checks else ""
    yield "# vllm_rocm report"
    yield f"{_code(report['model'])}{device}, {report['created']}."
    if not report["complete"]:
        yield "**This run did not finish.** These are its findings so far."
    if report["checks_error"] or (checks and checks["faults"]):
        yield "**The [kernel checks](#kernel-checks) found a fault.**"
    groups = report.get("all_kernels", {})  # older reports have none
    if any(group["faults"] for group in groups.values()):
        yield "**The [check of all kernels](#all-kernels) found a fault.**"
    if report["workloads"]:
        yield from _speed(report, chart)
    yield "## Kernel checks"
    if checks:
        yield _block("\n".join(doctor_text.lines(checks)))
    else:
        yield "They crashed:"
        yield _block(report["checks_error"])
    if groups:
        yield from _all_kernels(groups)
    yield "## Settings"
    yield "\n".join(_settings(report))
    if errors := list(_errors(report)):
        yield "## Errors"
        yield from errors


def _speed(report: Report, chart: str | None) -> Iterator[str]:
    yield "## Speed"
    if (shrink := report["shrink"]) > 1:
        yield (
            f"**The workloads are shrunk:** requests and lengths are divided by {shrink}, so these "
            "figures do not compare with those of the full workloads (`--shrink 1`)."
        )
    for name, engine in report["engines"].items():
        if engine["status"] in _STATUSES:
            yield f"{_TITLES[name]} {_STATUSES[engine['status']]}"
    if chart:
        yield f"![The speed of vllm_rocm over that of vLLM]({quote(chart)})"
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in _table(report))
    if reasons := list(_reasons(report)):
        yield "\n".join(reasons)
    yield from _METHOD


def _all_kernels(groups: Report) -> Iterator[str]:
    yield "## All kernels"
    yield (
        "These are the kernels of every kind of model, on made-up inputs. For each size, this page "
        "has the kernel that would run. The JSON file also has the times of its rivals."
    )
    for name, group in groups.items():
        rows = [
            row | {"verdicts": {k: v for k, v in row["verdicts"].items() if k == row["chosen"]}}
            for row in group["kernels"]
        ]
        lines = [*doctor_text.kernel_lines(rows)] if rows else []
        lines += [f"FAULT     {fault}" for fault in group["faults"]]
        verdict = "FAULT" if group["faults"] else "no faults"
        yield f"<details{' open' * bool(group['faults'])}><summary>{name}: {verdict}</summary>"
        yield _block("\n".join(lines))
        yield "</details>"


def _table(report: Report) -> Iterator[list[str]]:
    engines = {k: v["results"] for k, v in report["engines"].items() if v["status"] != "absent"}
    compared = len(engines) == 2
    titles = [*(_TITLES[name] for name in engines), *["Speed over vLLM's"] * compared]
    yield ["Workload", "Requests x (tokens in, out)", *titles]
    yield ["---", "---", *["---:"] * len(titles)]
    for name, workload in report["workloads"].items():
        results = [each.get(name, {}) for each in engines.values()]
        ratio = [_ratio(results)] if compared else []
        yield [f"`{name}`", _shape(workload), *map(_cell, results), *ratio]
    starts = (_cell(each.get("startup", {})) for each in engines.values())
    yield ["Start-up", "", *starts, *[""] * compared]


def _shape(workload: Report) -> str:
    lengths = (workload["prompt_lengths"], workload["output_lengths"])
    spans = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in lengths)
    words = {"n": ", {} samples", "beam_width": ", width {}", "top_p": ", top-p"}
    sampling = "".join(words.get(k, "").format(v) for k, v in workload["sampling"].items())
    shape = f"{workload['requests']} x ({spans}){sampling}"
    if (turns := workload.get("turns", 1)) > 1:  # older reports have no conversations
        shape += f", {turns} turns after {workload['system_length']} shared tokens"
    return shape


def _cell(result: Report) -> str:
    if result.get("status") != "measured":
        return str(result.get("status", "not run"))
    return f"{result['seconds']} s" if result["workload"] == "startup" else figure(result)


def figure(result: Report) -> str:
    if "ttft_ms" in result:
        return f"{result['ttft_ms']:,.1f} ms"
    return format(speed(result), ",.0f" if speed(result) >= 100 else ".1f")


def _ratio(results: list[Report]) -> str:
    speeds = [speed(each) if each.get("status") == "measured" else 0 for each in results]
    return f"{speeds[0] / speeds[1]:.2f}" if all(speeds) else ""


def _reasons(report: Report) -> Iterator[str]:
    for workload in report["workloads"]:
        who: dict[tuple[str, str], list[str]] = {}
        for name, engine in report["engines"].items():
            if "reason" in (result := engine["results"].get(workload, {})):
                who.setdefault((result["status"], result["reason"]), []).append(_TITLES[name])
        for (status, reason), titles in who.items():
            yield f"- `{workload}`, {status} for {' and '.join(titles)}: {reason}"


def _settings(report: Report) -> Iterator[str]:
    options = (_code(f"{k}={json.dumps(v)}") for k, v in report["options"].items())
    yield f"- Options: {', '.join(options) or 'the defaults'}"
    for name, engine in report["engines"].items():
        title, length = _TITLES[name], engine["max_model_len"]
        if versions := engine["versions"]:
            yield f"- {title}: {', '.join(_code(f'{k} {v}') for k, v in versions.items())}"
        if unknown := engine["options_left_out"]:
            yield f"- This {title} lacks, and so ran without: {', '.join(map(_code, unknown))}"
        if length not in (None, report["options"].get("max_model_len")):
            yield f"- For {title}'s KV cache, its `max_model_len` was lowered to {length}."


def _errors(report: Report) -> Iterator[str]:
    for name, engine in report["engines"].items():
        places = [*((f"in `{k}`", v) for k, v in engine["results"].items()), ("starting", engine)]
        for place, entry in places:
            if entry.get("error"):
                yield f"{_TITLES[name]}, {place}:"
                yield _block(entry["error"])


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"
