"""Spends one token budget a step. It is deterministic and does no I/O."""

import bisect
import heapq
import itertools
from operator import attrgetter

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.engine.kv_manager import KVManager
from vllm_rocm.engine.sequence import Request, Sequence, Update
from vllm_rocm.plan import Admission, Plan, StepResult

NOT_FINITE = (
    "The logits are not finite, or the request's rules leave no token. "
    "If the model overflows in float16, try bfloat16."
)


class Scheduler:
    def __init__(self, config: SchedulerConfig, num_blocks: int) -> None:
        self.config = config
        self.num_preemptions = 0
        self.prefix_cache_queries = 0  # in tokens, like the hits
        self.prefix_cache_hits = 0
        self._num_blocks = num_blocks
        self._unfinished: dict[str, Sequence] = {}
        self._serial = itertools.count()
        self._updates: list[Update] = []
        self.restart()

    def restart(self) -> None:
        """Recompute everything: for when queued steps are lost, or cached KV is unwanted.

        It trusts nothing but the sequences' tokens, since a step may have been cut off anywhere.
        """
        config, slots = self.config, range(self.config.max_num_seqs)
        self.kv = KVManager(self._num_blocks, config.block_size, config.prefix_caching)
        self.running: list[Sequence] = []  # sorted by rank
        # A heap, in which aborted sequences linger.
        self._waiting = sorted((seq.rank, seq) for seq in self._unfinished.values())
        # A result names tickets. Those of sequences that have since left are simply not here.
        self._by_ticket: dict[int, Sequence] = {}
        self._free_slots = list(reversed(slots))
        self._plan = Plan(releases=list(slots))
        for seq in self._unfinished.values():
            seq.ticket, seq.computed, seq.pending, seq.blocks = None, 0, 0, []

    @property
    def num_waiting(self) -> int:
        return len(self._unfinished) - len(self.running)

    def add(self, request: Request) -> None:
        seq = self._unfinished[request.request_id] = Sequence(request, next(self._serial))
        heapq.heappush(self._waiting, (seq.rank, seq))

    def abort(self, request_id: str) -> None:
        if (seq := self._unfinished.pop(request_id, None)) and seq.ticket is not None:
            self._evict(seq)
        if not self._unfinished:
            self._waiting.clear()

    def schedule(self, now: float = 0.0) -> Plan | None:
        """The next step, or None if nothing can run until a result arrives."""
        budget = self._continue_running(self.config.max_num_batched_tokens)
        while budget and self._waiting and self._free_slots:
            seq = self._waiting[0][1]
            if self._unfinished.get(seq.request.request_id) is not seq:
                heapq.heappop(self._waiting)
            elif len(seq.tokens) > self.kv.capacity:
                heapq.heappop(self._waiting)
                error = f"The request outgrew the KV cache, which holds {self.kv.capacity} tokens."
                self._finish(seq, [], "error", error)
            elif self._admit(seq, budget, now):
                heapq.heappop(self._waiting)
                budget -= self._run(seq, budget)
            else:
                break
        if not self._plan.tickets:
            return None
        plan, self._plan = self._plan, Plan()
        return plan

    def update(self, result: StepResult) -> None:
        for ticket, tokens in result.tokens.items():
            if seq := self._by_ticket.get(ticket):
                self._append(seq, tokens)
        for ticket in result.failed:
            if seq := self._by_ticket.get(ticket):
                self._fail(seq)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def _continue_running(self, budget: int) -> int:
        """Returns the budget left for admissions, which is none if blocks ran short."""
        block_size, short = self.config.block_size, False
        for seq in list(self.running):
            if not budget:
                break
            length = len(seq.tokens) + seq.pending
            if seq.ticket is None or length >= seq.request.max_len:
                continue  # preempted just now, or its last token is on its way
            if length > len(seq.blocks) * block_size:
                short |= not self.kv.pool.num_free
                if not self._grow(seq, length):
                    continue
            budget -= self._run(seq, budget)
        return 0 if short and self.running else budget

    def _grow(self, seq: Sequence, length: int) -> bool:
        held = len(seq.blocks)
        while not self.kv.grow(seq, length):
            if seq.pending:
                return False  # sit out one step: that token may end it, or another may free blocks
            victim = self.running[-1]  # ranks after seq, so it is not in this plan
            self._preempt(victim)
            if victim is seq:
                return False
        self._plan.new_blocks.append((seq.slot, held, seq.blocks[held:]))
        return True

    def _admit(self, seq: Sequence, budget: int, now: float) -> bool:
        prefix = self.kv.cached_prefix(seq)
        uncached = len(seq.tokens) - len(prefix) * self.config.block_size
        if (uncached > budget and not self.config.chunked_prefill) or not self.kv.admit(
            seq, prefix
        ):
            return False
        if seq.scheduled_ts is None:
            seq.scheduled_ts, seq.num_cached_tokens = now, seq.computed
            if self.config.prefix_caching:
                self.prefix_cache_queries += len(seq.tokens)
                self.prefix_cache_hits += seq.computed
        seq.slot, seq.ticket = self._free_slots.pop(), next(self._serial)
        self._by_ticket[seq.ticket] = seq
        bisect.insort(self.running, seq, key=attrgetter("rank"))
        request = seq.request
        self._plan.admissions.append(
            Admission(seq.slot, seq.tokens[:], len(request.prompt), seq.computed, request.sampling)
        )
        self._plan.new_blocks.append((seq.slot, 0, seq.blocks[:]))
        return True

    def _run(self, seq: Sequence, budget: int) -> int:
        """Put as many of its uncomputed tokens in the plan as the budget allows."""
        assert seq.ticket is not None
        plan, uncomputed = self._plan, len(seq.tokens) + seq.pending - seq.computed
        count = min(uncomputed, budget)
        seq.computed += count
        seq.pending += count == uncomputed
        plan.tickets.append(seq.ticket)
        plan.slots.append(seq.slot)
        plan.num_new.append(count)
        plan.max_lens.append(seq.computed)
        plan.samples.append(count == uncomputed)
        if count > 1:  # a decoded token is published when the next one arrives
            self.kv.publish(seq)
        return count

    def _append(self, seq: Sequence, tokens: list[int]) -> None:
        seq.pending -= 1
        request = seq.request
        for count, token in enumerate(tokens, 1):
            seq.tokens.append(token)
            stopped = token in request.stop_token_ids
            if stopped or len(seq.tokens) >= request.max_len:
                self.kv.publish(seq)
                self._finish(seq, tokens[:count], "stop" if stopped else "length")
                return
        self.kv.publish(seq)
        self._updates.append(seq.update(tokens))

    def _fail(self, seq: Sequence) -> None:
        # A NaN spreads to the earlier tokens of its chunk, so none of these blocks can be trusted,
        # and a sequence that borrowed blocks may have caught it from their owner.
        self.kv.pool.forget(seq.blocks)
        if seq.num_shared:
            seq.reads_prefix_cache = False
            self._preempt(seq)
        else:
            self._finish(seq, [], "error", NOT_FINITE)

    def _finish(
        self, seq: Sequence, tokens: list[int], reason: str, error: str | None = None
    ) -> None:
        self._updates.append(seq.update(tokens, reason, error))
        self.abort(seq.request.request_id)

    def _preempt(self, seq: Sequence) -> None:
        """Sampling is stateless, so a token that is still on its way can be made again."""
        self._evict(seq)
        seq.num_preemptions += 1
        self.num_preemptions += 1
        heapq.heappush(self._waiting, (seq.rank, seq))

    def _evict(self, seq: Sequence) -> None:
        """Queued steps may still write these blocks, but they run before the next owner's."""
        assert seq.ticket is not None
        del self._by_ticket[seq.ticket]
        del self.running[bisect.bisect_left(self.running, seq.rank, key=attrgetter("rank"))]
        self.kv.release(seq)
        self._free_slots.append(seq.slot)
        self._plan.releases.append(seq.slot)
        seq.ticket, seq.computed, seq.pending = None, 0, 0
