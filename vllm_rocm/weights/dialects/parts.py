"""Finds the tensors that belong to a quantized weight, and checks that they agree."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.coded import Order
from vllm_rocm.kernels.encodings.packed import STEP, Grouped
from vllm_rocm.weights.dialects.base import Destination, Entry
from vllm_rocm.weights.tensor_files import FLOAT_TYPES, Stored

Shape = tuple[int, ...]
Joined = tuple[str, Entry]  # under the name of a plain weight
INDEX_TYPES = ("I32", "I64")


class Parts:
    def __init__(
        self,
        tensors: Mapping[str, Stored],
        to: Destination,
        declared: Sequence[Encoding],
        has_orders: bool,
    ) -> None:
        """`declared`: for any layer. `has_orders`: all have their inputs reordered."""
        self.tensors, self.to, self.declared = tensors, to, declared
        self.integers = [e for e in declared if isinstance(e, Grouped) and e.code.startswith("int")]
        self._has_orders = has_orders
        self.taken: set[str] = set()

    def checked(self, name: str, types: Collection[str], *shapes: Shape) -> Stored:
        """With no `shapes`, it may have any."""
        if (stored := self.tensors.get(name)) is None:
            raise ValueError(f"{name} is missing")
        if stored.dtype not in types:
            raise ValueError(f"{name} has the type {stored.dtype}, not {' or '.join(types)}")
        if shapes and stored.shape not in shapes:
            raise ValueError(f"{name} has the shape {list(stored.shape)}, not {list(shapes[0])}")
        return stored

    def matrix(self, name: str, types: Collection[str], axes: Collection[int] = (2, 3)) -> Stored:
        """Or a stack of them."""
        stored = self.checked(name, types)
        if len(stored.shape) not in axes or 0 in stored.shape:
            raise ValueError(f"{name} has the unexpected shape {list(stored.shape)}")
        return stored

    def take(self, name: str, types: Collection[str] = FLOAT_TYPES, *shapes: Shape) -> Stored:
        """It then has no entry of its own."""
        self.taken.add(name)
        return self.checked(name, types, *shapes)

    def group_of(self, scales: str, columns: int, count: int) -> int:
        """The size of `count` groups of integers. Only the config tells if the last is short."""
        if count == 1:
            return 0
        sizes = {e.group for e in self.integers if e.group and -(-columns // e.group) == count}
        even, rest = divmod(columns, count)
        if not (sizes or rest) and even >= STEP and even.bit_count() == 1:
            return even
        if len(sizes) != 1:
            raise ValueError(
                f"{scales} has {count} groups for {columns} inputs, which its config does not "
                "explain"
            )
        return sizes.pop()

    def order_of(self, name: str, columns: int, group: int) -> Order | None:
        """From the tensor, if there is one, that gives each column its group."""
        if name not in self.tensors and not (self._has_orders and group):
            return None
        groups = self.take(name, INDEX_TYPES, (columns,)).read().numpy()
        runs = np.arange(columns) // (group or columns)
        if np.array_equal(groups, runs) or (groups == -1).all():  # compressed-tensors' "not set"
            return None
        order = groups.argsort(kind="stable")
        if not np.array_equal(groups[order], runs):
            raise ValueError(f"{name} does not put {group or columns} inputs in each group")
        return order
