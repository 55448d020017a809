#!/usr/bin/env python3
"""The peak memory of `run-batch`, over all its processes. Other flags are passed on to it."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def megabytes_in_session(session: int) -> int:
    """Shared pages count once."""
    total = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, TypeError):
            if int((folder / "stat").read_text().rpartition(")")[2].split()[3]) == session:
                total += int(re.search(r"Pss: +(\d+)", (folder / "smaps_rollup").read_text())[1])
    return total // 1024


def peak_of(rows: int, line_bytes: int, flags: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for row in range(rows):
                body = {"prompt": f"Row {row}", "max_tokens": 1, "user": "x" * line_bytes}
                line = {"custom_id": str(row), "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=file)
        command = [sys.executable, "-m", "vllm_rocm", "run-batch", "-i", source, "-o", target]
        peak = 0
        with subprocess.Popen([*command, *flags], start_new_session=True) as job:
            while job.poll() is None:
                peak = max(peak, megabytes_in_session(job.pid))
                time.sleep(1)
        if job.returncode:
            raise SystemExit(job.returncode)
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--line-bytes", type=int, default=10_000)
    args, flags = parser.parse_known_args()
    for count in args.rows:
        print(f"{count} rows: {peak_of(count, args.line_bytes, flags)} MB at the peak", flush=True)
