"""A request, and the sequences that generate for it."""

from dataclasses import dataclass, field, replace

from vllm_rocm.core.beam_search import BeamSearch, BeamSettings, Path
from vllm_rocm.core.drafting import Backoff
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.plan import BlockData, Sampling, TokenScore

_NO_OUTPUT = Path()
_SEED_STEP = 0x9E3779B97F4A7C15  # far from the small numbers that callers choose as seeds


@dataclass(frozen=True, slots=True)
class Request:
    """Checked at the door: the step loop trusts every field."""

    request_id: str
    prompt: list[int]
    max_len: int  # of prompt and output together. The cache holds at least so many tokens.
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: bytes = b""
    reads_prefix_cache: bool = True
    samples: int = 1
    beams: BeamSettings | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None  # at its start. Each sequence takes a copy.
    exports_kv: bool = False  # of its prompt


@dataclass(slots=True)
class Update:
    """What a step did for one sequence. A beam search reports its results whole, as it ends."""

    request_id: str
    index: int
    tokens: list[int]
    scores: list[TokenScore] | None
    family: "Family"
    finish_reason: str | None = None
    error: str | None = None
    drafted: int = 0
    accepted: int = 0


class Family:
    """A request's unfinished sequences: its samples, or its live beams."""

    def __init__(self, request: Request, arrival: int) -> None:
        self.request, self.arrival = request, arrival
        max_tokens = request.max_len - len(request.prompt)
        self.search = BeamSearch(request.beams, max_tokens) if request.beams else None
        self.members = {index: Sequence(self, index) for index in range(request.samples)}
        # Entry i scores token i + 1 of the prompt.
        self.prompt_scores: list[TokenScore] | None = (
            None if request.prompt_logprobs is None else []
        )
        self.reads_prefix_cache = request.reads_prefix_cache
        self.blocks_wanted = 0  # by a beam search that ran out of them, before it starts again
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.scheduled_ts: float | None = None
        # The KV of the prompt's full blocks before its last token, from or for another server.
        self.received: BlockData | None = None  # until it has all gone to the device
        self.num_loaded = 0
        self.awaits_export = request.exports_kv
        self.exported: BlockData | None = None


class Sequence:
    """Tokens, and how many of them are computed. A step works on the difference.

    `computed` and `pending` run ahead of the device: they count the steps that are still queued,
    with every draft in them as accepted.
    """

    __slots__ = (
        "backoff",
        "block_hashes",
        "blocks",
        "computed",
        "family",
        "grammar",
        "index",
        "num_published",
        "num_shared",
        "path",
        "pending",
        "rank",
        "request",
        "slot",
        "ticket",
        "tokens",
    )

    def __init__(self, family: Family, index: int) -> None:
        self.family, self.request, self.index = family, family.request, index
        # Lower runs first and is preempted last.
        self.rank = (self.request.priority, family.arrival, index)
        # Those that the host has seen. A sample shares the prompt's list until it is admitted.
        self.tokens = self.request.prompt
        self.pending = 0  # sampled, or about to be, and not yet seen
        self.computed = 0
        self.ticket: int | None = None  # None unless it is running
        self.slot = -1
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []  # of the full blocks of `tokens`, filled on demand
        self.num_shared = 0  # leading blocks that came from the prefix cache
        self.num_published = 0  # leading blocks that were offered to it
        self.grammar: Grammar | None = None
        self.path = _NO_OUTPUT  # of a beam
        self.backoff = Backoff()

    @property
    def is_live(self) -> bool:
        return self.family.members.get(self.index) is self

    @property
    def sampling(self) -> Sampling:
        sampling = self.request.sampling
        if not (self.index and sampling.temperature):
            return sampling
        return replace(sampling, seed=(sampling.seed + self.index * _SEED_STEP) % 2**64)

    def begin(self) -> None:
        """Take copies of what a waiting sequence only borrows."""
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
            self.grammar = self.request.grammar and self.request.grammar.copy()
