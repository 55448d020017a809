"""Which blocks each sequence holds, and which it can take from the prefix cache."""

from array import array
from hashlib import blake2b

from vllm_rocm.engine.block_pool import BlockPool
from vllm_rocm.engine.sequence import Sequence


class KVManager:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.capacity = num_blocks * block_size  # in tokens
        self._prefix_caching = prefix_caching

    def cached_prefix(self, seq: Sequence) -> list[int]:
        blocks: list[int] = []
        if self._prefix_caching and seq.reads_prefix_cache:
            # The last token is always computed, because its logits are needed.
            for index in range((len(seq.tokens) - 1) // self.block_size):
                if (block := self.pool.lookup(self._hash(seq, index))) is None:
                    break
                blocks.append(block)
        return blocks

    def admit(self, seq: Sequence, prefix: list[int]) -> bool:
        """Reserve blocks for all of its tokens at once, so a half-done prompt never starves."""
        fresh = -(-len(seq.tokens) // self.block_size) - len(prefix)
        if fresh + sum(map(self.pool.is_free, prefix)) > self.pool.num_free:
            return False
        self.pool.share(prefix)
        seq.blocks = prefix + [self.pool.allocate() for _ in range(fresh)]
        seq.num_shared = seq.num_published = len(prefix)
        seq.computed = len(prefix) * self.block_size
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        fresh = -(-length // self.block_size) - len(seq.blocks)
        if fresh > self.pool.num_free:
            return False
        seq.blocks += [self.pool.allocate() for _ in range(fresh)]
        return True

    def publish(self, seq: Sequence) -> None:
        """Offer the blocks whose tokens are confirmed and whose KV is written or queued.

        Queued is enough: steps run in order, and a layer writes the whole batch's KV before any
        sequence reads it. So requests of one batch share a prefix too.
        """
        full = min(seq.computed, len(seq.tokens)) // self.block_size
        while self._prefix_caching and seq.num_published < full:
            self.pool.publish(seq.blocks[seq.num_published], self._hash(seq, seq.num_published))
            seq.num_published += 1

    def release(self, seq: Sequence) -> None:
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _hash(self, seq: Sequence, index: int) -> bytes:
        """Names a block's tokens and all before them. A collision would give wrong output."""
        hashes, size = seq.block_hashes, self.block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else blake2b(seq.request.cache_salt).digest()
            tokens = array("i", seq.tokens[len(hashes) * size : (len(hashes) + 1) * size])
            hashes.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return hashes[index]
