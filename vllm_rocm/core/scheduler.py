"""Spends one token budget a step. It is deterministic and does no I/O."""

import heapq
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core import beam_forks
from vllm_rocm.core.adapter_turns import Waiting
from vllm_rocm.core.cache.manager import KVManager, Prefix
from vllm_rocm.core.drafting import worth_of_a_draft
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.core.running_batch import RunningBatch
from vllm_rocm.core.sequence import Request, Sequence, SequenceGroup, Update
from vllm_rocm.plan import BlockData, Plan, TokenMasks

NOT_FINITE = (
    "The logits are not finite, or the request's rules leave no token. "
    "If the model overflows in float16, try bfloat16. "
    'If its keys or values overflow a narrower KV cache, try kv_cache_dtype="auto".'
)

_LOADED_BYTES_A_STEP = 2**25  # of received KV; copying more would hold up the running requests
_LEAST_CHUNK = 256  # a prompt waits until its windows have room for steps of so many tokens


class Scheduler:
    def __init__(self, config: SchedulerConfig, shape: PoolShape) -> None:
        self.config = config
        self.updates: list[Update] = []  # since the last `take_updates`
        self.num_preemptions = 0
        self.prefix_cache_queries = 0  # in tokens, like the hits
        self.prefix_cache_hits = 0
        self.prompt_tokens_computed = 0  # neither cached nor received
        self.draft_worth = worth_of_a_draft(config.speculation) if config.speculation else 0
        self._num_drafts = config.speculation.num_speculative_tokens if config.speculation else 0
        self.num_elsewhere = 0  # requests that are yet to be added
        self._shape = shape
        self._unfinished: dict[str, SequenceGroup] = {}
        self._num_with_grammar = self._latest_arrival = 0
        self._ran_out_of_blocks = False  # in this step
        self._serial = itertools.count()  # numbers both arrivals and tickets
        self.restart()

    def restart(self) -> None:
        """Recompute everything: for when queued steps are lost, or cached KV is unwanted.

        It trusts nothing but the sequences' tokens, since a step may have been cut off anywhere.
        """
        self.batch = RunningBatch(self.config, self._shape, self._serial)
        # A heap, in which aborted sequences linger. One beam stands for its whole search.
        self._waiting: list[Waiting] = []
        for group in self._unfinished.values():
            for seq in group.seqs.values():
                seq.ticket, seq.num_computed, seq.num_pending, seq.blocks = None, 0, 0, []
                seq.snapshot = None
            self._enqueue(group)

    @property
    def kv(self) -> KVManager:
        return self.batch.kv

    @property
    def running(self) -> list[Sequence]:
        return self.batch.running

    @property
    def num_running(self) -> int:
        """In requests, like `num_waiting`."""
        return len({seq.group for seq in self.running})

    @property
    def num_waiting(self) -> int:
        return len(self._unfinished) - self.num_running + self.num_elsewhere

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request, received_kv: BlockData | None = None) -> None:
        group = self._unfinished[request.request_id] = SequenceGroup(request, next(self._serial))
        group.received_kv, self._latest_arrival = received_kv, group.arrival
        self._num_with_grammar += request.grammar is not None
        self._enqueue(group)

    def refuse(self, request: Request, error: str) -> None:
        for seq in SequenceGroup(request, 0).seqs.values():
            self.end_in_error(seq, error)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """With `index`, only that sample."""
        if (group := self._unfinished.get(request_id)) is None:
            return
        for each in list(group.seqs) if index is None else [index]:
            if (seq := group.seqs.pop(each, None)) and seq.ticket is not None:
                self.batch.evict(seq)
            if seq and seq.request.images:  # the heap may keep it, and so its group, for long
                seq.request = replace(seq.request, images=())
                group.request = group.request if group.seqs else seq.request
        if not group.seqs:
            del self._unfinished[request_id]
            group.received_kv = None
            self._num_with_grammar -= group.request.grammar is not None
        if not self._unfinished:
            self._waiting.clear()
            self.batch.adapters.set_aside.clear()

    def preempt(self, seq: Sequence) -> None:
        """Sampling is stateless, so a token that is still on its way can be made again."""
        group = seq.group
        group.num_preemptions += 1
        self.num_preemptions += 1
        if group.search is None:
            self.batch.evict(seq)
            heapq.heappush(self._waiting, (seq.sort_key, seq))
            return
        beams = [beam for beam in group.seqs.values() if beam.ticket is not None]
        held = set().union(*map(self.kv.pages_held, beams))
        more = group.search.width * sum(each.pages for each in self.kv.groups)
        more += (group.search.width - len(beams)) * self.kv.state_pages
        group.pages_wanted = min(len(held) + more, self._shape.num_pages)
        for beam in beams:
            self.batch.evict(beam)
        self._enqueue(group)

    def finish_search(self, group: SequenceGroup) -> None:
        assert group.search is not None
        request_id = group.request.request_id
        if not group.search.finished:
            self.end_in_error(next(iter(group.seqs.values())), NOT_FINITE)
        for index, (tokens, scores, reason) in enumerate(group.search.results()):
            self.updates.append(Update(request_id, index, tokens, scores, group, reason))
        self.abort(request_id)

    def end_in_error(self, seq: Sequence, error: str) -> None:
        """One beam takes its whole search with it."""
        request_id, index = seq.request.request_id, None if seq.group.search else seq.index
        self.updates.append(Update(request_id, index or 0, [], None, seq.group, "error", error))
        self.abort(request_id, index)

    def take_updates(self) -> list[Update]:
        updates, self.updates = self.updates, []
        return updates

    def schedule(self, now: float = 0.0) -> Plan | None:
        """The next step, or None if nothing can run until a result arrives."""
        self.batch.load_budget, self._ran_out_of_blocks = _LOADED_BYTES_A_STEP, False
        self.batch.slide_windows()
        budget, reserved_slots = self._schedule_running(self.config.max_num_batched_tokens)
        # A new sequence would take the blocks that the running ones are waiting for.
        if not (self._ran_out_of_blocks and self.running):
            self._schedule_waiting(budget, reserved_slots, now)
        return self.batch.take_plan() if self.batch.plan.tickets else None

    def tickets_with_grammar(self, plan: Plan) -> list[int]:
        """Those of a plan that sample under a grammar."""
        if not self._num_with_grammar:
            return []
        sampling = itertools.compress(plan.tickets, plan.samples)
        return [t for t in sampling if self.batch.by_ticket[t].grammar is not None]

    def grammar_masks(
        self, tickets: list[int], drafts_by_ticket: Mapping[int, list[int]]
    ) -> TokenMasks | None:
        """Every earlier result must have been applied. Some may have ended these sequences."""
        seqs = ((ticket, self.batch.by_ticket.get(ticket)) for ticket in tickets)
        if not (grammars := {ticket: seq.grammar for ticket, seq in seqs if seq and seq.grammar}):
            return None
        drafts = [drafts_by_ticket.get(ticket, []) for ticket in grammars]
        rows = [t for t, each in zip(grammars, drafts, strict=True) for _ in range(1 + len(each))]
        return TokenMasks(rows, Grammar.masks_with_drafts(list(grammars.values()), drafts))

    def _enqueue(self, group: SequenceGroup) -> None:
        for seq in itertools.islice(group.seqs.values(), 1 if group.search else None):
            heapq.heappush(self._waiting, (seq.sort_key, seq))

    def _schedule_running(self, budget: int) -> tuple[int, int]:
        """Returns the budget that is left, and the free slots that beams are yet to take."""
        batch, block_size = self.batch, self.config.block_size
        reserved_slots, last_search, may_draft = 0, None, self._num_drafts > 0
        for seq in list(self.running):
            if not budget:
                break
            if seq.ticket is None:
                continue  # preempted just now
            group = seq.group
            if search := group.search:
                if search is not last_search:  # its beams are adjacent, and the first acts for all
                    last_search = search
                    budget -= self._schedule_beams(group, budget)
                    beams = group.seqs.values()
                    reserved_slots += search.width - len([1 for b in beams if b.ticket is not None])
                continue
            if group.received_kv is not None and not batch.load_received_kv(seq):
                continue
            length, request = len(seq.tokens) + seq.num_pending, seq.request
            if length >= request.max_len:
                continue  # its last token is on its way
            if length > seq.rescales_after:
                self._start_over(seq)
                continue
            is_full = seq.num_computed >= len(seq.blocks[-1]) * block_size
            may_reach_an_image = request.images and seq.num_computed < len(request.prompt)
            if (is_full or may_reach_an_image) and not self._grow(seq, seq):
                continue
            # Only its last token is left to compute, and that is one which it generated.
            is_decoding = seq.num_computed == length - 1 and length > len(request.prompt)
            if is_decoding:
                num_drafts = self._reserve_drafts(seq, length, budget) if may_draft else 0
                budget -= batch.add_decode(seq, num_drafts)
            else:
                budget -= self._schedule_chunk(seq, budget)
        return budget, reserved_slots

    def _reserve_drafts(self, seq: Sequence, length: int, budget: int) -> int:
        """How many it gets: all or none. They take only free blocks, and never preempt."""
        count, speculation = self._num_drafts, self.config.speculation
        assert speculation is not None
        # A snapshot needs an exact length, so the verdict must be in before its step is planned.
        end = min(self.config.max_model_len, seq.rescales_after, seq.stops[0] - 2)
        fits = count < budget and length + count <= end
        # The budget must let every running sequence draft, or drafts would starve the last ones.
        max_drafting = self.config.max_num_batched_tokens // (count + 1)
        batch_is_small = len(self.running) <= min(max_drafting, speculation.disable_by_batch_size)
        if not (fits and batch_is_small and seq.draft_backoff.is_due()):
            return 0
        has_room = length + count <= len(seq.blocks[-1]) * self.config.block_size
        return count if has_room or self.batch.grow(seq, length + count) else 0

    def _schedule_beams(self, group: SequenceGroup, budget: int) -> int:
        """Beams that are behind catch up one at a time. Then all take their step together.

        Returns how many tokens it put in the plan.
        """
        batch, beams = self.batch, list(group.seqs.values())
        assert group.search is not None
        length = len(beams[0].tokens) + beams[0].num_pending
        may_add_beams = len(beams) < group.search.width
        if beams[0].num_pending and (may_add_beams or length >= group.request.max_len):
            return 0  # only the host can add beams or end the search, and it needs the result
        if length > beams[0].rescales_after:
            self._start_over(beams[0])
            return 0
        for beam in beams:
            if beam.ticket is None:
                beam.rescale_if_due()
                prefix = beam_forks.prefix_from_siblings(batch, beam)
                if not self._make_room(beams[0], partial(batch.admit, beam, prefix)):
                    return 0
            if beam.num_computed < length - 1:
                return self._schedule_chunk(beam, budget) if self._grow(beam, beams[0]) else 0
        for beam in beams:
            needs_block = length > len(beam.blocks[-1]) * self.config.block_size
            if needs_block and not self._grow(beam, beams[0]):
                return 0
        if budget < len(beams):
            return 0
        batch.add_beams(beams, beam_forks.beam_step(batch, group))
        return len(beams)

    def _schedule_chunk(self, seq: Sequence, budget: int) -> int:
        """Put as many of its uncomputed tokens in the plan as the budget allows, and count them."""
        count = len(seq.tokens) + seq.num_pending - seq.num_computed
        if count > 1:
            # The last one is computed beside its siblings', once they have forked.
            leaves_last_token = bool(seq.group.search) or len(seq.group.seqs) > 1
            count = self.batch.grow_windows(seq, min(count - leaves_last_token, budget))
            if image := seq.request.uncut_at(seq.num_computed + count):
                count = max(0, image.start - seq.num_computed)
        if count:
            self.batch.add_chunk(seq, count)
        return count

    def _start_over(self, seq: Sequence) -> None:
        """For one whose keys must all be turned anew, once the host has its last token."""
        if not seq.num_pending:
            self.preempt(seq)

    def _grow(self, seq: Sequence, leader: Sequence) -> bool:
        """Make room for its next token, or image. The `leader` of a beam is the first one."""
        image = seq.request.uncut_at(end := seq.num_computed + 1)
        return self._make_room(leader, partial(self.batch.grow, seq, image.end if image else end))

    def _make_room(self, seq: Sequence, allocate: Callable[[], bool]) -> bool:
        """Preempt the last running sequence, which is not in this plan, until `allocate` succeeds.

        Returns False if `seq` cannot run in this step. It may itself have been the last.
        """
        while not allocate():
            self._ran_out_of_blocks = True
            if seq.num_pending:
                return False  # sit out one step: that token may end it, or another may free blocks
            if seq.group.search and self.num_running == 1:
                # One sequence always fits in the cache, but its beams together may not.
                seq.group.search.cut_short([beam.path for beam in seq.group.seqs.values()])
                self.finish_search(seq.group)
            else:
                self.preempt(self.running[-1])
            if seq.ticket is None:
                return False
        return True

    def _schedule_waiting(self, budget: int, reserved_slots: int, now: float) -> None:
        batch, skipped = self.batch, []
        while budget and len(batch.free_slots) > reserved_slots:
            if (entry := batch.adapters.pop(self._waiting, self._latest_arrival)) is None:
                break
            search = (seq := entry[1]).group.search
            if not seq.is_unfinished:
                continue
            if (prefix := self._longest_prefix(seq)) is None:
                skipped.append(entry)
                reserved_slots += 1  # later requests may pass it, but not take its slot
            elif not self._admit(seq, prefix, budget, reserved_slots, now):
                skipped.append(entry)
                break
            elif search is None:
                if seq.group.received_kv is None or batch.load_received_kv(seq):
                    budget -= self._schedule_chunk(seq, budget)
            else:
                reserved_slots += search.width - 1
                # Placing more beams may preempt what is in this plan, so that waits for the next.
                is_ready = len(seq.group.seqs) == 1 or seq.num_computed < len(seq.tokens) - 1
                if is_ready and not seq.request.uncut_at(seq.num_computed + 1):
                    budget -= self._schedule_beams(seq.group, budget)
        for entry in skipped:
            heapq.heappush(self._waiting, entry)

    def _longest_prefix(self, seq: Sequence) -> Prefix | None:
        """None while another sequence is about to compute more of it."""
        if (prefix := self._longest_kv(seq)) is None:
            return None
        prefix = self.kv.with_state(seq, prefix)
        return None if prefix.state and prefix.state.later_is_due else prefix

    def _longest_kv(self, seq: Sequence) -> Prefix | None:
        """From the prefix cache or a sibling. None while a sibling is still computing it."""
        seq.rescale_if_due()
        parent = next((s for s in seq.group.seqs.values() if s.ticket is not None), None)
        if parent is None or parent.is_rescaled != seq.is_rescaled:
            return self.kv.cached_prefix(seq)
        # Each sample computes the prompt's last token itself, and so draws from its own logits.
        length = len(seq.request.prompt) - 1
        if self.batch.num_forkable(parent) < length or seq.group.received_kv is not None:
            return None
        if (forked := self.batch.forked_prefix(parent, length)) is None:
            return self.kv.cached_prefix(seq)
        if len(seq.tokens) == len(seq.request.prompt):
            seq.block_hashes = parent.block_hashes[: len(forked.blocks[0])]
            return forked
        # It was preempted, and the prefix cache may still have some of its output.
        return max(forked, self.kv.cached_prefix(seq), key=lambda prefix: prefix.length)

    def _admit(
        self, seq: Sequence, prefix: Prefix, budget: int, reserved_slots: int, now: float
    ) -> bool:
        group, batch = seq.group, self.batch
        if group.search:
            has_slots = len(batch.free_slots) - reserved_slots >= group.search.width
            if not has_slots or self.kv.pool.num_free < group.pages_wanted:
                return False
        too_long = len(seq.tokens) - prefix.computed > budget and not self.config.chunked_prefill
        chunk = min(budget, _LEAST_CHUNK) if self.config.chunked_prefill else len(seq.tokens)
        if too_long or not batch.admit(seq, prefix, chunk if self.running else 1):
            return False
        if group.scheduled_ts is None:
            group.scheduled_ts, group.num_cached_tokens = now, seq.num_computed
            self.prompt_tokens_computed += len(seq.tokens) - seq.num_computed
            if self.config.prefix_caching:
                self.prefix_cache_queries += len(seq.tokens)
                self.prefix_cache_hits += prefix.computed
        return True
