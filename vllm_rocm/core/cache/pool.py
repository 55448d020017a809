"""Reference-counted KV blocks. A free block keeps its content until it is handed out again."""

from collections import OrderedDict
from collections.abc import Iterable

from vllm_rocm.plan import SCRATCH_BLOCK


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._refs = [0] * (SCRATCH_BLOCK + 1 + num_blocks)
        # Every free block is in exactly one of these two.
        self._blank = list(range(SCRATCH_BLOCK + num_blocks, SCRATCH_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def count_free(self, blocks: list[int]) -> int:
        return [self._refs[block] for block in blocks].count(0)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() for _ in range(min(count, len(self._blank)))]
        for _ in range(count - len(blocks)):
            block = self._evictable.popitem(last=False)[0]
            del self._block_of[self._hash_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._refs[block] = 1
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        refs = self._refs
        for block in blocks:
            if not refs[block]:
                del self._evictable[block]
            refs[block] += 1

    def release(self, blocks: list[int]) -> None:
        refs = self._refs
        # Last block first: a tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            refs[block] = left = refs[block] - 1
            if left > 0:
                continue
            assert left == 0, f"block {block} was released twice"
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a full block findable, unless another already holds the same tokens."""
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def forget(self, blocks: Iterable[int]) -> None:
        """Take blocks out of the prefix cache. Their present owners keep them."""
        for block in blocks:
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)
