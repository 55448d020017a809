"""What tells one model from another, without reading all of it."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.models import files
from vllm_rocm.models.tensor_files import TensorFiles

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
    return digest_of(path and _essentials(files.read_json(path)))


def weights_digest(args: EngineArgs) -> str:
    """Of a sample from every tensor, so it tells fine-tunes apart, however they are sharded."""
    if args.load_format == "dummy":
        return digest_of("dummy")
    stored, samples = TensorFiles(files.weight_files(args)).tensors, {}
    for name, tensor in stored.items():  # in the order of the files
        pieces = _pieces(tensor.read(), max(2, _PIECES // len(stored)))
        samples[name] = (tensor.shape, hashlib.sha256(b"".join(pieces)).hexdigest())
    return digest_of(samples)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _INCIDENTAL}


def _pieces(tensor: Tensor, most: int) -> Iterator[bytes]:
    """Evenly spread. They cover a tensor that is small enough."""
    data = tensor.flatten().contiguous().view(torch.uint8).numpy()
    count, last = min(most, -(-len(data) // _PIECE_BYTES)), max(0, len(data) - _PIECE_BYTES)
    for piece in range(count):
        start = last * piece // max(1, count - 1)
        yield data[start : start + _PIECE_BYTES].tobytes()
