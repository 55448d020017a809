"""The report's files."""

import json
from pathlib import Path
from typing import Any

from vllm_rocm.entrypoints.diagnostics.report import chart, markdown
from vllm_rocm.entrypoints.diagnostics.report.redaction import redacted


class Output:
    def __init__(self, place: Path) -> None:
        """`place` is a folder, or one of the files, whose name the others then share."""
        is_file = place.suffix in (".md", ".json") and not place.is_dir()
        self.page = place.with_suffix(".md") if is_file else place / "report.md"
        self.written: list[Path] = []

    def save(self, report: dict[str, Any]) -> None:
        """Without the chart: drawing it would take a core from the engine that is being timed."""
        self.page.parent.mkdir(parents=True, exist_ok=True)
        report, data = redacted(report), self.page.with_suffix(".json")
        _replace(data, json.dumps(report, indent=1) + "\n")
        _replace(self.page, markdown.page(report, None))
        self.written = [self.page, data]

    def finish(self, report: dict[str, Any]) -> None:
        self.save(report)
        report, picture = redacted(report), self.page.with_suffix(".svg")
        picture.unlink(missing_ok=True)  # an earlier run's
        if not (bars := chart.bars(*(e["results"].values() for e in report["engines"].values()))):
            return
        try:
            chart.draw(bars, _title(report), picture)
        except ImportError:
            print("There is no chart, for that needs matplotlib.")
            return
        _replace(self.page, markdown.page(report, picture.name))
        self.written.append(picture)


def _title(report: dict[str, Any]) -> str:
    device = (report["checks"] or {}).get("device")
    title = Path(report["model"]).name + (f" on {device['name']}" if device else "")
    title += f", against vLLM {report['engines']['vllm']['versions']['vllm']}"
    return title + (f" (workloads shrunk by {report['shrink']})" if report["shrink"] > 1 else "")


def _replace(path: Path, text: str) -> None:
    """In one step, so that a kill leaves a whole file."""
    draft = path.with_name(f".{path.name}.part")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.replace(path)
