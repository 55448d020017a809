"""The whole boundary between host and device: a plan goes out, a result comes back.

Both are plain data. A plan carries changes only, so it grows with the batch, not the context.
"""

from dataclasses import dataclass, field

# Padding rows read and write this block. The pool hands out the blocks after it.
SCRATCH_BLOCK = 0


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


@dataclass(slots=True)
class Admission:
    """A sequence takes a slot: for the first time, or again after it was preempted."""

    slot: int
    tokens: list[int]
    prompt_len: int
    computed: int  # leading tokens whose KV the cache already holds
    sampling: Sampling


@dataclass(slots=True)
class Plan:
    """Releases apply first, then admissions, then new blocks."""

    releases: list[int] = field(default_factory=list)  # slots
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[tuple[int, int, list[int]]] = field(default_factory=list)  # slot, at, blocks

    # One entry for each sequence that runs in this step.
    tickets: list[int] = field(default_factory=list)  # names one stay in a slot; never reused
    slots: list[int] = field(default_factory=list)
    num_new: list[int] = field(default_factory=list)  # tokens to compute
    max_lens: list[int] = field(default_factory=list)  # upper bound of the context after the step
    samples: list[bool] = field(default_factory=list)  # False for a chunk inside the prompt


@dataclass(slots=True)
class StepResult:
    """By ticket, for the sequences that sampled."""

    tokens: dict[int, list[int]]
    failed: list[int]  # their logits were not finite
