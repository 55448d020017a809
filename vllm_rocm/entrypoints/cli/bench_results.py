"""The JSON file of a benchmark's results."""

import argparse
import json
from pathlib import Path
from typing import Any

from vllm_rocm.version import __version__


def writable(name: str) -> Path:
    if not Path(name).parent.is_dir() or Path(name).is_dir():
        raise argparse.ArgumentTypeError(f"{name} is not a file in an existing folder")
    return Path(name)


def write(path: Path | None, results: dict[str, Any]) -> None:
    if path is not None:
        stamp = {"format_version": 1, "vllm_rocm_version": __version__}
        path.write_text(json.dumps(stamp | results, indent=2) + "\n")
