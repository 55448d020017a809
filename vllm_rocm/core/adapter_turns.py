"""Which adapters have a place on the device, and whose turn is next.

A request whose adapter has no place is set aside, and others pass it. So that it cannot starve, one
adapter then takes no later arrivals, and gives up its place when its requests have ended.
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
        while True:
            queue = waiting
            if self.set_aside or self._last_arrivals:
                self._end_turns(latest_arrival)
                heaps = (self.set_aside.get(digest) for digest in self._candidates())
                ready = [heap for heap in heaps if heap and self._may_run(heap[0][1])]
                queue = min(filter(None, [waiting, *ready]), key=_first_key, default=waiting)
            if not queue:
                return None
            _, seq = entry = heapq.heappop(queue)
            if (adapter := seq.request.adapter) is None:
                return entry
            if not queue and queue is not waiting:
                del self.set_aside[adapter.digest]
            if not seq.is_unfinished or self._may_run(seq):
                return entry
            heapq.heappush(self.set_aside.setdefault(adapter.digest, []), entry)

    def _candidates(self) -> Collection[bytes]:
        return self.set_aside if len(self._running) < self._num_places else self._running

    def _may_run(self, seq: Sequence) -> bool:
        assert seq.request.adapter is not None
        if (digest := seq.request.adapter.digest) not in self._running:
            return len(self._running) < self._num_places
        return seq.group.arrival <= self._last_arrivals.get(digest, seq.group.arrival)

    def _end_turns(self, latest_arrival: int) -> None:
        """One for each adapter that waits for a place, and that no idle place can serve."""
        waiting = len(self.set_aside) - sum(digest in self.set_aside for digest in self._running)
        wanted = max(0, waiting - (self._num_places - len(self._running)))
        self._last_arrivals = {
            digest: self._last_arrivals.get(digest, latest_arrival)
            for digest in list(self._running)[:wanted]
        }


def _first_key(heap: list[Waiting]) -> tuple[int, int, int]:
    return heap[0][0]
