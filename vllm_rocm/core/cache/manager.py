"""Which blocks each sequence holds, and which it can take from the prefix cache or a sibling.

A sequence has a list of blocks for each group. A window's list keeps its length as it slides, with
`GONE` for the blocks behind it.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from vllm_rocm.cache_layout import CacheGroup, PoolShape
from vllm_rocm.core.cache.pool import PagePool
from vllm_rocm.core.cache.states import Resumption, States
from vllm_rocm.core.sequence import HASH_RUN_TOKENS, Sequence

GONE = -1


class Prefix(NamedTuple):
    """The leading tokens of a sequence whose KV exists already."""

    blocks: list[list[int]]  # full ones, to share
    length: int
    # Those that have the rest. The next token goes there, so they are copied.
    partial_blocks: list[int] | None = None
    num_borrowed_blocks: int = 0  # those that came from the prefix cache or another server
    length_seen_before: int = 0  # so far the cache has the tokens, if not their windows
    state: Resumption | None = None  # of recurrent layers

    @property
    def computed(self) -> int:
        return self.length if self.state is None else self.state.length


class KVManager:
    def __init__(self, shape: PoolShape, prefix_caching: bool) -> None:
        self.pool, self.groups = PagePool(shape.num_pages), shape.groups
        self.block_size = shape.groups[0].block_size
        self.window_pages = sum(group.pages for group in self.groups if group.window)  # of a block
        self._prefix_caching, self.state_pages = prefix_caching, shape.state_pages
        self.states = States(self.pool, shape, prefix_caching) if shape.state_pages else None
        # All groups go by one chain of hashes. In the pool's keys, these endings tell them apart.
        self._tags = [bytes(index) for index in range(len(self.groups))]

    def cached_prefix(self, seq: Sequence) -> Prefix:
        if not (self._prefix_caching and seq.group.reads_prefix_cache):
            return Prefix([[] for _ in self.groups], 0)
        # The last token is always computed, because its logits are needed. So are those of a
        # prompt that is yet to be scored.
        scores, num_usable = seq.group.prompt_scores, len(seq.tokens) - 1
        if scores is not None and len(scores) < len(seq.request.prompt) - 1:
            num_usable = len(scores)
        if self.window_pages:
            num_usable = _oldest_needed(seq, num_usable)
        end, size, seen = num_usable // self.block_size, self.block_size, 0
        runs: list[tuple[int, list[int]]] = []
        while len(runs) < len(self.groups):  # back to where every group has all that it reads
            index = len(runs)
            first = self.groups[index].first_block(end * size)
            runs.append((first, run := self._cached_run(seq, index, first, end)))
            if not self.groups[index].window:
                end = seen = len(run)
            elif first + len(run) < end:
                end, runs = first + len(run), [] if self.groups[0].window else runs[:1]
        blocks = [[GONE] * first + run[: end - first] for first, run in runs]
        return Prefix(blocks, end * size, None, end, seen * size)

    def forked_prefix(self, parent: Sequence, length: int) -> Prefix | None:
        """None if the parent's windows have slid past what the token after it reads."""
        (num_full, rest), shared = divmod(length, self.block_size), []
        for group, blocks in zip(self.groups, parent.blocks, strict=True):
            first = group.first_block(_oldest_needed(parent, length))
            if first < group.first_block(parent.slid_to):
                return None
            shared.append([GONE] * first + blocks[first:num_full])
        partial = [blocks[num_full] for blocks in parent.blocks] if rest else None
        # A NaN is retried if blocks were borrowed. On that retry, none count as borrowed.
        num_borrowed = parent.num_borrowed_blocks if parent.group.reads_prefix_cache else 0
        return Prefix(shared, length, partial, num_borrowed)

    def with_state(self, seq: Sequence, prefix: Prefix) -> Prefix:
        """Unless it has a parent's, the latest snapshot within it."""
        if self.states is None or prefix.state is not None:
            return prefix
        state = self.states.latest(seq, prefix.length)
        borrowed = max(prefix.num_borrowed_blocks, state.length // self.block_size)
        return prefix._replace(state=state, num_borrowed_blocks=borrowed)

    def admit(self, seq: Sequence, prefix: Prefix, chunk: int) -> bool:
        """Reserve blocks for all of its tokens at once, so a half-done prompt never starves.

        A window takes only those of its next token. But it must find room for steps of `chunk`.
        """
        length, slid_to = len(seq.tokens), _oldest_needed(seq, prefix.length)
        held = [
            blocks[group.first_block(slid_to) :]
            for group, blocks in zip(self.groups, prefix.blocks, strict=True)
        ]
        wanted = 0
        for group, shared in zip(self.groups, held, strict=True):
            rest = -(-length // self.block_size) - group.first_block(slid_to)
            most = min(rest, group.most_blocks(length, chunk + prefix.length - slid_to))
            wanted += group.pages * (most - len(shared) + self.pool.count_free(shared))
        states, left = self.states, self.pool.num_free - wanted
        if left < 0 or (states and not states.admit(seq, prefix.state, prefix.blocks[0], left)):
            return False
        for group, shared in zip(self.groups, held, strict=True):
            self.pool.share(shared, group.pages)
        if states:  # only now, or it could evict the blocks that it shares
            states.allocate(seq)
        seq.blocks = []
        for group, blocks in zip(self.groups, prefix.blocks, strict=True):
            count = 1 if group.window else -(-length // self.block_size) - len(blocks)
            seq.blocks.append(blocks + self.pool.allocate(count, group.pages))
        seq.num_borrowed_blocks = prefix.num_borrowed_blocks
        seq.num_published_blocks = prefix.length // self.block_size
        seq.num_computed, seq.slid_to = prefix.computed, slid_to
        prompt_len = len(seq.request.prompt)
        seq.likely_hits = prefix.computed, prefix.length_seen_before, prompt_len - 1, prompt_len
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        count = -(-length // self.block_size)
        short = [(g, b) for g, b in zip(self.groups, seq.blocks, strict=True) if len(b) < count]
        if sum(group.pages * (count - len(blocks)) for group, blocks in short) > self.pool.num_free:
            return False
        for group, blocks in short:
            blocks += self.pool.allocate(count - len(blocks), group.pages)
        return True

    def reach(self, seq: Sequence) -> int:
        """The length up to which the free pages could take its windows."""
        return (len(seq.blocks[-1]) + self.pool.num_free // self.window_pages) * self.block_size

    def slide(self, seq: Sequence) -> None:
        """Give up what no token that is yet to be computed reads. Drafts count as rejected."""
        position = _oldest_needed(seq, min(seq.num_computed, len(seq.tokens) - 1))
        for group, blocks in zip(self.groups, seq.blocks, strict=True):
            first, end = group.first_block(seq.slid_to), group.first_block(position)
            if first < end:
                self._release_behind(seq, group, blocks, range(first, end))
                blocks[first:end] = [GONE] * (end - first)
        seq.slid_to = position

    def held(self, seq: Sequence) -> Iterator[tuple[CacheGroup, int, list[int]]]:
        """For each group, the index of its first block, and the blocks from there on."""
        for group, blocks in zip(self.groups, seq.blocks, strict=True):
            yield group, (first := group.first_block(seq.slid_to)), blocks[first:]

    def pages_held(self, seq: Sequence) -> set[int]:
        tables = (self.pool.tables_of(blocks, group.pages) for group, _, blocks in self.held(seq))
        state = self.states.pages_of(seq.state) if self.states else ()
        return {page for each in tables for table in each for page in table}.union(state)

    def pages_of(self, blocks: list[int]) -> list[int]:
        """Of one block of each group: a page for each table."""
        pairs = zip(self.groups, blocks, strict=True)
        return [page for g, block in pairs for (page,) in self.pool.tables_of([block], g.pages)]

    def num_common_blocks(self, beams: list[Sequence]) -> int:
        """How many leading full blocks they all hold. They fork alike in every group."""
        count, ours = len(beams[0].tokens) // self.block_size, beams[0].blocks[0]
        of_prompt = (len(beams[0].request.prompt) - 1) // self.block_size  # some may be gone
        while count > of_prompt and any(
            beam.blocks[0][count - 1] != ours[count - 1] for beam in beams
        ):
            count -= 1
        return count

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> int:
        """Trade each beam's full blocks for its parent's. Returns how many they had in common."""
        first, num_full = self.num_common_blocks(beams), len(beams[0].tokens) // self.block_size
        for index, group in enumerate(self.groups):
            taken = [parent.blocks[index][first:num_full] for parent in parents[: len(beams)]]
            for blocks in taken:
                self.pool.share(blocks, group.pages)
            for beam, blocks in zip(beams, taken, strict=False):
                self.pool.release(beam.blocks[index][first:num_full], group.pages)
                beam.blocks[index][first:num_full] = blocks
                del beam.block_hashes[first:]
        return first

    def publish(self, seq: Sequence) -> None:
        """Offer the blocks whose tokens are confirmed and whose KV is written or queued.

        Queued is enough: steps run in order, and a layer writes the whole batch's KV before any
        sequence reads it. So requests of one batch share a prefix too.
        """
        num_full = min(seq.num_computed, len(seq.tokens)) // self.block_size
        if seq.num_published_blocks < num_full and self._prefix_caching:
            seq.hash_blocks(num_full, self.block_size)
            for blocks, tag in zip(seq.blocks, self._tags, strict=True):
                for index in range(seq.num_published_blocks, num_full):
                    if blocks[index] != GONE:
                        self.pool.publish(blocks[index], seq.block_hashes[index] + tag)
            seq.num_published_blocks = num_full
            if self.states:
                self.states.confirm(seq)

    def forget(self, seq: Sequence) -> None:
        """Take its blocks out of the prefix cache, those that its windows have left too."""
        for (_, first, blocks), tag in zip(self.held(seq), self._tags, strict=True):
            left = (self.pool.lookup(each + tag) for each in seq.block_hashes[:first])
            self.pool.forget([*filter(None, left), *blocks])
        if self.states:
            self.states.forget(seq)

    def release(self, seq: Sequence) -> None:
        # Without the blocks of the full group, snapshots and windows would be of no use.
        if self.states:
            self.states.release(seq)
        for group, _, blocks in reversed(list(self.held(seq))):
            self.pool.release(blocks, group.pages)
        seq.blocks = []

    def _release_behind(
        self, seq: Sequence, group: CacheGroup, blocks: list[int], indices: range
    ) -> None:
        """A hit needs the window before it, and most hits end in a few places."""
        ends = (hit // self.block_size for hit in seq.likely_hits)
        wanted = [range(group.first_block(end * self.block_size), end) for end in ends]
        if self.groups[0].window:  # no full group could tell us later where a hit was missed
            wanted = [indices]
        for is_wanted, run in groupby(indices, lambda at: any(at in each for each in wanted)):
            self.pool.release([blocks[at] for at in run], group.pages, unlikely=not is_wanted)

    def _cached_run(self, seq: Sequence, group: int, first: int, end: int) -> list[int]:
        """A group's blocks from `first` on, up to the first miss."""
        tag, run, stop = self._tags[group], HASH_RUN_TOKENS // self.block_size, first
        blocks: list[int] = []
        while first + len(blocks) == stop < end:  # a run at a time, since a miss ends the search
            start, stop = stop, min(stop - stop % run + run, end)
            seq.hash_blocks(stop, self.block_size)
            blocks += self.pool.leading([each + tag for each in seq.block_hashes[start:stop]])
        return blocks


def _oldest_needed(seq: Sequence, position: int) -> int:
    """The first token whose window it keeps. A beam can be forked anywhere after its prompt."""
    return min(position, len(seq.request.prompt) - 1) if seq.group.search else position
