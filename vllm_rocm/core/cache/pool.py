"""Reference-counted KV blocks. A free block keeps its content until its pages are handed out again.

A block is named by its first page. Callers say how many pages it has, which its group decides.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from vllm_rocm.plan import SCRATCH_PAGE


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = self.num_free = num_pages
        self._refs = [0] * (SCRATCH_PAGE + 1 + num_pages)
        self._further_pages: dict[int, list[int]] = {}
        # A free page is blank, or belongs to a block in one of the two queues.
        self._blank = list(range(SCRATCH_PAGE + num_pages, SCRATCH_PAGE, -1))
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # evicted first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def count_free(self, blocks: list[int]) -> int:
        return [self._refs[block] for block in blocks].count(0)

    def tables_of(self, blocks: list[int], pages: int) -> list[list[int]]:
        """Their first pages, their second pages, and so on."""
        further = [self._further_pages[block] for block in blocks] if pages > 1 else []
        return [blocks[:], *map(list, zip(*further, strict=True))]

    def allocate(self, count: int, pages: int) -> list[int]:
        blank, wanted = self._blank, count * pages
        taken = [blank.pop() for _ in range(min(wanted, len(blank)))]
        while len(taken) < wanted:
            block = (self._unlikely or self._evictable).popitem(last=False)[0]
            del self._block_of[self._key_of.pop(block)]
            taken += block, *self._further_pages.pop(block, ())
        blank += taken[wanted:]
        self.num_free -= wanted
        blocks = taken[:count]
        for index, block in enumerate(blocks):
            self._refs[block] = 1
            if pages > 1:
                self._further_pages[block] = taken[count + index : wanted : count]
        return blocks

    def share(self, blocks: Iterable[int], pages: int) -> None:
        refs = self._refs
        for block in blocks:
            if not refs[block]:
                del (self._unlikely if block in self._unlikely else self._evictable)[block]
                self.num_free -= pages
            refs[block] += 1

    def release(self, blocks: list[int], pages: int, *, unlikely: bool = False) -> None:
        """`unlikely`: to be wanted again."""
        refs, queue = self._refs, self._unlikely if unlikely else self._evictable
        # Last block first: a tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            refs[block] = left = refs[block] - 1
            if left > 0:
                continue
            assert left == 0, f"block {block} was released twice"
            self.num_free += pages
            if block in self._key_of:
                queue[block] = None
            else:
                self._blank += block, *self._further_pages.pop(block, ())

    def lookup(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def leading(self, keys: list[bytes]) -> list[int]:
        """The blocks of these keys, up to the first that has none."""
        return [*map(self._block_of.__getitem__, takewhile(self._block_of.__contains__, keys))]

    def publish(self, block: int, key: bytes) -> None:
        """Make a full block findable, unless a sequence holds another with the same tokens."""
        if (other := self._block_of.get(key)) is not None:
            if self._refs[other]:
                return
            self.forget([other])  # it would be evicted long before this one
        self._block_of[key], self._key_of[block] = block, key

    def forget(self, blocks: Iterable[int]) -> None:
        """Take blocks out of the prefix cache. Their present owners keep them."""
        for block in filter(self._key_of.__contains__, blocks):
            del self._block_of[self._key_of.pop(block)]
            if not self._refs[block]:
                del (self._unlikely if block in self._unlikely else self._evictable)[block]
                self._blank += block, *self._further_pages.pop(block, ())
