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

    def is_free(self, block: int) -> bool:
        return self._refs[block] == 0

    def allocate(self) -> int:
        if not self._blank:
            self.forget([next(iter(self._evictable))])
        block = self._blank.pop()
        self._refs[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._refs[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Last block first: a tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            assert self._refs[block] > 0, f"block {block} was released twice"
            self._refs[block] -= 1
            if self._refs[block] > 0:
                continue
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
