"""What tells one model from another, without reading all of it."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.weights import files
from vllm_rocm.weights.tensor_files import TensorFiles

_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")
# Batch results hold these digests, so other numbers here would refuse their resumes.
_PIECE_BYTES = 4096
_PIECES = 4096  # shared by all tensors, but each has at least its first and its last


def model_digest(config: EngineConfig) -> str:
    """Engines that agree on it, and on their types, compute the same KV."""
    values = _essentials(config.model.hf_config.to_dict())
    values.pop("dtype", None)
    return digest_of([values, weights_digest(config.args)])


def config_digest(args: EngineArgs) -> str:
    """Of the file, since what transformers adds to it changes with its version."""
    path = files.find(args, "config.json")
    return digest_of(path and _essentials(files.read_config(args, path)))


def weights_digest(args: EngineArgs) -> str:
    """Of a sample from every tensor, so it tells fine-tunes apart, however they are sharded."""
    if args.load_format == "dummy":
        return digest_of("dummy")
    return files_digest(files.weight_files(args))


def files_digest(paths: list[Path]) -> str:
    stored = TensorFiles(paths).tensors
    piece_limit, samples = max(2, _PIECES // max(1, len(stored))), dict[str, str]()
    for path in paths:
        if path.suffix == ".safetensors":
            samples.update(_sample_safetensors(path, piece_limit))
    for name, tensor in stored.items():  # in the order of the files
        if name not in samples:
            samples[name] = _sample_mapped(tensor.read(), piece_limit)
    return digest_of({name: (tensor.shape, samples[name]) for name, tensor in stored.items()})


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _INCIDENTAL}


def _sample_safetensors(path: Path, limit: int) -> Iterator[tuple[str, str]]:
    """Not through a mapping, which reads far ahead at each of tens of thousands of tensors."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            pieces = (os.pread(file.fileno(), size, at) for at, size in _pieces(start, end, limit))
            yield name, hashlib.sha256(b"".join(pieces)).hexdigest()


def _sample_mapped(tensor: Tensor, limit: int) -> str:
    data = tensor.flatten().contiguous().view(torch.uint8).numpy()
    pieces = (data[at : at + size].tobytes() for at, size in _pieces(0, len(data), limit))
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def _pieces(start: int, end: int, limit: int) -> list[tuple[int, int]]:
    """Their places and sizes, evenly spread. They cover a range that is small enough."""
    size, count = min(_PIECE_BYTES, end - start), min(limit, -(-(end - start) // _PIECE_BYTES))
    return [(start + (end - start - size) * n // max(1, count - 1), size) for n in range(count)]
