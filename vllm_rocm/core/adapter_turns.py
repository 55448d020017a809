"""Which adapters have a place on the device, and whose turn is next.

A request whose adapter has no place is set aside, and others pass it. So that it cannot starve, one
adapter then takes no later arrivals, and gives up its place when its requests have ended.
A priority that is better or worse than the waiting one counts for more than an arrival.
"""

import heapq
from collections import Counter
from collections.abc import Collection

from vllm_rocm.core.sequence import Sequence
from vllm_rocm.plan import Adapter, Plan

Waiting = tuple[tuple[int, int, int], Sequence]


class AdapterTurns:
    """Adapters go by their digests."""

    def __init__(self, num_places: int) -> None:
        self.set_aside: dict[bytes, list[Waiting]] = {}  # heaps, which no step walks through
        self._num_places = num_places
        self._places: dict[bytes, int] = {}  # the one that was idle longest comes first
        self._running = Counter[bytes]()  # sequences. The longest turn comes first.
        self._last_arrivals: dict[bytes, int] = {}  # that those admit whose turn is ending
        self._urgency = 0  # the best priority that waits for a place

    def take(self, adapter: Adapter, plan: Plan) -> int:
        """The place, for a sequence that `pop` gave. Queued steps run before it is written."""
        if (digest := adapter.digest) not in self._places:
            place = len(self._places)
            if place == self._num_places:
                place = self._places.pop(next(d for d in self._places if d not in self._running))
            self._places[digest], plan.adapter_loads[place] = place, adapter
        self._running[digest] += 1
        return self._places[digest]

    def release(self, adapter: Adapter) -> None:
        self._running[digest := adapter.digest] -= 1
        if not self._running[digest]:
            del self._running[digest]
            self._last_arrivals.pop(digest, None)
            self._places[digest] = self._places.pop(digest)

    def pop(self, waiting: list[Waiting], latest_arrival: int) -> Waiting | None:
        """The first sequence that may run, of that heap and of those that were set aside."""
        if self.set_aside or self._last_arrivals:
            self._end_turns(latest_arrival)
        while True:
            queue = waiting
            if self.set_aside:
                heaps = (self.set_aside.get(digest) for digest in self._candidates())
                ready = [heap for heap in heaps if heap and self._may_run(heap[0][1])]
                queue = min(filter(None, [waiting, *ready]), key=_first_key, default=waiting)
            if not queue:
                return None
            _, seq = entry = heapq.heappop(queue)
            if (adapter := seq.request.adapter) is None:
                return entry
            digest = adapter.digest
            if not queue and queue is not waiting:
                del self.set_aside[digest]
            if not seq.is_unfinished or self._may_run(seq):
                if digest in self._last_arrivals and seq.request.priority < self._urgency:
                    self._running[digest] = self._running.pop(digest)  # let another's turn end
                return entry
            heapq.heappush(heap := self.set_aside.setdefault(digest, []), entry)
            if heap[0] is entry:
                self._end_turns(latest_arrival)

    def _candidates(self) -> Collection[bytes]:
        return self.set_aside if len(self._running) < self._num_places else self._running

    def _may_run(self, seq: Sequence) -> bool:
        assert seq.request.adapter is not None
        if (digest := seq.request.adapter.digest) not in self._running:
            return len(self._running) < self._num_places
        if (last := self._last_arrivals.get(digest)) is None:
            return True
        return (seq.request.priority, seq.group.arrival) <= (self._urgency, last)

    def _end_turns(self, latest_arrival: int) -> None:
        """One for each adapter that waits for a place, and that no idle place can serve."""
        for digest, heap in list(self.set_aside.items()):
            while heap and not heap[0][1].is_unfinished:
                heapq.heappop(heap)
            if not heap:
                del self.set_aside[digest]
        firsts = [heap[0][1] for d, heap in self.set_aside.items() if d not in self._running]
        self._urgency = min((seq.request.priority for seq in firsts), default=0)
        wanted = max(0, len(firsts) - (self._num_places - len(self._running)))
        self._last_arrivals = {
            digest: self._last_arrivals.get(digest, latest_arrival)
            for digest in list(self._running)[:wanted]
        }


def _first_key(heap: list[Waiting]) -> tuple[int, int, int]:
    return heap[0][0]
