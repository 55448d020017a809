"""Sets up the custom all-reduce, checks it against the library's, and finds where each is faster.

Every step ends with an exchange, so the ranks go on together or fall back together.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.capture import microseconds
from vllm_rocm.kernels.native.all_reduce import CHUNK_BYTES, AllReduce, Link, link_to
from vllm_rocm.kernels.native.library import Library

Value = TypeVar("Value")
LIBRARY, ONE_SHOT, TWO_SHOTS = 0, 1, 2
SIZES = tuple(2**power for power in range(13, 26))  # bytes; the library takes all that are larger
_CHECKED_CHUNKS = (1, 517, 8191, 2**17 + 3)
_CHECK_SECONDS = 20


class Unusable(Exception):
    """Raised on all ranks alike."""


class Unsuited(Unusable):
    """Nothing failed: this is not the kind of machine that it is for."""


@dataclass(frozen=True)
class CustomAllReduce:
    kernel: AllReduce
    ways: Sequence[int]  # for a tensor of up to each of SIZES

    def shots_for(self, x: Tensor) -> int:
        """It depends on nothing that could differ between ranks."""
        index = max(0, (x.nbytes - 1).bit_length() - (SIZES[0] - 1).bit_length())
        fits = x.nbytes and x.nbytes % CHUNK_BYTES == 0 and index < len(self.ways)
        return self.ways[index] if fits else LIBRARY

    def __str__(self) -> str:
        names, last = ("the library", "one shot", "two shots"), [*self.ways[1:], None]
        ends = zip(self.ways, last, SIZES, strict=False)
        return ", ".join(f"{names[way]} to {n // 1024} KiB" for way, then, n in ends if way != then)


def connect(
    group: Group,
    library: Callable[[], Library],
    device: torch.device,
    peers: Sequence[int],
    *,
    over_pcie: bool,
) -> AllReduce:
    """`peers` are the devices of all ranks, as this one numbers them. Only a pair can do
    without a direct link, and only with `over_pcie`.
    """
    links = _together(group, lambda: min(link_to(peer, library(), device) for peer in peers))
    if min(links) < (Link.REACHABLE if over_pcie and group.size == 2 else Link.DIRECT):
        raise Unsuited("the GPUs are not all linked directly")
    made: list[AllReduce] = []

    def make() -> bytes:
        made.append(AllReduce(library(), device, group.rank, _CHECK_SECONDS))
        return made[0].handle

    handles = _together(group, make)
    _together(group, lambda: made[0].open(handles))
    return made[0]


def check(group: Group, kernel: AllReduce, device: torch.device, dtype: torch.dtype) -> None:
    """On small integers, whose sums are exact in any order, and then for equal bits on others."""
    generator = torch.Generator(device).manual_seed(group.rank)
    sizes = [chunks * CHUNK_BYTES // dtype.itemsize for chunks in _CHECKED_CHUNKS]
    draw = partial(torch.randint, -16, 17, generator=generator, device=device, dtype=dtype)
    inputs = [draw([size]) for size in sizes for _ in range(2)]
    expected = [group.all_reduce(x.clone()) for x in inputs]
    fractions = torch.randn(sizes[2], generator=generator, device=device, dtype=dtype)

    def run() -> str:
        ways = (ONE_SHOT, TWO_SHOTS)
        sums = [kernel(x.clone(), shots) for shots in ways for x in inputs]  # with no pause
        rounded = torch.cat([kernel(fractions.clone(), shots) for shots in ways]).cpu()
        _raise_trouble(kernel)
        if not all(map(torch.equal, sums, expected * len(ways))):
            raise RuntimeError("its sums are not the library's")
        return hashlib.sha256(rounded.view(torch.uint8).numpy().tobytes()).hexdigest()

    if len(set(_together(group, run))) > 1:
        raise Unusable("its sums differ between ranks")


def time_ways(
    group: Group,
    kernel: AllReduce,
    x: Tensor,
    *,
    graph: bool,
    repeats: int = 5,
    first: int = LIBRARY,
) -> list[float]:
    """The slowest rank's microseconds: by the library, in one shot and in two, from `first`."""

    def timed(reduce: Callable[[Tensor], Tensor]) -> float:
        took = microseconds([partial(reduce, x)] * 4, repeats, graph=graph)
        _raise_trouble(kernel)
        return took

    ways = group.all_reduce, partial(kernel, shots=ONE_SHOT), partial(kernel, shots=TWO_SHOTS)
    return [max(_together(group, partial(timed, way))) for way in ways[first:]]


def fastest_ways(
    group: Group, kernel: AllReduce, like: Tensor, *, graph: bool, forced: bool
) -> list[int]:
    """For each of SIZES, until the library has won twice. `forced` leaves the library out."""
    ways: list[int] = []
    for size in SIZES:
        x, first = like.new_zeros(size // like.itemsize), ONE_SHOT if forced else LIBRARY
        times = time_ways(group, kernel, x, graph=graph, first=first)
        ways.append(first + times.index(min(times)))
        if ways[-2:] == [LIBRARY, LIBRARY]:
            break
    return ways


def _raise_trouble(kernel: AllReduce) -> None:
    if trouble := kernel.trouble():
        raise RuntimeError(trouble)


def _together(group: Group, attempt: Callable[[], Value]) -> list[Value]:
    outcome: Value | Unusable
    try:
        outcome = attempt()
    except (RuntimeError, OSError) as error:
        outcome = Unusable(f"on rank {group.rank}: {error}")
    values = []
    for each in group.exchange(outcome):
        if isinstance(each, Unusable):
            raise each
        values.append(each)
    return values
