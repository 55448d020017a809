"""A checkpoint's tensors, under the names and in the shapes that layers ask for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.fp8 import BLOCK
from vllm_rocm.weights.tensor_files import Stored

FP8_TYPE = "F8_E4M3"
View = Callable[[Tensor], Tensor]
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # despite its name, the first multiplies too


@dataclass(frozen=True)
class Entry:
    values: Stored
    scales: Callable[[], Tensor] | None = None  # of FP8 values: float32 [..., rows, groups]


class Checkpoint:
    def __init__(self, tensors: Mapping[str, Stored], fp8: Fp8Config | None, origin: str) -> None:
        """With `fp8`, each FP8 tensor takes in its scales. `origin` names its files in errors."""
        self.origin = origin
        self.entries = {name: Entry(stored) for name, stored in tensors.items()}
        for name, stored in tensors.items():
            if fp8 is None or stored.dtype != FP8_TYPE or name.endswith("_zero_point"):
                continue
            found = next((name + s for s in _SCALE_SUFFIXES if name + s in tensors), None)
            if found is None:
                raise ValueError(f"{name} is FP8, but has no {name}_scale or {name}_scale_inv")
            scales = self.entries.pop(found).values
            self.entries[name] = Entry(stored, _row_scales(found, scales, stored.shape, fp8))

    def is_fp8(self, projection: str) -> bool:
        entry = self.entries.get(f"{projection}.weight")
        return entry is not None and entry.scales is not None

    def matching(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).search, self.entries))

    def equal(self, first: str, second: str) -> bool:
        a, b = (self.entries[name].values.read() for name in (first, second))
        return a.dtype == b.dtype and torch.equal(a, b)

    def add_prefix(self, base: str, but: str) -> None:
        """For a checkpoint that was saved from the model without its head."""
        if not any(name.startswith(f"{base}.") for name in self.entries):
            self.entries = {
                name if name.startswith(f"{but}.") else f"{base}.{name}": entry
                for name, entry in self.entries.items()
            }

    def rename(self, pattern: str, replacement: str) -> None:
        self.entries = {re.sub(pattern, replacement, name): e for name, e in self.entries.items()}

    def transpose(self, name: str) -> None:
        if self.entries[name].scales is not None:
            raise ValueError(f"{name} is stored transposed, which is not supported in FP8")
        self.replace(name, {name: Tensor.t})

    def replace(self, name: str, views: Mapping[str, View]) -> None:
        """Put views of a tensor in its place. Of FP8, they may only pick rows."""
        entry = self.entries.pop(name)
        blank = torch.empty(entry.values.shape, device="meta")
        for new_name, view in views.items():
            try:
                shape = tuple(view(blank).shape)
            except (RuntimeError, IndexError):
                raise ValueError(f"{name} has the unexpected shape {list(blank.shape)}") from None
            values = replace(entry.values, shape=shape, read=_then(entry.values.read, view))
            self.entries[new_name] = Entry(values, entry.scales and _then(entry.scales, view))


def split_qkv(checkpoint: Checkpoint, fused: str, groups: int) -> None:
    """The fused rows are `groups` times: queries, keys, values."""

    def part(x: Tensor, index: int) -> Tensor:
        return torch.unflatten(x, 0, (groups, 3, -1))[:, index].flatten(0, 1)

    for name in checkpoint.matching(rf"\.{fused}\.(weight|bias)$"):
        names = (name.replace(fused, f"{letter}_proj") for letter in "qkv")
        checkpoint.replace(name, {new: partial(part, index=i) for i, new in enumerate(names)})


def split_experts(checkpoint: Checkpoint, gate_up: str, down: str) -> None:
    """From a tensor for all experts, whose name has that ending, to one for each projection."""

    def part(x: Tensor, expert: int, index: int, count: int) -> Tensor:
        return x[expert].chunk(count)[index]

    for ending, kinds in ((gate_up, ("gate", "up")), (down, ("down",))):
        for name in checkpoint.matching(rf"\.{re.escape(ending)}$"):
            views = {
                f"{name.removesuffix(ending)}experts.{expert}.{kind}_proj.weight": partial(
                    part, expert=expert, index=index, count=len(kinds)
                )
                for expert in range(checkpoint.entries[name].values.shape[0])
                for index, kind in enumerate(kinds)
            }
            checkpoint.replace(name, views)


def _then(read: Callable[[], Tensor], view: View) -> Callable[[], Tensor]:
    return lambda: view(read())


def _row_scales(
    name: str, scales: Stored, shape: tuple[int, ...], fp8: Fp8Config
) -> Callable[[], Tensor]:
    *stack, rows, columns = shape
    per_tensor = [(*stack, *ones) for ones in ((), (1,), (1, 1))]
    blocks = (*stack, -(-rows // BLOCK), -(-columns // BLOCK))
    allowed = [blocks] if fp8.blockwise else [(*stack, rows, 1), (*stack, rows), *per_tensor]
    if scales.shape not in allowed:
        raise ValueError(f"{name} has the shape {list(scales.shape)}, not {list(allowed[0])}")

    def read() -> Tensor:
        stored = scales.read()
        # Bare bytes are exponents.
        values = (stored.view(torch.float8_e8m0fnu) if stored.itemsize == 1 else stored).float()
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"{name} holds a scale that is negative or not finite")
        if fp8.blockwise:
            return values.repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
        return values.view(*stack, -1, 1).expand(*stack, rows, 1)

    return read
