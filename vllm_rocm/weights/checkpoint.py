"""A checkpoint's tensors, under the names and in the shapes that layers ask for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import Encoding, Matrix, View, tensors_of, viewed, widened
from vllm_rocm.kernels.encodings.coded import Order
from vllm_rocm.kernels.encodings.fp8 import BLOCK, Fp8, Scaled
from vllm_rocm.weights.dialects.base import Entry


class Checkpoint:
    def __init__(self, entries: dict[str, Entry], origin: str) -> None:
        """`origin` names its files in errors."""
        self.entries, self.origin = entries, origin

    def encoding_of(self, projection: str) -> Encoding | None:
        entry = self.entries.get(f"{projection}.weight")
        return entry.encoding if entry else None

    def order_of(self, projection: str) -> Order | None:
        entry = self.entries.get(f"{projection}.weight")
        return entry.order if entry else None

    def matching(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).search, self.entries))

    def equal(self, first: str, second: str) -> bool:
        ours, theirs = (tensors_of(self.entries[name].read()) for name in (first, second))
        pairs = zip(ours, theirs, strict=False)  # if their numbers differ, so do the first types
        return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)

    def is_zero(self, name: str) -> bool:
        return not widened(self.entries[name].read()).any()

    def add_prefix(self, base: str, but: str) -> None:
        """For a checkpoint that was saved from the model without its head."""
        if not any(name.startswith(f"{base}.") for name in self.entries):
            self.entries = {
                name if name.startswith(f"{but}.") else f"{base}.{name}": entry
                for name, entry in self.entries.items()
            }

    def rename(self, pattern: str, replacement: str) -> None:
        self.entries = {re.sub(pattern, replacement, name): e for name, e in self.entries.items()}

    def transpose(self, name: str, *, keeps_blocks: bool = False) -> None:
        """Its last two axes. `keeps_blocks`: its new rows will stay in order, as FP8's need to."""
        encoding = (entry := self.entries[name]).encoding
        if encoding and not (
            keeps_blocks and isinstance(encoding, Fp8) and encoding.block_rows > 1
        ):
            raise ValueError(
                f"{name} is stored transposed, which is not supported in {encoding.label}"
            )
        self.replace(name, {name: lambda x: x.mT})
        if encoding:
            self.entries[name] = replace(self.entries[name], read=lambda: _turned(entry.read()))

    def replace(self, name: str, views: Mapping[str, View]) -> None:
        """Put views of a tensor in its place. Of an encoded one, they may only pick rows."""
        entry = self.entries.pop(name)
        blank = torch.empty(entry.shape, device="meta")
        for new_name, view in views.items():
            try:
                shape = tuple(view(blank).shape)
            except (RuntimeError, IndexError):
                raise ValueError(f"{name} has the unexpected shape {list(blank.shape)}") from None
            self.entries[new_name] = replace(entry, shape=shape, read=_then(entry.read, view))


def split_rows(checkpoint: Checkpoint, fused: str, groups: int = 1, **shares: int) -> None:
    """The fused rows are `groups` times those of the named projections, in this proportion."""
    *firsts, total = accumulate(shares.values(), initial=0)

    def part(x: Tensor, first: int, share: int) -> Tensor:
        return torch.unflatten(x, 0, (groups, total, -1))[:, first : first + share].flatten(0, 2)

    for name in checkpoint.matching(rf"\.{fused}\.(weight|bias)$"):
        entry = checkpoint.entries[name]
        if entry.encoding and groups > 1:  # rows that come together may have had different scales
            cuts = [share * entry.shape[0] // (groups * total) for share in shares.values()]
            checkpoint.entries[name] = replace(entry, encoding=entry.encoding.cut_at(cuts))
        views = {
            name.replace(fused, new): partial(part, first=first, share=shares[new])
            for new, first in zip(shares, firsts, strict=True)
        }
        checkpoint.replace(name, views)


def split_qkv(checkpoint: Checkpoint, fused: str, groups: int) -> None:
    split_rows(checkpoint, fused, groups, q_proj=1, k_proj=1, v_proj=1)


def split_experts(
    checkpoint: Checkpoint, gate_up: str = "experts.gate_up_proj", down: str = "experts.down_proj"
) -> None:
    """From a tensor for all experts, whose name has that ending, to one for each projection."""

    def part(x: Tensor, expert: int, index: int, count: int) -> Tensor:
        return x[expert].chunk(count)[index]

    for ending, kinds in ((gate_up, ("gate", "up")), (down, ("down",))):
        for name in checkpoint.matching(rf"\.{re.escape(ending)}(\.weight)?$"):
            views = {
                f"{name.rpartition(ending)[0]}experts.{expert}.{kind}_proj.weight": partial(
                    part, expert=expert, index=index, count=len(kinds)
                )
                for expert in range(checkpoint.entries[name].shape[0])
                for index, kind in enumerate(kinds)
            }
            checkpoint.replace(name, views)


def _turned(x: Matrix) -> Scaled:
    assert isinstance(x, Scaled)
    by_row = x.scales[..., ::BLOCK, :].mT.repeat_interleave(BLOCK, dim=-2)
    return replace(x, values=x.values.mT, scales=by_row[..., : x.shape[-1], :])


def _then(read: Callable[[], Matrix], view: View) -> Callable[[], Matrix]:
    return lambda: viewed(read(), view)
