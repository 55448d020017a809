"""Reads weight files a piece at a time, so that no second copy of the model is ever in memory."""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_REMAP_ELEMENTS = 2**25  # pages of a mapped file count as this process's until it is closed
_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    read: Callable[[], Tensor]  # mapped, so only the part that is used comes from disk


class TensorFiles:
    def __init__(self, paths: list[Path]) -> None:
        self._path: Path | None = None
        self._get: Callable[[str], Tensor]
        self._mapped: float = 0
        self.tensors: dict[str, Stored] = {}
        found_in: dict[str, Path] = {}
        for path in paths:
            for name, shape, dtype in _contents(path):
                if found_in.setdefault(name, path) != path:
                    raise ValueError(f"{name} is in both {found_in[name]} and {path}")
                self.tensors[name] = Stored(shape, dtype, partial(self._read, path, name))

    def _read(self, path: Path, name: str) -> Tensor:
        if path != self._path or self._mapped > _REMAP_ELEMENTS:
            safetensors = path.suffix == ".safetensors"
            self._get = _open(path).get_tensor if safetensors else _unpickle(path).__getitem__
            # torch's oldest format cannot be mapped, so it is read whole, and only once.
            self._path, self._mapped = path, 0 if safetensors or _can_map(path) else -math.inf
        tensor = self._get(name)
        self._mapped += tensor.numel()
        return tensor


def _contents(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    if path.suffix == ".safetensors":
        file = _open(path)
        for name in file.offset_keys():
            header = file.get_slice(name)
            yield name, tuple(header.get_shape()), header.get_dtype()
    else:
        for name, tensor in _unpickle(path).items():
            yield name, tuple(tensor.shape), _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def _can_map(path: Path) -> bool:
    return zipfile.is_zipfile(path)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=_can_map(path))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors. Loading such a file could run its "
            "code, so it is refused."
        ) from None
    except Exception as error:  # a cut pickle raises many kinds
        raise ValueError(f"{path} is not a whole torch file: {error}") from None
    if not (isinstance(content, dict) and all(isinstance(t, Tensor) for t in content.values())):
        raise ValueError(f"{path} must hold a dict of tensors")
    return content
