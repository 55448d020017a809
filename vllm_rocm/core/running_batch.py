"""The sequences that hold a slot and blocks, and the plan that records each change to them."""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core.adapter_turns import AdapterTurns
from vllm_rocm.core.cache.manager import KVManager, Prefix
from vllm_rocm.core.cache.states import Resumption
from vllm_rocm.core.sequence import Sequence
from vllm_rocm.plan import Admission, BeamStep, Plan, PromptSpan

_SORT_KEY = attrgetter("sort_key")


class RunningBatch:
    def __init__(self, config: SchedulerConfig, shape: PoolShape, tickets: Iterator[int]) -> None:
        slots = range(config.max_num_seqs)
        self.kv = KVManager(shape, config.prefix_caching)
        self.adapters = AdapterTurns(config.max_loras)
        self.running: list[Sequence] = []  # in the order of their sort keys
        # A result names tickets. Those of sequences that have since left are simply not here.
        self.by_ticket: dict[int, Sequence] = {}
        self.free_slots = list(reversed(slots))
        self.plan = Plan(releases=list(slots))
        self.load_budget = 0  # bytes of received KV that this plan may still copy to the device
        self._tickets = tickets
        self._forkable: dict[Sequence, int] = {}  # of those in this plan that have siblings

    def take_plan(self) -> Plan:
        plan, self.plan, self._forkable = self.plan, Plan(), {}
        if self.kv.states:  # last, so that snapshots take only the pages that nothing else needs
            seqs = map(self.by_ticket.__getitem__, plan.tickets)
            plan.snapshots = self.kv.states.take_snapshots(zip(seqs, plan.max_lens, strict=True))
        return plan

    def num_forkable(self, seq: Sequence) -> int:
        """Its tokens whose KV is there before this plan runs, and so can be copied."""
        return self._forkable.get(seq, seq.num_computed)

    def forked_prefix(self, parent: Sequence, length: int) -> Prefix | None:
        """With the parent's state, if that is exactly there before this plan runs."""
        prefix, states = self.kv.forked_prefix(parent, length), self.kv.states
        if prefix and states and length and self.num_forkable(parent) == length:
            return prefix._replace(state=Resumption(length, states.pages_of(parent.state)))
        return prefix

    def admit(self, seq: Sequence, prefix: Prefix, chunk: int = 1) -> bool:
        """Its windows must find room for steps of `chunk` tokens."""
        if not self.kv.admit(seq, prefix, chunk):
            return False
        # Samples all name the one list, which never changes, so it goes to the ranks once.
        tokens = seq.tokens if seq.tokens is seq.request.prompt else seq.tokens[:]
        seq.copy_on_admission()
        if (received := seq.group.received_kv) is not None:
            seq.group.num_loaded_blocks = prefix.length // self.kv.block_size
            seq.num_borrowed_blocks = max(seq.num_borrowed_blocks, len(received))
            seq.num_computed = max(seq.num_computed, len(received) * self.kv.block_size)
        seq.slot, seq.ticket = self.free_slots.pop(), next(self._tickets)
        self.by_ticket[seq.ticket] = seq
        bisect.insort(self.running, seq, key=_SORT_KEY)
        prompt_len, rotary_len = len(seq.request.prompt), len(tokens) if seq.is_rescaled else 0
        new = Admission(seq.slot, tokens, prompt_len, seq.num_computed, seq.sampling, rotary_len)
        for image in seq.request.images:
            new.images.append(image if image.end > new.computed else replace(image, pixels=None))
        if adapter := seq.request.adapter:
            new.adapter = self.adapters.take(adapter, self.plan)
        self.plan.admissions.append(new)
        if self.kv.states and prefix.state:
            new.state_pages, new.shared = self.kv.states.pages_of(seq.state), prefix.length
            if prefix.state.length:
                self._copy_pages(prefix.state.pages, new.state_pages)
        if prefix.length >= prompt_len:  # the hit has the prompt's last block, perhaps only queued
            self._forkable[seq] = 0
        self._note_pages(seq, [first for _, first, _ in self.kv.held(seq)])
        if prefix.partial_blocks is not None:
            own = [blocks[prefix.length // self.kv.block_size] for blocks in seq.blocks]
            self._copy_pages(self.kv.pages_of(prefix.partial_blocks), self.kv.pages_of(own))
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        if self.kv.window_pages:
            self.kv.slide(seq)
        before = list(map(len, seq.blocks))
        if not self.kv.grow(seq, length):
            return False
        self._note_pages(seq, before)
        return True

    def slide_windows(self) -> None:
        """Before anything is planned, so that all can take what a prompt's last chunk has left."""
        for seq in self.running if self.kv.window_pages else ():
            if seq.group.search or seq.num_computed - seq.slid_to >= self.kv.block_size:
                self.kv.slide(seq)

    def grow_windows(self, seq: Sequence, count: int) -> int:
        """For as many of its next `count` tokens as the free pages allow. Returns their number."""
        if self.kv.window_pages:
            count = min(count, self.kv.reach(seq) - seq.num_computed)
            self.grow(seq, seq.num_computed + count)
        return count

    def load_received_kv(self, seq: Sequence) -> bool:
        """Put more of its received KV in the plan. Returns whether that was the last."""
        group, received = seq.group, seq.group.received_kv
        assert received is not None
        first, block_bytes = group.num_loaded_blocks, received[0].nbytes
        affordable = max(0, -(-self.load_budget // block_bytes))  # rounded up, or none might fit
        if first < (end := min(len(received), first + affordable)):
            self.plan.block_loads.append((seq.blocks[0][first:end], received[first:end]))
            group.num_loaded_blocks = end
            self.load_budget -= (end - first) * block_bytes
        if group.num_loaded_blocks >= len(received):
            group.received_kv = None
        return group.received_kv is None

    def add_decode(self, seq: Sequence, num_drafts: int) -> int:
        """A quick `add_chunk` for one generated token and its drafts. Returns their number."""
        assert seq.ticket is not None
        plan = self.plan
        if num_drafts:
            plan.drafting.append(len(plan.tickets))
        plan.tickets.append(seq.ticket)
        plan.slots.append(seq.slot)
        plan.num_new.append(1)
        plan.max_lens.append(seq.num_computed + 1)
        plan.samples.append(True)
        count = 1 + num_drafts
        seq.num_computed += count
        seq.num_pending += count
        return count

    def add_beams(self, beams: list[Sequence], step: BeamStep) -> None:
        """Put the last token of each in the plan."""
        plan, count = self.plan, len(beams)
        for beam in beams:
            beam.num_computed = step.length
            beam.num_pending += 1
        plan.beams.append(step)
        plan.tickets += step.tickets
        plan.slots += step.slots
        plan.num_new += [1] * count
        plan.max_lens += [step.length] * count
        plan.samples += [True] * count

    def add_chunk(self, seq: Sequence, count: int) -> None:
        """Put its next `count` uncomputed tokens in the plan."""
        assert seq.ticket is not None
        plan, group = self.plan, seq.group
        if group.prompt_scores is not None:
            self._score_prompt(seq, count, len(group.prompt_scores))
        if len(group.seqs) > 1:
            self._forkable.setdefault(seq, seq.num_computed)
        seq.num_computed += count
        will_sample = seq.num_computed == len(seq.tokens) + seq.num_pending
        seq.num_pending += will_sample
        plan.tickets.append(seq.ticket)
        plan.slots.append(seq.slot)
        plan.num_new.append(count)
        plan.max_lens.append(seq.num_computed)
        plan.samples.append(will_sample)
        if group.awaits_export and seq.num_computed >= len(seq.request.prompt) - 1:
            group.awaits_export = False
            if num_full := (len(seq.request.prompt) - 1) // self.kv.block_size:
                plan.block_reads[seq.ticket] = seq.blocks[0][:num_full]
        if count > 1:  # a decoded token is published when the next one arrives
            self.kv.publish(seq)

    def evict(self, seq: Sequence) -> None:
        """Queued steps may still write these blocks, but they run before the next owner's."""
        assert seq.ticket is not None
        del self.by_ticket[seq.ticket]
        del self.running[bisect.bisect_left(self.running, seq.sort_key, key=_SORT_KEY)]
        self._withdraw(seq)
        self.kv.release(seq)
        if adapter := seq.request.adapter:
            self.adapters.release(adapter)
        self.free_slots.append(seq.slot)
        self.plan.releases.append(seq.slot)
        seq.ticket, seq.num_computed, seq.num_pending = None, 0, 0

    def _withdraw(self, seq: Sequence) -> None:
        """Drop what this plan prepares for it, since the same plan may hand its blocks on."""
        plan = self.plan
        plan.admissions = [new for new in plan.admissions if new.slot != seq.slot]
        plan.new_pages = [new for new in plan.new_pages if new[0] != seq.slot]
        if plan.block_loads or plan.page_copies:
            freed = self.kv.pages_held(seq)  # a block that is being filled has no other holder
            plan.block_loads = [load for load in plan.block_loads if freed.isdisjoint(load[0])]
            plan.page_copies = {
                target: source for target, source in plan.page_copies.items() if target not in freed
            }

    def _note_pages(self, seq: Sequence, firsts: list[int]) -> None:
        """Those of each group's blocks from that index on."""
        table = 0
        for group, blocks, first in zip(self.kv.groups, seq.blocks, firsts, strict=True):
            if new := blocks[first:]:
                tables = enumerate(self.kv.pool.tables_of(new, group.pages), table)
                self.plan.new_pages += [(seq.slot, at, first, pages) for at, pages in tables]
            table += group.pages

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        copies = self.plan.page_copies
        for source, target in zip(sources, targets, strict=True):
            copies[target] = copies.get(source, source)  # the source may itself await its content

    def _score_prompt(self, seq: Sequence, count: int, num_scored: int) -> None:
        assert seq.ticket is not None
        first = max(seq.num_computed, num_scored)
        end = min(seq.num_computed + count, len(seq.request.prompt) - 1)
        if first < end:
            alternatives = seq.request.prompt_logprobs or 0
            self.plan.prompt_spans.append(PromptSpan(seq.ticket, first, end, alternatives))
