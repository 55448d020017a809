"""Which blocks each sequence holds, and which it can take from the prefix cache or a sibling."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

from vllm_rocm.core.cache.pool import BlockPool
from vllm_rocm.core.sequence import Sequence

_HASH_BYTES = 16


class Prefix(NamedTuple):
    """The leading tokens of a sequence whose KV exists already."""

    blocks: list[int]  # full ones, to share
    length: int
    partial_block: int | None = None  # has the rest. The next token goes there, so it is copied.
    num_borrowed_blocks: int = 0  # those that came from the prefix cache or another server


class KVManager:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching

    def cached_prefix(self, seq: Sequence) -> Prefix:
        blocks: list[int] = []
        if self._prefix_caching and seq.group.reads_prefix_cache:
            # The last token is always computed, because its logits are needed. So are those of a
            # prompt that is yet to be scored.
            scores, num_usable = seq.group.prompt_scores, len(seq.tokens) - 1
            if scores is not None and len(scores) < len(seq.request.prompt) - 1:
                num_usable = len(scores)
            hashes, num_full = seq.block_hashes, num_usable // self.block_size
            for index in range(num_full):
                if index == len(hashes):  # in growing runs, since the first miss ends the search
                    self._hash_blocks(seq, min(2 * index + 1, num_full))
                if (block := self.pool.lookup(hashes[index])) is None:
                    break
                blocks.append(block)
        return Prefix(blocks, len(blocks) * self.block_size, num_borrowed_blocks=len(blocks))

    def forked_prefix(self, parent: Sequence, length: int) -> Prefix:
        num_full, rest = divmod(length, self.block_size)
        partial_block = parent.blocks[num_full] if rest else None
        # A NaN is retried if blocks were borrowed. On that retry, none count as borrowed.
        num_borrowed = parent.num_borrowed_blocks if parent.group.reads_prefix_cache else 0
        return Prefix(parent.blocks[:num_full], length, partial_block, num_borrowed)

    def admit(self, seq: Sequence, prefix: Prefix) -> bool:
        """Reserve blocks for all of its tokens at once, so a half-done prompt never starves."""
        num_new = -(-len(seq.tokens) // self.block_size) - len(prefix.blocks)
        if num_new + self.pool.count_free(prefix.blocks) > self.pool.num_free:
            return False
        self.pool.share(prefix.blocks)
        seq.blocks = prefix.blocks + self.pool.allocate(num_new)
        seq.num_borrowed_blocks = prefix.num_borrowed_blocks
        seq.num_published_blocks = len(prefix.blocks)
        seq.num_computed = prefix.length
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        num_new = -(-length // self.block_size) - len(seq.blocks)
        if num_new > self.pool.num_free:
            return False
        seq.blocks += self.pool.allocate(num_new)
        return True

    def num_common_blocks(self, beams: list[Sequence]) -> int:
        """How many leading full blocks they all hold."""
        count = len(beams[0].tokens) // self.block_size
        while count and any(b.blocks[count - 1] != beams[0].blocks[count - 1] for b in beams):
            count -= 1
        return count

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> int:
        """Trade each beam's full blocks for its parent's. Returns how many they had in common."""
        first, num_full = self.num_common_blocks(beams), len(beams[0].tokens) // self.block_size
        taken = [parent.blocks[first:num_full] for parent in parents[: len(beams)]]
        for blocks in taken:
            self.pool.share(blocks)
        for beam, blocks in zip(beams, taken, strict=False):
            self.pool.release(beam.blocks[first:num_full])
            beam.blocks[first:num_full] = blocks
            del beam.block_hashes[first:]
        return first

    def publish(self, seq: Sequence) -> None:
        """Offer the blocks whose tokens are confirmed and whose KV is written or queued.

        Queued is enough: steps run in order, and a layer writes the whole batch's KV before any
        sequence reads it. So requests of one batch share a prefix too.
        """
        num_full = min(seq.num_computed, len(seq.tokens)) // self.block_size
        if seq.num_published_blocks < num_full and self._prefix_caching:
            self._hash_blocks(seq, num_full)
            for index in range(seq.num_published_blocks, num_full):
                self.pool.publish(seq.blocks[index], seq.block_hashes[index])
            seq.num_published_blocks = num_full

    def release(self, seq: Sequence) -> None:
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _hash_blocks(self, seq: Sequence, count: int) -> None:
        """Hash its first blocks, each by its tokens and all before. A collision spoils output."""
        hashes, size = seq.block_hashes, self.block_size
        tokens = array("I", seq.tokens[len(hashes) * size : count * size])
        data, step = tokens.tobytes(), size * tokens.itemsize
        block_hash = hashes[-1] if hashes else blake2b(seq.request.cache_salt).digest()
        for at in range(0, len(data), step):
            block_hash = blake2b(block_hash + data[at : at + step]).digest()[:_HASH_BYTES]
            hashes.append(block_hash)
