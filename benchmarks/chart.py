#!/usr/bin/env python3
"""Draw race.py's JSON lines of both engines, for one model, as `vllm-rocm report` draws its own.

python chart.py ours.jsonl vllm.jsonl --title "Llama 3.1 8B on one H100" --output speed.svg
"""

import argparse
import json
from pathlib import Path

from vllm_rocm.entrypoints.diagnostics.report import chart


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="Lines of log in them are passed over.")
    parser.add_argument("--title", required=True)
    parser.add_argument("--output", required=True, type=Path)
    args = parser.parse_args()
    lines = [line for file in args.files for line in file.read_text().splitlines()]
    rows = [json.loads(line) for line in lines if line.startswith('{"engine"')]
    bars = chart.bars(*([r for r in rows if r["engine"] == e] for e in ("vllm_rocm", "vllm")))
    if not bars or len({row["model"] for row in rows}) > 1:
        parser.error("the lines must be of one model, with a workload that both engines ran")
    chart.draw(bars, args.title, args.output)


if __name__ == "__main__":
    main()
