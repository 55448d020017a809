"""Finds a model's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from vllm_rocm.engine_args import EngineArgs


def hub_options(args: EngineArgs) -> dict[str, Any]:
    return {"revision": args.revision, "cache_dir": args.download_dir, "token": args.hf_token}


def find(args: EngineArgs, name: str) -> Path | None:
    """The file, downloaded if need be, or None if the model has none of that name."""
    found = cached_file(
        args.model, name, _raise_exceptions_for_missing_entries=False, **hub_options(args)
    )
    return Path(found) if found else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json copes with a BOM
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def weight_files(args: EngineArgs) -> list[Path]:
    """An index decides, where there is one: some repositories hold the weights twice."""
    safetensors, pickles = ("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "")
    kinds = {"auto": [safetensors, pickles], "safetensors": [safetensors], "pt": [pickles]}
    for name, others in kinds[args.load_format]:
        if single := find(args, name):
            return [single]
        if index := find(args, f"{name}.index.json"):
            return _shards(args, index)
        if loose := others and sorted(Path(args.model).glob(others)):
            return loose
    names = " or ".join(name for name, _ in kinds[args.load_format])
    raise ValueError(f"{args.model} has no weights: there is no {names}, whole or in shards")


def _shards(args: EngineArgs, index: Path) -> list[Path]:
    shards = {name: find(args, name) for name in sorted({*read_json(index)["weight_map"].values()})}
    if lost := [name for name, path in shards.items() if path is None]:
        raise ValueError(f"{args.model} lacks {', '.join(lost)}, which its index lists")
    return [path for path in shards.values() if path]
