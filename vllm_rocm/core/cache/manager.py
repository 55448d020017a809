"""Which blocks each sequence holds, and which it can take from the prefix cache or a sibling."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

from vllm_rocm.core.cache.pool import BlockPool
from vllm_rocm.core.sequence import Sequence

_HASH_BYTES = 16


class Start(NamedTuple):
    """KV that a sequence need not compute."""

    blocks: list[int]  # full ones, to share
    length: int
    partial: int | None = None  # the block with the rest. The first write follows, so it is copied.
    num_cached: int = 0  # blocks that came from the prefix cache


class KVManager:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching

    def cached_start(self, seq: Sequence) -> Start:
        blocks: list[int] = []
        if self._prefix_caching and seq.family.reads_prefix_cache:
            # The last token is always computed, because its logits are needed. So are those of a
            # prompt that is yet to be scored.
            scores, usable = seq.family.prompt_scores, len(seq.tokens) - 1
            if scores is not None and len(scores) < len(seq.request.prompt) - 1:
                usable = len(scores)
            hashes, full = seq.block_hashes, usable // self.block_size
            for index in range(full):
                if index == len(hashes):  # in growing runs, since the first miss ends the search
                    self._hash(seq, min(2 * index + 1, full))
                if (block := self.pool.lookup(hashes[index])) is None:
                    break
                blocks.append(block)
        return Start(blocks, len(blocks) * self.block_size, num_cached=len(blocks))

    def forked_start(self, parent: Sequence, length: int) -> Start:
        full, rest = divmod(length, self.block_size)
        partial = parent.blocks[full] if rest else None
        # A request that has failed on cached blocks gets no second try for them.
        num_cached = parent.num_shared if parent.family.reads_prefix_cache else 0
        return Start(parent.blocks[:full], length, partial, num_cached)

    def admit(self, seq: Sequence, start: Start) -> bool:
        """Reserve blocks for all of its tokens at once, so a half-done prompt never starves."""
        fresh = -(-len(seq.tokens) // self.block_size) - len(start.blocks)
        if fresh + self.pool.count_free(start.blocks) > self.pool.num_free:
            return False
        self.pool.share(start.blocks)
        seq.blocks = start.blocks + self.pool.allocate(fresh)
        seq.num_shared, seq.num_published = start.num_cached, len(start.blocks)
        seq.computed = start.length
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        fresh = -(-length // self.block_size) - len(seq.blocks)
        if fresh > self.pool.num_free:
            return False
        seq.blocks += self.pool.allocate(fresh)
        return True

    def common_blocks(self, beams: list[Sequence]) -> int:
        """How many leading full blocks they all hold."""
        count = len(beams[0].tokens) // self.block_size
        while count and any(b.blocks[count - 1] != beams[0].blocks[count - 1] for b in beams):
            count -= 1
        return count

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> int:
        """Trade each one's full blocks for its parent's. Returns how many they had in common."""
        first, full = self.common_blocks(beams), len(beams[0].tokens) // self.block_size
        taken = [parent.blocks[first:full] for parent in parents[: len(beams)]]
        for blocks in taken:
            self.pool.share(blocks)
        for beam, blocks in zip(beams, taken, strict=False):
            self.pool.release(beam.blocks[first:full])
            beam.blocks[first:full] = blocks
            del beam.block_hashes[first:]
        return first

    def publish(self, seq: Sequence) -> None:
        """Offer the blocks whose tokens are confirmed and whose KV is written or queued.

        Queued is enough: steps run in order, and a layer writes the whole batch's KV before any
        sequence reads it. So requests of one batch share a prefix too.
        """
        full = min(seq.computed, len(seq.tokens)) // self.block_size
        if seq.num_published < full and self._prefix_caching:
            self._hash(seq, full)
            for index in range(seq.num_published, full):
                self.pool.publish(seq.blocks[index], seq.block_hashes[index])
            seq.num_published = full

    def release(self, seq: Sequence) -> None:
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _hash(self, seq: Sequence, count: int) -> None:
        """Name its first blocks, each by its tokens and all before. A collision spoils output."""
        hashes, size = seq.block_hashes, self.block_size
        tokens = array("I", seq.tokens[len(hashes) * size : count * size])
        data, step = tokens.tobytes(), size * tokens.itemsize
        name = hashes[-1] if hashes else blake2b(seq.request.cache_salt).digest()
        for at in range(0, len(data), step):
            name = blake2b(name + data[at : at + step]).digest()[:_HASH_BYTES]
            hashes.append(name)
