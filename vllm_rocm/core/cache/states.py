"""The states of recurrent layers: one for each running sequence, and snapshots to resume from.

A state sums up all tokens so far, and cannot go back. So a snapshot serves only at its own length,
which is the end of a block. It lies in the prefix cache under that block's hash. Where
running sequences share KV, they hold the snapshot too, or a full pool would evict it at once.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.core.cache.pool import PagePool
from vllm_rocm.core.sequence import NEVER, Sequence
from vllm_rocm.plan import Snapshot

_TAG = b"state"
_PROMPT_STRIDE, _OUTPUT_STRIDE = 8192, 256  # between snapshots; multiples of every block size
# Chat templates end a prompt with the start of a thought, which the next turn leaves out.
_UNSURE_TOKENS = 4
_HELD_SHARE = 1 / 8  # of the pool. Prompts that each part elsewhere must not halve the batch.


class Resumption(NamedTuple):
    length: int
    pages: list[int]  # to copy. At length 0 there are none, since kernels start from zeros there.
    snapshot: int = 0  # the block that has them, unless they are a parent's
    later_is_due: bool = False  # a running sequence is about to take a later snapshot


class States:
    def __init__(self, pool: PagePool, shape: PoolShape, prefix_caching: bool) -> None:
        self._pool, self._pages, self._prefix_caching = pool, shape.state_pages, prefix_caching
        self._block_size = shape.groups[0].block_size
        self._due: set[bytes] = set()  # keys that running sequences will reach in known tokens
        self._holders: Counter[int] = Counter()  # of each held snapshot
        self._most_held = max(1, int(_HELD_SHARE * shape.num_pages) // self._pages)

    def pages_of(self, block: int) -> list[int]:
        return [page for (page,) in self._pool.tables_of([block], self._pages)]

    def latest(self, seq: Sequence, length: int) -> Resumption:
        """Within so many of its tokens."""
        is_due, size = False, self._block_size
        if self._prefix_caching and seq.group.reads_prefix_cache:
            seq.hash_blocks(length // size, size)
            for count in range(length // size, 0, -1):
                key = seq.block_hashes[count - 1] + _TAG
                if (block := self._pool.lookup(key)) is not None:
                    return Resumption(count * size, self.pages_of(block), block, is_due)
                is_due |= key in self._due
        return Resumption(0, [], 0, is_due)

    def admit(
        self, seq: Sequence, start: Resumption | None, shared: list[int], free_pages: int
    ) -> bool:
        """`shared` are its blocks of KV. Where those outrun the snapshot, it takes a new one."""
        assert start is not None
        size, holds = self._block_size, self._prefix_caching and not seq.group.search

        def is_in_use(length: int) -> bool:
            return holds and length > 0 and not self._pool.count_free([shared[length // size - 1]])

        parting = len(shared) * size
        has_room = len(self._holders) < self._most_held
        may_hold = start.snapshot and (has_room or start.snapshot in self._holders)
        held = [start.snapshot] if may_hold and is_in_use(start.length) else []
        reserves = has_room and parting > start.length and is_in_use(parting)
        if (1 + reserves + self._pool.count_free(held)) * self._pages > free_pages:
            return False
        self._pool.share(held, self._pages)
        seq.held_snapshots, seq.reserved_at = held, parting * reserves
        if self._prefix_caching:
            self._refresh(seq, start.length)
            end, length = self._prompt_end(seq), len(seq.tokens)
            stops = {parting, end}
            stops.update(range(_PROMPT_STRIDE, end, _PROMPT_STRIDE))
            seq.stops = sorted(stop for stop in stops if stop > start.length)
            self._due.update(self._key(seq, stop) for stop in seq.stops)
            rolling = length + _OUTPUT_STRIDE - (length - end) % _OUTPUT_STRIDE
            seq.stops.append(NEVER if seq.group.search else rolling)
        return True

    def allocate(self, seq: Sequence) -> None:
        seq.state, *reserved = self._pool.allocate(1 + bool(seq.reserved_at), self._pages)
        seq.held_snapshots += reserved
        self._holders.update(seq.held_snapshots)

    def take_snapshots(self, planned: Iterable[tuple[Sequence, int]]) -> list[Snapshot]:
        """For a plan that takes these sequences to these lengths, as far as pages are free."""
        snapshots, taken = [], []
        for seq, end in planned:
            while seq.stops[0] <= end:
                length = seq.stops.pop(0)
                seq.stops = seq.stops or [length + _OUTPUT_STRIDE]
                if length <= len(seq.tokens):
                    self._due.discard(key := self._key(seq, length))
                    if length != seq.reserved_at and self._pool.lookup(key) is not None:
                        continue
                if length == seq.reserved_at:
                    self._pool.share([block := seq.held_snapshots[-1]], self._pages)
                elif self._pool.num_free >= self._pages:
                    (block,) = self._pool.allocate(1, self._pages)
                else:
                    continue
                snapshots.append(Snapshot(seq.slot, length, self.pages_of(block)))
                taken.append((seq, length, block))
        for seq, length, block in taken:  # only now, or one could evict another
            seq.snapshot = length, block
            self.confirm(seq)
        return snapshots

    def confirm(self, seq: Sequence) -> None:
        """Publish its snapshot, if the host has by now seen all the tokens in it."""
        if seq.snapshot is None or seq.snapshot[0] > len(seq.tokens):
            return
        (length, block), seq.snapshot = seq.snapshot, None
        self._pool.publish(block, self._key(seq, length))
        # A conversation's next turn outruns its snapshot by the last answer, which nobody shares.
        resumed_at, *_ = seq.likely_hits
        is_near = resumed_at > max(0, length - _OUTPUT_STRIDE) and length < self._prompt_end(seq)
        self._pool.release([block], self._pages, unlikely=is_near)
        if length - _OUTPUT_STRIDE > self._prompt_end(seq):
            self._refresh(seq, length - _OUTPUT_STRIDE, unlikely=True)

    def forget(self, seq: Sequence) -> None:
        found = (self._pool.lookup(each + _TAG) for each in seq.block_hashes)
        self._pool.forget([*filter(None, found)])

    def release(self, seq: Sequence) -> None:
        self._pool.release([seq.state, *seq.held_snapshots, *(seq.snapshot or ())[1:]], self._pages)
        self._holders -= Counter(seq.held_snapshots)
        if self._prefix_caching:
            self._due.difference_update(self._key(seq, stop) for stop in seq.stops[:-1])
            self._refresh(seq, seq.stops[-1] - _OUTPUT_STRIDE)
            self._refresh(seq, self._prompt_end(seq))
        seq.stops, seq.snapshot = [NEVER], None

    def _prompt_end(self, seq: Sequence) -> int:
        sure = max(0, len(seq.request.prompt) - _UNSURE_TOKENS)
        return sure - sure % self._block_size

    def _key(self, seq: Sequence, length: int) -> bytes:
        count = length // self._block_size
        seq.hash_blocks(count, self._block_size)
        return seq.block_hashes[count - 1] + _TAG

    def _refresh(self, seq: Sequence, length: int, *, unlikely: bool = False) -> None:
        """Make its snapshot at that length, if there is one, the last to be evicted."""
        is_key = 0 < length <= len(seq.tokens) and not length % self._block_size
        if is_key and (block := self._pool.lookup(self._key(seq, length))) is not None:
            self._pool.share([block], self._pages)
            self._pool.release([block], self._pages, unlikely=unlikely)
