"""The sequences that hold a slot and blocks, and the plan that records each change to them."""

import bisect
from collections.abc import Iterator
from operator import attrgetter

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core.cache.manager import KVManager, Start
from vllm_rocm.core.sequence import Sequence
from vllm_rocm.plan import Admission, BeamStep, Plan, PromptSpan

_RANK = attrgetter("rank")


class Residents:
    def __init__(self, config: SchedulerConfig, num_blocks: int, tickets: Iterator[int]) -> None:
        slots = range(config.max_num_seqs)
        self.kv = KVManager(num_blocks, config.block_size, config.prefix_caching)
        self.running: list[Sequence] = []  # sorted by rank
        # A result names tickets. Those of sequences that have since left are simply not here.
        self.by_ticket: dict[int, Sequence] = {}
        self.free_slots = list(reversed(slots))
        self.plan = Plan(releases=list(slots))
        self.load_budget = 0  # bytes
        self._tickets = tickets
        self._chunks: dict[Sequence, int] = {}  # in this plan, of sequences that have siblings

    def take_plan(self) -> Plan:
        plan, self.plan, self._chunks = self.plan, Plan(), {}
        return plan

    def settled(self, seq: Sequence) -> int:
        """Its tokens whose KV is there before this plan runs, and so can be copied."""
        return seq.computed - self._chunks.get(seq, 0)

    def admit(self, seq: Sequence, start: Start) -> bool:
        if not self.kv.admit(seq, start):
            return False
        # Samples all name the one list, which never changes, so it goes to the ranks once.
        tokens = seq.tokens if seq.tokens is seq.request.prompt else seq.tokens[:]
        seq.begin()
        if (received := seq.family.received) is not None:
            seq.family.num_loaded = len(start.blocks)
            seq.num_shared = max(seq.num_shared, len(received))
            seq.computed = max(seq.computed, len(received) * self.kv.block_size)
        seq.slot, seq.ticket = self.free_slots.pop(), next(self._tickets)
        self.by_ticket[seq.ticket] = seq
        bisect.insort(self.running, seq, key=_RANK)
        prompt_len = len(seq.request.prompt)
        self.plan.admissions.append(
            Admission(seq.slot, tokens, prompt_len, seq.computed, seq.sampling)
        )
        self.plan.new_blocks.append((seq.slot, 0, seq.blocks[:]))
        if start.partial is not None:
            self._copy(start.partial, seq.blocks[len(start.blocks)])
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        held = len(seq.blocks)
        if not self.kv.grow(seq, length):
            return False
        self.plan.new_blocks.append((seq.slot, held, seq.blocks[held:]))
        return True

    def load(self, seq: Sequence) -> bool:
        """Put more of its received KV in the plan. Returns whether that was the last."""
        family = seq.family
        assert family.received is not None
        first, size = family.num_loaded, family.received[0].nbytes
        end = min(len(family.received), first + max(0, -(-self.load_budget // size)))
        if first < end:
            self.plan.block_loads.append((seq.blocks[first:end], family.received[first:end]))
            family.num_loaded, self.load_budget = end, self.load_budget - (end - first) * size
        if family.num_loaded >= len(family.received):
            family.received = None
        return family.received is None

    def decode(self, seq: Sequence, drafts: int) -> None:
        """`run` for one token past the prompt, which is nearly every call. Drafts may follow it."""
        assert seq.ticket is not None
        plan = self.plan
        if drafts:
            plan.drafting.append(len(plan.tickets))
        plan.tickets.append(seq.ticket)
        plan.slots.append(seq.slot)
        plan.num_new.append(1)
        plan.max_lens.append(seq.computed + 1)
        plan.samples.append(True)
        seq.computed += 1 + drafts
        seq.pending += 1 + drafts

    def run_beams(self, beams: list[Sequence], step: BeamStep) -> None:
        """Put the last token of each in the plan."""
        plan, count = self.plan, len(beams)
        for beam in beams:
            beam.computed = step.length
            beam.pending += 1
        plan.beams.append(step)
        plan.tickets += step.tickets
        plan.slots += step.slots
        plan.num_new += [1] * count
        plan.max_lens += [step.length] * count
        plan.samples += [True] * count

    def run(self, seq: Sequence, count: int) -> None:
        """Put its next `count` uncomputed tokens in the plan."""
        assert seq.ticket is not None
        plan, family = self.plan, seq.family
        if family.prompt_scores is not None:
            self._score_prompt(seq, count, len(family.prompt_scores))
        if len(family.members) > 1:
            self._chunks[seq] = count
        seq.computed += count
        samples = seq.computed == len(seq.tokens) + seq.pending
        seq.pending += samples
        plan.tickets.append(seq.ticket)
        plan.slots.append(seq.slot)
        plan.num_new.append(count)
        plan.max_lens.append(seq.computed)
        plan.samples.append(samples)
        if family.awaits_export and seq.computed >= len(seq.request.prompt) - 1:
            family.awaits_export = False
            if full := (len(seq.request.prompt) - 1) // self.kv.block_size:
                plan.block_reads[seq.ticket] = seq.blocks[:full]
        if count > 1:  # a decoded token is published when the next one arrives
            self.kv.publish(seq)

    def evict(self, seq: Sequence) -> None:
        """Queued steps may still write these blocks, but they run before the next owner's."""
        assert seq.ticket is not None
        del self.by_ticket[seq.ticket]
        del self.running[bisect.bisect_left(self.running, seq.rank, key=_RANK)]
        self._withdraw(seq)
        self.kv.release(seq)
        self.free_slots.append(seq.slot)
        self.plan.releases.append(seq.slot)
        seq.ticket, seq.computed, seq.pending = None, 0, 0

    def _withdraw(self, seq: Sequence) -> None:
        """Drop what this plan prepares for it, since the same plan may hand its blocks on."""
        plan = self.plan
        plan.admissions = [new for new in plan.admissions if new.slot != seq.slot]
        plan.new_blocks = [new for new in plan.new_blocks if new[0] != seq.slot]
        if plan.block_loads or plan.block_copies:
            own = set(seq.blocks)  # a block that is being filled has no other holder
            plan.block_loads = [load for load in plan.block_loads if own.isdisjoint(load[0])]
            plan.block_copies = {to: of for to, of in plan.block_copies.items() if to not in own}

    def _copy(self, source: int, target: int) -> None:
        copies = self.plan.block_copies
        copies[target] = copies.get(source, source)  # the source may itself await its content

    def _score_prompt(self, seq: Sequence, count: int, scored: int) -> None:
        assert seq.ticket is not None
        first, end = (
            max(seq.computed, scored),
            min(seq.computed + count, len(seq.request.prompt) - 1),
        )
        if first < end:
            alternatives = seq.request.prompt_logprobs or 0
            self.plan.prompt_spans.append(PromptSpan(seq.ticket, first, end, alternatives))
