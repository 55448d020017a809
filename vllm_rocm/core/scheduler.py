"""Spends one token budget a step. It is deterministic and does no I/O."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core import beam_forks
from vllm_rocm.core.cache.manager import KVManager, Start
from vllm_rocm.core.drafting import worth_of_a_draft
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.core.residents import Residents
from vllm_rocm.core.sequence import Family, Request, Sequence, Update
from vllm_rocm.plan import BlockData, Plan, StepResult, TokenMasks

NOT_FINITE = (
    "The logits are not finite, or the request's rules leave no token. "
    "If the model overflows in float16, try bfloat16. "
    'If its keys or values overflow a narrower KV cache, try kv_cache_dtype="auto".'
)

_LOADED_BYTES_A_STEP = 2**25  # of received KV; copying more would hold up the running requests


class Scheduler:
    def __init__(self, config: SchedulerConfig, num_blocks: int) -> None:
        self.config = config
        self.num_preemptions = 0
        self.prefix_cache_queries = 0  # in tokens, like the hits
        self.prefix_cache_hits = 0
        self.prompt_tokens_computed = 0  # neither cached nor received
        self._num_blocks = num_blocks
        self._num_drafts = config.speculation.num_speculative_tokens if config.speculation else 0
        self._draft_worth = worth_of_a_draft(config.speculation) if config.speculation else 0
        self._unfinished: dict[str, Family] = {}
        self._num_with_grammar = 0
        self._short = False  # of blocks, in this step
        self._serial = itertools.count()
        self._updates: list[Update] = []
        self.restart()

    def restart(self) -> None:
        """Recompute everything: for when queued steps are lost, or cached KV is unwanted.

        It trusts nothing but the sequences' tokens, since a step may have been cut off anywhere.
        """
        self._residents = Residents(self.config, self._num_blocks, self._serial)
        # A heap, in which aborted sequences linger. One beam stands for its whole search.
        self._waiting: list[tuple[tuple[int, int, int], Sequence]] = []
        for family in self._unfinished.values():
            for seq in family.members.values():
                seq.ticket, seq.computed, seq.pending, seq.blocks = None, 0, 0, []
            self._queue(family)

    @property
    def kv(self) -> KVManager:
        return self._residents.kv

    @property
    def running(self) -> list[Sequence]:
        return self._residents.running

    @property
    def num_running(self) -> int:
        """In requests, like `num_waiting`."""
        return len({seq.family for seq in self.running})

    @property
    def num_waiting(self) -> int:
        return len(self._unfinished) - self.num_running

    def add(self, request: Request, received: BlockData | None = None) -> None:
        family = self._unfinished[request.request_id] = Family(request, next(self._serial))
        family.received = received
        self._num_with_grammar += request.grammar is not None
        self._queue(family)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """With `index`, only that sample."""
        if (family := self._unfinished.get(request_id)) is None:
            return
        for each in list(family.members) if index is None else [index]:
            if (seq := family.members.pop(each, None)) and seq.ticket is not None:
                self._residents.evict(seq)
        if not family.members:
            del self._unfinished[request_id]
            family.received = None  # the heap may keep the family for long
            self._num_with_grammar -= family.request.grammar is not None
        if not self._unfinished:
            self._waiting.clear()

    def schedule(self, now: float = 0.0) -> Plan | None:
        """The next step, or None if nothing can run until a result arrives."""
        self._residents.load_budget = _LOADED_BYTES_A_STEP
        self._admit_waiting(*self._continue_running(self.config.max_num_batched_tokens), now)
        return self._residents.take_plan() if self._residents.plan.tickets else None

    def constrained(self, plan: Plan) -> list[int]:
        """The tickets of a plan that sample under a grammar."""
        if not self._num_with_grammar:
            return []
        sampling = itertools.compress(plan.tickets, plan.samples)
        return [t for t in sampling if self._residents.by_ticket[t].grammar is not None]

    def masks(self, tickets: list[int], drafts: Mapping[int, list[int]]) -> TokenMasks | None:
        """Every earlier result must have been taken in."""
        found = ((ticket, self._residents.by_ticket.get(ticket)) for ticket in tickets)
        if not (grammars := {ticket: seq.grammar for ticket, seq in found if seq and seq.grammar}):
            return None
        own = [drafts.get(ticket, []) for ticket in grammars]
        rows = [t for t, tokens in zip(grammars, own, strict=True) for _ in range(1 + len(tokens))]
        return TokenMasks(rows, Grammar.masks_with_drafts(list(grammars.values()), own))

    def update(self, result: StepResult) -> None:
        by_ticket = self._residents.by_ticket
        for span, scores in result.prompt_scores:
            if (seq := by_ticket.get(span.ticket)) and seq.family.prompt_scores is not None:
                seq.family.prompt_scores[span.first : span.end] = scores
        for ticket, data in result.blocks.items():
            if seq := by_ticket.get(ticket):
                seq.family.exported = data
        for ticket in result.failed:
            if (seq := by_ticket.get(ticket)) and not seq.family.search:  # one beam may just end
                self._fail(seq)
        for ticket, tokens in result.tokens.items():
            if (seq := by_ticket.get(ticket)) and not seq.family.search:
                self._append(seq, ticket, tokens, result)
        for ticket, choice in result.beams.items():
            if (seq := by_ticket.get(ticket)) is None or (seq.grammar and self._grammar_broke(seq)):
                continue
            if math.isnan(sum([steps[0].logprob for steps in choice if steps])):
                self._fail(seq)
            elif beam_forks.advance(self._residents, seq.family, choice, result):
                self._finish_search(seq.family)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def _queue(self, family: Family) -> None:
        for seq in itertools.islice(family.members.values(), 1 if family.search else None):
            heapq.heappush(self._waiting, (seq.rank, seq))

    def _continue_running(self, budget: int) -> tuple[int, int]:
        """Returns the budget for admissions, none if blocks ran short, and the slots promised."""
        residents, block_size = self._residents, self.config.block_size
        promised, searching, self._short = 0, None, False
        for seq in list(self.running):
            if not budget:
                break
            if seq.ticket is None:
                continue  # preempted just now
            if search := seq.family.search:
                if searching is not search:
                    searching, budget = search, budget - self._continue_search(seq.family, budget)
                    beams = seq.family.members.values()
                    promised += search.width - len([1 for b in beams if b.ticket is not None])
                continue
            if seq.family.received is not None and not residents.load(seq):
                continue
            length, request = len(seq.tokens) + seq.pending, seq.request
            if length >= request.max_len:
                continue  # its last token is on its way
            if length > len(seq.blocks) * block_size and not self._make_room(
                seq, partial(residents.grow, seq, length)
            ):
                continue
            if not length == seq.computed + 1 > len(request.prompt):
                budget -= self._run(seq, budget)
                continue
            drafts = self._num_drafts and self._drafts_for(seq, length, budget)
            residents.decode(seq, drafts)
            budget -= 1 + drafts
        return 0 if self._short and self.running else budget, promised

    def _drafts_for(self, seq: Sequence, length: int, budget: int) -> int:
        """All or none. They take only blocks that are free, and never preempt."""
        count, speculation = self._num_drafts, self.config.speculation
        assert speculation is not None
        fits = count < budget and length + count <= self.config.max_model_len
        all_could = self.config.max_num_batched_tokens // (count + 1)  # so drafts starve nobody
        is_cheap = len(self.running) <= min(all_could, speculation.disable_by_batch_size)
        if not (fits and is_cheap and seq.backoff.is_due()):
            return 0
        has_room = length + count <= len(seq.blocks) * self.config.block_size
        return count if has_room or self._residents.grow(seq, length + count) else 0

    def _continue_search(self, family: Family, budget: int) -> int:
        """Beams that are behind catch up one at a time. Then all take their step together."""
        residents, beams = self._residents, list(family.members.values())
        assert family.search is not None
        length = len(beams[0].tokens) + beams[0].pending
        may_grow, is_last = len(beams) < family.search.width, length >= family.request.max_len
        if beams[0].pending and (may_grow or is_last):
            return 0  # only the host can add beams, once it knows their parents
        for beam in beams:
            if beam.ticket is None:
                start = beam_forks.start_from_siblings(residents, beam)
                if not self._make_room(beams[0], partial(residents.admit, beam, start)):
                    return 0
            if beam.computed < length - 1:
                return self._run(beam, budget)
        blocks = -(-length // self.config.block_size)
        for beam in beams:
            full = len(beam.blocks) < blocks
            if full and not self._make_room(beams[0], partial(residents.grow, beam, length)):
                return 0
        if budget < len(beams):
            return 0
        residents.run_beams(beams, beam_forks.beam_step(residents, family))
        return len(beams)

    def _make_room(self, seq: Sequence, attempt: Callable[[], bool]) -> bool:
        """Preempt what ranks last, which is not in this plan, until the attempt succeeds."""
        while not attempt():
            self._short = True
            if seq.pending:
                return False  # sit out one step: that token may end it, or another may free blocks
            if seq.family.search and self.num_running == 1:
                # One sequence always fits in the cache, but its beams together may not.
                seq.family.search.cut_short([beam.path for beam in seq.family.members.values()])
                self._finish_search(seq.family)
            else:
                self._preempt(self.running[-1])
            if seq.ticket is None:
                return False
        return True

    def _admit_waiting(self, budget: int, promised: int, now: float) -> None:
        residents, passed = self._residents, []
        while budget and self._waiting and len(residents.free_slots) > promised:
            _, seq = entry = heapq.heappop(self._waiting)
            search = seq.family.search
            if not seq.is_live:
                continue
            if (start := self._start_of(seq)) is None:
                passed.append(entry)
                promised += 1
            elif not self._admit(seq, start, budget, promised, now):
                passed.append(entry)
                break
            elif search is None:
                if seq.family.received is None or residents.load(seq):
                    budget -= self._run(seq, budget)
            else:
                promised += search.width - 1
                # Placing more beams may preempt what is in this plan, so that waits for the next.
                if len(seq.family.members) == 1 or seq.computed < len(seq.tokens) - 1:
                    budget -= self._continue_search(seq.family, budget)
        for entry in passed:
            heapq.heappush(self._waiting, entry)

    def _start_of(self, seq: Sequence) -> Start | None:
        """None while a sibling is still computing their prompt."""
        siblings = seq.family.members.values()
        if (parent := next((s for s in siblings if s.ticket is not None), None)) is None:
            return self.kv.cached_start(seq)
        # Each sample computes the prompt's last token itself, and so draws from its own logits.
        length = len(seq.request.prompt) - 1
        if self._residents.settled(parent) < length or seq.family.received is not None:
            return None
        forked = self.kv.forked_start(parent, length)
        if len(seq.tokens) == length + 1:
            seq.block_hashes = parent.block_hashes[: len(forked.blocks)]
            return forked
        return max(forked, self.kv.cached_start(seq), key=lambda start: start.length)

    def _admit(self, seq: Sequence, start: Start, budget: int, promised: int, now: float) -> bool:
        family, residents = seq.family, self._residents
        if family.search and (
            len(residents.free_slots) - promised < family.search.width
            or self.kv.pool.num_free < family.blocks_wanted
        ):
            return False
        too_long = len(seq.tokens) - start.length > budget and not self.config.chunked_prefill
        if too_long or not residents.admit(seq, start):
            return False
        if family.scheduled_ts is None:
            family.scheduled_ts, family.num_cached_tokens = now, seq.computed
            self.prompt_tokens_computed += len(seq.tokens) - seq.computed
            if self.config.prefix_caching:
                self.prefix_cache_queries += len(seq.tokens)
                self.prefix_cache_hits += start.length
        return True

    def _run(self, seq: Sequence, budget: int) -> int:
        """Put as many of its uncomputed tokens in the plan as the budget allows."""
        count = len(seq.tokens) + seq.pending - seq.computed
        if count > 1:
            # The last one is computed beside its siblings', once they have forked.
            forks = bool(seq.family.search) or len(seq.family.members) > 1
            count = min(count - forks, budget)
        self._residents.run(seq, count)
        return count

    def _append(self, seq: Sequence, ticket: int, tokens: list[int], result: StepResult) -> None:
        if seq.grammar is not None and self._grammar_broke(seq):
            return
        seq.pending -= 1
        request, own, reason = seq.request, seq.tokens, None
        scores = result.scores.get(ticket) if result.scores else None
        update = Update(request.request_id, seq.index, tokens, scores, seq.family)
        if ticket in result.drafted:
            update.drafted, update.accepted = result.drafted[ticket], len(tokens) - 1
            seq.pending -= self._num_drafts
            seq.computed -= self._num_drafts - update.accepted
            seq.backoff.record(update.accepted * self._draft_worth)
        before = len(own)
        for token in tokens:
            own.append(token)
            stopped = token in request.stop_token_ids and (not seq.grammar or seq.grammar.may_end)
            if stopped or len(own) >= request.max_len:
                update.tokens, update.scores = own[before:], scores and scores[: len(own) - before]
                update.finish_reason = reason = "stop" if stopped else "length"
                break
            if seq.grammar is not None:
                seq.grammar.advance(token)
        if len(own) // self.config.block_size > seq.num_published:
            self.kv.publish(seq)
        self._updates.append(update)
        if reason is not None:
            self.abort(request.request_id, seq.index)

    def _grammar_broke(self, seq: Sequence) -> bool:
        """If so, the token that was sampled is an EOS that must not pass for a good ending."""
        peers = seq.family.members.values() if seq.family.search else [seq]
        if error := next(filter(None, (p.grammar and p.grammar.error for p in peers)), None):
            self._end_in_error(seq, f"The grammar failed while generating: {error}")
        return bool(error)

    def _finish_search(self, family: Family) -> None:
        assert family.search is not None
        request_id = family.request.request_id
        if not family.search.finished:
            self._end_in_error(next(iter(family.members.values())), NOT_FINITE)
        for index, (tokens, scores, reason) in enumerate(family.search.results()):
            self._updates.append(Update(request_id, index, tokens, scores, family, reason))
        self.abort(request_id)

    def _fail(self, seq: Sequence) -> None:
        # A NaN spreads to the earlier tokens of its chunk, so none of these blocks can be trusted,
        # and a sequence that borrowed blocks may have caught it from their owner.
        for each in seq.family.members.values() if seq.family.search else [seq]:
            self.kv.pool.forget(each.blocks)
        seq.family.exported = None
        if seq.num_shared:
            seq.family.reads_prefix_cache = False
            if seq.family.prompt_scores and len(seq.tokens) == len(seq.request.prompt):
                seq.family.prompt_scores.clear()
            self._preempt(seq)
        else:
            self._end_in_error(seq, NOT_FINITE)

    def _end_in_error(self, seq: Sequence, error: str) -> None:
        """One beam takes its whole search with it."""
        request_id, index = seq.request.request_id, None if seq.family.search else seq.index
        self._updates.append(Update(request_id, index or 0, [], None, seq.family, "error", error))
        self.abort(request_id, index)

    def _preempt(self, seq: Sequence) -> None:
        """Sampling is stateless, so a token that is still on its way can be made again."""
        family = seq.family
        family.num_preemptions += 1
        self.num_preemptions += 1
        if family.search is None:
            self._residents.evict(seq)
            heapq.heappush(self._waiting, (seq.rank, seq))
            return
        beams = [beam for beam in family.members.values() if beam.ticket is not None]
        held = len({block for beam in beams for block in beam.blocks})
        family.blocks_wanted = min(held + family.search.width, self._num_blocks)
        for beam in beams:
            self._residents.evict(beam)
        self._queue(family)
