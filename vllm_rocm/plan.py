"""The whole boundary between host and device: a plan goes out, a result comes back.

Both are plain data. A plan carries changes only, so it grows with the batch, not the context.
"""

import functools
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Padding rows read and write this page. The pool hands out the pages after it.
SCRATCH_PAGE = 0
NO_ADAPTER = -1
NO_DRAFT = -2  # a proposer had nothing to offer
PACKED_SCORE_BYTES = 12  # for the token, and for each alternative
# A row for each block: layers, keys then values, all KV heads. It is the same at any split.
BlockData = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one sequence picks its tokens. Every value has been checked."""

    temperature: float = 0.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: off
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty: all
    bad_sequences: tuple[tuple[int, ...], ...] = ()  # the output never completes one of these
    min_tokens: int = 0
    ending_token_ids: tuple[int, ...] = ()  # masked until the output has min_tokens
    logprobs: int | None = None  # how many alternatives each token's score lists


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """One of a prompt. Between `start` and `end`, tokens are computed otherwise because of it."""

    start: int
    end: int
    digest: bytes  # of all that its features depend on
    places: NDArray[np.int64]  # the positions whose embeddings its features replace
    two_way: bool = False  # its tokens see later ones, so no chunk may end among them
    columns: int = 0  # of its tokens, if rotary positions go by them
    lag: int = 0  # by so much more, rotary positions stay behind after it
    pixels: Any = None  # for the tower


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that has been read and checked."""

    digest: bytes  # of all its numbers
    factors: Any = field(repr=False)  # by projection, whole, in host memory


@dataclass(slots=True)
class Admission:
    """A sequence takes a slot: for the first time, or again after it was preempted."""

    slot: int
    tokens: list[int]
    prompt_len: int
    computed: int  # leading tokens whose KV the cache already holds
    sampling: Sampling
    rotary_len: int = 0  # that scaled RoPE goes by, if not the prompt's
    state_pages: list[int] = field(default_factory=list)
    # A state may resume behind the KV. Until it is past these tokens, no KV is written.
    shared: int = 0
    images: list[Image] = field(default_factory=list)  # with pixels, unless they are computed
    adapter: int = NO_ADAPTER  # its place on the device


class Snapshot(NamedTuple):
    """A copy of a slot's state, which this step makes once it has computed `length` tokens."""

    slot: int
    length: int
    pages: list[int]


class PromptSpan(NamedTuple):
    """Positions of this step at which the prompt's next token is to be scored."""

    ticket: int
    first: int
    end: int
    alternatives: int


class BeamStep(NamedTuple):
    """The live beams of one request. They all compute one token.

    The device then puts the i-th best continuation in the slot of the i-th beam, with its parent's
    tokens and full blocks, and a copy of its partial block. So the next step need not wait.
    """

    tickets: list[int]
    slots: list[int]
    totals: list[float]  # of their log-probabilities so far; NaN if only the device knows
    length: int  # with this token
    common: int  # leading blocks that all of them hold
    width: int
    ending_token_ids: tuple[int, ...]


@dataclass(slots=True)
class Plan:
    """Releases apply first, then admissions, new pages, block loads and copies."""

    releases: list[int] = field(default_factory=list)  # slots
    admissions: list[Admission] = field(default_factory=list)
    # A slot, one of its tables, the index of a block, and the pages from there on.
    new_pages: list[tuple[int, int, int, list[int]]] = field(default_factory=list)

    # One entry for each sequence that runs in this step.
    tickets: list[int] = field(default_factory=list)  # names one stay in a slot; never reused
    slots: list[int] = field(default_factory=list)
    num_new: list[int] = field(default_factory=list)  # tokens to compute
    max_lens: list[int] = field(default_factory=list)  # upper bound of the context after the step
    samples: list[bool] = field(default_factory=list)  # False for a chunk inside the prompt

    page_copies: dict[int, int] = field(default_factory=dict)  # target: source, all read first
    prompt_spans: list[PromptSpan] = field(default_factory=list)
    beams: list[BeamStep] = field(default_factory=list)
    drafting: list[int] = field(default_factory=list)  # entries whose one token drafts follow
    block_loads: list[tuple[list[int], BlockData]] = field(default_factory=list)  # in this order
    block_reads: dict[int, list[int]] = field(default_factory=dict)  # by ticket, after the model
    snapshots: list[Snapshot] = field(default_factory=list)  # those of a slot by length
    adapter_loads: dict[int, Adapter] = field(default_factory=dict)  # by place


class TokenMasks(NamedTuple):
    """The tokens that grammars allow in this step."""

    tickets: list[int]  # that of a drafting sequence comes once more for each draft
    bits: NDArray[np.int32]  # [tickets, words], the lowest bit first


class TokenScore(NamedTuple):
    """From the model's own logits, before any rule or temperature."""

    logprob: float
    rank: int  # 1 is the likeliest
    top_tokens: list[int]
    top_logprobs: list[float]

    def packed(self) -> bytes:
        """A fifth of the memory, and nothing for the garbage collector to walk."""
        layout = _score_layout(len(self.top_tokens))
        return layout.pack(self.logprob, self.rank, *self.top_tokens, *self.top_logprobs)

    @staticmethod
    def unpacked(data: bytes) -> "TokenScore":
        count = len(data) // PACKED_SCORE_BYTES - 1
        logprob, rank, *rest = _score_layout(count).unpack(data)
        return TokenScore(logprob, rank, rest[:count], rest[count:])


@functools.lru_cache
def _score_layout(alternatives: int) -> struct.Struct:
    return struct.Struct(f"=di{alternatives}i{alternatives}d")


class Extension(NamedTuple):
    """A beam and one more token."""

    parent: int  # its place in the `BeamStep`
    token: int
    logprob: float
    rank: int  # 0 if bans hide it


class BeamChoice(NamedTuple):
    """Each list holds the best, up to the width. If a beam's logits are not finite, NaN leads."""

    continued: list[Extension]
    ended: list[Extension]


@dataclass(slots=True)
class StepResult:
    """By ticket, for the sequences that sampled."""

    tokens: dict[int, list[int]]
    failed: list[int]  # their logits were not finite
    scores: dict[int, list[TokenScore]] = field(default_factory=dict)  # of the tokens
    prompt_scores: list[tuple[PromptSpan, list[TokenScore]]] = field(default_factory=list)
    beams: dict[int, BeamChoice] = field(default_factory=dict)  # by the first beam's ticket
    drafted: dict[int, int] = field(default_factory=dict)  # for each that was drafting; may be 0
    blocks: dict[int, BlockData] = field(default_factory=dict)
    vectors: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # of pooled prompts
