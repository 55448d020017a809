"""Reads safetensors a piece at a time, so that no second copy of the model is ever in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vllm_rocm.layers.context import Weight

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_REMAP_ELEMENTS = 2**25  # pages of a mapped file count as this process's until it is closed


@dataclass(frozen=True)
class _Stored:
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.tensors: dict[str, _Stored] = {}
        for path in paths:
            file = _open(path)
            for name in file.offset_keys():
                if name in self.tensors:
                    raise ValueError(f"{name} is in both {self.tensors[name].path} and {path}")
                header = file.get_slice(name)
                self.tensors[name] = _Stored(path, tuple(header.get_shape()), header.get_dtype())

    def equal(self, first: str, second: str) -> bool:
        a, b = (_open(self.tensors[name].path).get_tensor(name) for name in (first, second))
        return a.dtype == b.dtype and torch.equal(a, b)

    def load_into(self, weights: Mapping[str, Weight], spare: set[str]) -> None:
        """Fill every weight. Any tensor left over must be `spare`."""
        if faults := list(self._faults(weights, spare)):
            more = [f"and {len(faults) - 10} more"] if len(faults) > 10 else []
            listed = "".join(f"\n  {fault}" for fault in faults[:10] + more)
            raise ValueError(f"The checkpoint does not match its config:{listed}")
        file: Any = None
        path, mapped = None, 0
        for name, stored in self.tensors.items():
            if name not in weights:
                continue
            if stored.path != path or mapped > _REMAP_ELEMENTS:
                file, path, mapped = _open(stored.path), stored.path, 0
            weights[name].target.copy_(file.get_slice(name)[weights[name].index])
            mapped += math.prod(stored.shape)

    def _faults(self, weights: Mapping[str, Weight], spare: set[str]) -> Iterator[str]:
        for name, weight in weights.items():
            if (stored := self.tensors.get(name)) is None:
                yield f"{name} is missing"
            elif stored.shape != weight.shape:
                yield f"{name} has the shape {list(stored.shape)}, not {list(weight.shape)}"
            elif stored.dtype not in _FLOAT_TYPES:
                yield f"{name} has the type {stored.dtype}, which is not supported"
        for name in self.tensors:
            if name not in weights and name not in spare:
                yield f"{name} is unexpected"


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
