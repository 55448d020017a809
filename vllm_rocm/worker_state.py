"""Whether workers can take a step."""

from collections.abc import Sequence
from typing import NamedTuple

MEMORY_TAGS = WEIGHTS, KV_CACHE = "weights", "kv_cache"


class NotReadyError(RuntimeError):
    """The engine is asleep, or lacks weights. Nothing is lost, and it can be made ready."""


class WorkerState(NamedTuple):
    asleep: frozenset[str] = frozenset()  # of MEMORY_TAGS
    is_stale: bool = False  # the weights have changed, and all that follows from them has yet to
    lack: str | None = None  # for the user: the discarded weights that were not loaded again

    @staticmethod
    def of_all(states: Sequence["WorkerState"]) -> "WorkerState":
        asleep, stale, lacks = zip(*states, strict=True)
        return WorkerState(frozenset().union(*asleep), any(stale), next(filter(None, lacks), None))
