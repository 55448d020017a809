"""A request, and the sequences that generate for it."""

from dataclasses import dataclass, field

from vllm_rocm.plan import Sampling


@dataclass(frozen=True, slots=True)
class Request:
    """Checked at the door: the step loop trusts every field."""

    request_id: str
    prompt: list[int]
    max_len: int  # of prompt and output together
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: bytes = b""
    reads_prefix_cache: bool = True


@dataclass(slots=True)
class Update:
    """What a step did for one sequence."""

    request_id: str
    tokens: list[int]
    num_cached_tokens: int
    num_preemptions: int
    scheduled_ts: float
    finish_reason: str | None = None
    error: str | None = None


class Sequence:
    """Tokens, and how many of them are computed. A step works on the difference.

    `computed` and `pending` run ahead of the device: they count the steps that are still queued.
    """

    __slots__ = (
        "block_hashes",
        "blocks",
        "computed",
        "num_cached_tokens",
        "num_preemptions",
        "num_published",
        "num_shared",
        "pending",
        "rank",
        "reads_prefix_cache",
        "request",
        "scheduled_ts",
        "slot",
        "ticket",
        "tokens",
    )

    def __init__(self, request: Request, arrival: int) -> None:
        self.request = request
        self.rank = (request.priority, arrival)  # lower runs first and is preempted last
        self.tokens = list(request.prompt)  # those that the host has seen
        self.pending = 0  # sampled, or about to be, and not yet seen
        self.computed = 0
        self.ticket: int | None = None  # None unless it is running
        self.slot = -1
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []  # of the full blocks of `tokens`, filled on demand
        self.num_shared = 0  # leading blocks that came from the prefix cache
        self.num_published = 0  # leading blocks that were offered to it
        self.reads_prefix_cache = request.reads_prefix_cache
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.scheduled_ts: float | None = None

    def update(
        self, tokens: list[int], finish_reason: str | None = None, error: str | None = None
    ) -> Update:
        return Update(
            self.request.request_id,
            tokens,
            self.num_cached_tokens,
            self.num_preemptions,
            self.scheduled_ts or 0.0,
            finish_reason,
            error,
        )
