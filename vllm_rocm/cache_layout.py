"""What each layer keeps in the KV cache, and where that lies in the one pool of pages.

The pool is a row of lanes, and a page is one index across all of them. Layers that keep the same
tokens form a group. A block of a group takes one page or several, each with a table of its own.
Recurrent layers keep one state for a sequence, whose rows are spread over pages of the same pool.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_rocm.config import DTYPE_BYTES

_MOST_WASTE = 1 / 16  # of a group's pages. Smaller pages waste less, but take more tables.
_ALIGNMENT = 32  # of a layer in its lane, so that its keys and its values each get 16 bytes


@dataclass(frozen=True)
class CacheNeed:
    """The shape of one layer's keys and values, on one rank."""

    kv_heads: int
    head_size: int
    dtype: str  # as torch names it
    block_size: int
    model_kv_heads: int = 1  # of all ranks. If the ranks are more, several hold the same head.
    every: int = 1  # so many tokens make one entry, which lies in the block of the last of them

    @property
    def is_scaled(self) -> bool:
        return self.dtype not in DTYPE_BYTES

    @property
    def head_bytes(self) -> int:
        return 2 * self.head_size * DTYPE_BYTES.get(self.dtype, 1)

    @property
    def block_entries(self) -> int:
        return -(-self.block_size // self.every)

    @property
    def block_step(self) -> int:
        """One block in so many has entries."""
        return -(-self.every // self.block_size)

    @property
    def block_bytes(self) -> int:
        return self.block_entries * self.kv_heads * self.head_bytes

    @property
    def bytes_per_token(self) -> int:
        return self.block_bytes // self.block_size

    def shape(self, blocks: int) -> tuple[int, ...]:
        """Keys, then values."""
        return 2, blocks, self.kv_heads, self.block_entries, self.head_size


class StateNeed(NamedTuple):
    """What all recurrent layers of one rank keep for a sequence, in float32."""

    rows: int = 0
    width: int = 1

    def per_cell(self, lane_bytes: int) -> int:
        """The rows that half a lane of one page holds."""
        return lane_bytes // 2 // (4 * self.width)


NO_STATE = StateNeed()


class LayerCache(NamedTuple):
    need: CacheNeed
    window: int = 0  # a token sees itself and window - 1 tokens before it; 0: all
    for_drafts: bool = False  # another server's KV does not cover it
    groups: int = 1  # of query heads, which each have a workgroup of their own for a KV head


@dataclass(frozen=True)
class CacheGroup:
    block_size: int
    window: int = 0
    pages: int = 1  # of one block

    def first_block(self, position: int) -> int:
        """The first that the token at this position reads."""
        return max(0, position - self.window + 1) // self.block_size if self.window else 0

    def most_blocks(self, length: int, chunk: int = 1) -> int:
        """That a sequence holds at once, while steps of `chunk` tokens take it to this length."""
        seen = min(length, self.window + chunk + self.block_size - 2) if self.window else length
        return -(-seen // self.block_size)


def pages_for(groups: Sequence[CacheGroup], length: int, chunk: int = 1) -> int:
    """The fewest in which a sequence can reach this length."""
    return sum(group.pages * group.most_blocks(length, chunk) for group in groups)


@dataclass(frozen=True)
class PoolShape:
    """All that the scheduler knows of the cache."""

    num_pages: int
    groups: tuple[CacheGroup, ...]  # the one without a window first
    state_pages: int = 0  # of one state

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return self.longest_in_steps_of(1)

    def longest_in_steps_of(self, chunk: int) -> int:
        lengths, pages = range(1, 2**31), self.num_pages - self.state_pages
        return bisect.bisect(lengths, pages, key=lambda n: pages_for(self.groups, n, chunk))


class Place(NamedTuple):
    table: int
    lane: int
    offset: int  # in bytes, of which the keys and the values each skip half


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerCache, ...]
    places: tuple[Place, ...]  # of each layer
    lanes: tuple[int, ...]  # the bytes that a page has in each, the widest first
    groups: tuple[CacheGroup, ...]  # their tables are numbered in this order
    state: StateNeed = NO_STATE

    @property
    def page_bytes(self) -> int:
        return sum(self.lanes)

    @property
    def num_tables(self) -> int:
        return sum(group.pages for group in self.groups)

    @property
    def state_pages(self) -> int:
        """States lie in the widest lanes, each of which gives a page two cells."""
        if not self.state.rows:
            return 0
        cells = 2 * self.lanes.count(self.lanes[0])
        return -(-self.state.rows // (cells * self.state.per_cell(self.lanes[0])))

    def pool_of(self, pages: int) -> PoolShape:
        return PoolShape(pages, self.groups, self.state_pages)

    def pages_for(self, length: int) -> int:
        return pages_for(self.groups, length) + self.state_pages

    def tokens_in(self, pages: int) -> int:
        """If every layer keeps them all, beside one state. Compressed ones leave their windows."""
        compresses = any(layer.need.every > 1 for layer in self.layers)
        tables = self.groups[0].pages if compresses else self.num_tables
        return max(0, pages - self.state_pages) // tables * self.groups[0].block_size

    def transferred_block_bytes(self) -> int:
        """Of all ranks together, in the KV that servers hand each other."""
        own = (layer.need for layer in self.layers if not layer.for_drafts)
        return sum(need.block_bytes // need.kv_heads * need.model_kv_heads for need in own)


def lay_out(
    layers: Sequence[LayerCache], state: StateNeed = NO_STATE, *, slides: bool = True
) -> CacheLayout:
    """With the largest pages that waste little. Unless it `slides`, every layer keeps all tokens.

    The lanes are as wide as the largest layers, so in a single group each layer has its own.
    """
    windows = [layer.window if slides else 0 for layer in layers]
    sizes = sorted((layer.need.block_bytes for layer in layers), reverse=True)
    tried = []
    for count in range(len(sizes), 0, -1):
        if layout := _packed(layers, windows, tuple(sizes[:count])):
            tried.append((_waste(layout, windows), layout))
            if tried[-1][0] <= _MOST_WASTE:
                break
    waste, layout = min(tried, key=lambda each: each[0])
    # Compressed entries are far smaller than their windows, and only they grow with the context.
    if waste > _MOST_WASTE and any(layer.need.every > 1 for layer in layers):
        whole = sum(layer.need.block_bytes for layer in layers if not layer.window)
        unit = math.lcm(*(layer.need.head_bytes for layer in layers))
        layout = _packed(layers, windows, (max(sizes[0], whole + -whole % unit),)) or layout
    layout = replace(layout, state=state)
    if state.rows and not state.per_cell(layout.lanes[0]):
        raise ValueError("A block is too small for this model's recurrent state. Raise block_size.")
    return layout


def _packed(
    layers: Sequence[LayerCache], windows: list[int], lanes: tuple[int, ...]
) -> CacheLayout | None:
    """Each layer goes into the first gap that holds it, the largest first."""
    places, groups, table = {}, [], -1
    largest_first = sorted(range(len(layers)), key=lambda at: -layers[at].need.block_bytes)
    for window in sorted(set(windows)):
        gaps: list[Place] = []
        for index in (at for at in largest_first if windows[at] == window):
            need = layers[index].need
            if not any(_holds(lanes[gap.lane], gap.offset, need) for gap in gaps):
                table += 1
                gaps += [Place(table, lane, 0) for lane in range(len(lanes))]
            holding = (n for n, gap in enumerate(gaps) if _holds(lanes[gap.lane], gap.offset, need))
            if (at := next(holding, None)) is None:
                return None
            places[index] = gap = gaps[at]
            gaps[at] = gap._replace(offset=gap.offset + need.block_bytes)
        groups.append(CacheGroup(layers[0].need.block_size, window, len(gaps) // len(lanes)))
    in_order = tuple(places[index] for index in range(len(layers)))
    return CacheLayout(tuple(layers), in_order, lanes, tuple(groups))


def _holds(lane_bytes: int, offset: int, need: CacheNeed) -> bool:
    """Kernels count the way from one block to the next in heads."""
    return offset + need.block_bytes <= lane_bytes and not (
        offset % _ALIGNMENT or lane_bytes % need.head_bytes
    )


def _waste(layout: CacheLayout, windows: list[int]) -> float:
    used = dict.fromkeys(windows, 0)
    for layer, window in zip(layout.layers, windows, strict=True):
        used[window] += layer.need.block_bytes
    return max(1 - used[g.window] / (g.pages * layout.page_bytes) for g in layout.groups)
