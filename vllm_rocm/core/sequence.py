"""A request, and the sequences that generate for it."""

from array import array
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2b

from vllm_rocm.core.beam_search import BeamPath, BeamSearch, BeamSettings
from vllm_rocm.core.drafting import Backoff
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.plan import Adapter, BlockData, Image, Sampling, TokenScore
from vllm_rocm.pooling import Vector

NEVER = 2**31
HASH_RUN_TOKENS = 512  # a multiple of every block size
_HASH_BYTES = 16
_NO_OUTPUT = BeamPath()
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
    num_samples: int = 1
    beams: BeamSettings | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None  # at its start. Each sequence takes a copy.
    exports_kv: bool = False  # of its prompt
    # LongRoPE turns all keys of a longer sequence otherwise, so one that gets there is recomputed.
    rescales_after: int = NEVER
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None  # the cache's salt must have its digest

    def uncut_at(self, position: int) -> Image | None:
        """The image that a chunk would cut by ending there, and must not."""
        return next((i for i in self.images if i.two_way and i.start < position < i.end), None)


@dataclass(slots=True)
class Update:
    """What a step did for one sequence. A beam search reports its results whole, as it ends."""

    request_id: str
    index: int
    tokens: list[int]
    scores: list[TokenScore] | None
    group: "SequenceGroup"
    finish_reason: str | None = None
    error: str | None = None
    drafted: int = 0
    accepted: int = 0
    vector: Vector | None = None  # of a pooled prompt


class SequenceGroup:
    """A request's unfinished sequences: its samples, or its live beams."""

    def __init__(self, request: Request, arrival: int) -> None:
        self.request, self.arrival = request, arrival
        max_tokens = request.max_len - len(request.prompt)
        self.search = BeamSearch(request.beams, max_tokens) if request.beams else None
        # By the index of their output.
        self.seqs = {index: Sequence(self, index) for index in range(request.num_samples)}
        # Entry i scores token i + 1 of the prompt.
        self.prompt_scores: list[TokenScore] | None = (
            None if request.prompt_logprobs is None else []
        )
        self.reads_prefix_cache = request.reads_prefix_cache
        self.pages_wanted = 0  # a preempted beam search waits until so many are free
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.scheduled_ts: float | None = None
        # The KV of the prompt's full blocks before its last token, from or for another server.
        self.received_kv: BlockData | None = None  # until it has all gone to the device
        self.num_loaded_blocks = 0
        self.awaits_export = request.exports_kv
        self.exported_kv: BlockData | None = None


class Sequence:
    """Tokens, and how many of them are computed. A step works on the difference.

    `num_computed` and `num_pending` run ahead of the device: they count the steps that are still
    queued, with every draft in them as accepted.
    """

    __slots__ = (
        "block_hashes",
        "blocks",
        "draft_backoff",
        "grammar",
        "group",
        "held_snapshots",
        "index",
        "likely_hits",
        "num_borrowed_blocks",
        "num_computed",
        "num_pending",
        "num_published_blocks",
        "path",
        "request",
        "rescales_after",
        "reserved_at",
        "slid_to",
        "slot",
        "snapshot",
        "sort_key",
        "state",
        "stops",
        "ticket",
        "tokens",
    )

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group, self.request, self.index = group, group.request, index
        # Lower runs first and is preempted last.
        self.sort_key = (self.request.priority, group.arrival, index)
        # Those that the host has seen. A sample shares the prompt's list until it is admitted.
        self.tokens = self.request.prompt
        self.num_pending = 0  # tokens that are sampled, or about to be, and not yet seen
        self.num_computed = 0  # tokens whose KV is in the cache
        self.ticket: int | None = None  # None unless it is running
        self.slot = -1
        self.blocks: list[list[int]] = []  # for each group of the cache
        self.slid_to = 0  # its windows hold what the token at this position reads
        self.likely_hits: tuple[int, ...] = ()  # lengths that a later request may have in common
        self.state = 0  # the block that its recurrent layers have
        self.stops = [NEVER]  # the lengths at which that is yet to be copied, in order
        self.snapshot: tuple[int, int] | None = None  # such a length and its copy, until published
        self.held_snapshots: list[int] = []  # the blocks of those that other requests will want
        self.reserved_at = 0  # the length for which it holds the last of those in advance, if any
        self.rescales_after = self.request.rescales_after  # NEVER, once it has
        self.block_hashes: list[bytes] = []  # of the full blocks of `tokens`, filled on demand
        self.num_borrowed_blocks = 0  # leading ones, from the prefix cache or another server
        self.num_published_blocks = 0  # leading ones that were offered to the prefix cache
        self.grammar: Grammar | None = None
        self.path = _NO_OUTPUT  # of a beam
        self.draft_backoff = Backoff()

    @property
    def is_unfinished(self) -> bool:
        return self.group.seqs.get(self.index) is self

    @property
    def sampling(self) -> Sampling:
        sampling = self.request.sampling
        if not (self.index and sampling.temperature):
            return sampling
        return replace(sampling, seed=(sampling.seed + self.index * _SEED_STEP) % 2**64)

    @property
    def is_rescaled(self) -> bool:
        return self.rescales_after != self.request.rescales_after

    @property
    def cache_salt(self) -> bytes:
        return bytes([self.is_rescaled]) + self.request.cache_salt

    def hash_blocks(self, count: int, size: int) -> None:
        """Hash its first blocks, each by its tokens and all before. A collision spoils output."""
        hashes, run = self.block_hashes, HASH_RUN_TOKENS // size
        while (first := len(hashes)) < count:
            end = min(count, first - first % run + run)
            previous = hashes[-1] if hashes else blake2b(self.cache_salt).digest()
            tokens = array("I", self.tokens[first * size : end * size]).tobytes()
            starts = ((image.start // size, image.digest) for image in self.request.images)
            images = tuple((at - first, digest) for at, digest in starts if first <= at < end)
            chain = _remembered_chain if end - first == run else _chain
            hashes += chain(previous, tokens, images, end - first)

    def rescale_if_due(self) -> None:
        """Only while it holds no KV."""
        if len(self.tokens) > self.rescales_after:
            self.rescales_after, self.block_hashes = NEVER, []

    def copy_on_admission(self) -> None:
        """Until its first admission, it shares the request's tokens and has no grammar."""
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
            self.grammar = self.request.grammar and self.request.grammar.copy()


def _chain(
    previous: bytes, tokens: bytes, images: tuple[tuple[int, bytes], ...], count: int
) -> list[bytes]:
    """The hashes of `count` blocks. An image's digest goes with the block in which it begins."""
    step, hashes = len(tokens) // count, []
    contents = [tokens[at : at + step] for at in range(0, len(tokens), step)]
    for index, digest in images:
        contents[index] += digest
    for content in contents:
        hashes.append(previous := blake2b(previous + content).digest()[:_HASH_BYTES])
    return hashes


# Each turn of a conversation brings all earlier ones again. A million tokens take 8 MB here.
_remembered_chain = lru_cache(2**20 // HASH_RUN_TOKENS)(_chain)
