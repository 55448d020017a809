"""How to generate, with vLLM's names and defaults."""

import copy
import functools
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from vllm_rocm import checks, structured_outputs
from vllm_rocm.options import takes_vllm_options
from vllm_rocm.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

MAX_SAMPLES = 16384
MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 1024, 2**15
MAX_BEAM_STOP_TOKENS = 256
MAX_BAD_WORDS, MAX_BAD_WORDS_CHARACTERS = 4096, 2**17
MAX_TOKEN_IDS = 2**19  # in a list of them, which is more than any vocabulary
_LARGEST = 1e30  # products of it stay clear of NaN in float32

_IGNORED = ("skip_clone", "flat_logprobs", "extra_args", "stream_interval")
_LACKING: dict[str, tuple[Any, ...]] = {
    "early_stopping": (False,),
    "logprob_token_ids": (),
    "logits_processors": ([],),
    "truncate_prompt_tokens": (),
    "thinking_token_budget": (-1,),
    "repetition_detection": (),
    "watermarking": (False,),
}


class RequestOutputKind(Enum):
    """What each `LLMEngine.step` returns for a request."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


_OUTPUT_KINDS = tuple(RequestOutputKind)


@takes_vllm_options(_IGNORED, _LACKING)
@dataclass
class SamplingParams:
    """docs/api.md describes each field. None means the default, except in `max_tokens`."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_reading_prefix_cache: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    spaces_between_special_tokens: bool = True  # no space is ever added, as with vLLM's tokenizers

    def __post_init__(self) -> None:
        for name, default in _defaults_for_none():
            if (value := getattr(self, name)) is None:
                setattr(self, name, default)
            elif type(default) is bool:
                checks.boolean(name, value)
        checks.one_of("output_kind", self.output_kind, _OUTPUT_KINDS)
        self._check_distribution()
        self._check_token_rules()
        self._check_ending()
        self._check_outputs()
        if self.use_beam_search:
            self._check_beams()

    @property
    def chooses(self) -> bool:
        """Whether the outputs are the best of several, which is known only at the end."""
        return self.use_beam_search or (self.best_of or self.n) > self.n

    def _check_outputs(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        if self.best_of is not None:
            self.best_of = checks.integer("best_of", self.best_of, self.n, MAX_SAMPLES)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, 1 if count is True else count, -1))
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -1e6, 1e6)
        if self.length_penalty != 1 and not self.use_beam_search:
            raise ValueError("length_penalty is for beam search alone")
        if self.guided_decoding is not None and self.structured_outputs is not None:
            raise ValueError("Give either structured_outputs or guided_decoding")
        for name in ("structured_outputs", "guided_decoding"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, structured_outputs.checked(name, given))

    def _check_beams(self) -> None:
        """Beams are ranked by the model's own log-probabilities, and their text comes last."""
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        unsupported = {
            "stop strings": self.stop,
            "penalties": penalties,
            "logit_bias": self.logit_bias,
        }
        if found := [name for name, given in unsupported.items() if given]:
            raise ValueError(f"Beam search does not take {' or '.join(found)}")
        if len(self.stop_token_ids or ()) > MAX_BEAM_STOP_TOKENS:
            raise ValueError(f"Beam search takes at most {MAX_BEAM_STOP_TOKENS} stop_token_ids")

    def _check_distribution(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0, _LARGEST)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
        )
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed  # as in vLLM

    def _check_token_rules(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise checks.invalid("logit_bias", "a dict from token id to bias", self.logit_bias)
            _check_size("logit_bias", len(self.logit_bias), "entries", MAX_TOKEN_IDS)
            self.logit_bias = {
                _bias_token(token): checks.number("a logit_bias value", bias, -math.inf, _LARGEST)
                for token, bias in self.logit_bias.items()
            }
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids must not be empty; use None to allow all")
        self.bad_words = _strings(
            "bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORDS_CHARACTERS
        )

    def _check_ending(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        limit = self.max_tokens or math.inf
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, limit)
        given = self.stop_token_ids
        self.stop_token_ids = [] if given is None else _token_ids("stop_token_ids", given)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _strings("stop", stop, MAX_STOP_STRINGS, MAX_STOP_CHARACTERS)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")

    @classmethod
    def from_optional(cls, **options: Any) -> "SamplingParams":
        return cls(**options)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


# vLLM's is a msgspec struct, and outlines copies it by this list.
SamplingParams.__struct_fields__ = tuple(SamplingParams.__annotations__)  # type: ignore[attr-defined]


@takes_vllm_options((), {"watermarking": (False,)})
@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # has no effect, as in vLLM
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self.to_sampling_params()

    def to_sampling_params(self) -> SamplingParams:
        same = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "beam_width"}
        width = checks.integer("beam_width", self.beam_width, 1, MAX_SAMPLES)
        return SamplingParams(n=width, use_beam_search=True, logprobs=0, **same)


@functools.cache
def _defaults_for_none() -> list[tuple[str, Any]]:
    named = ((field.name, field.default) for field in fields(SamplingParams))
    return [(name, each) for name, each in named if each is not None and name != "max_tokens"]


def _bias_token(token: Any) -> int:
    # JSON keys are strings.
    is_digits = isinstance(token, str) and token.isdecimal()
    return checks.integer("a token id in logit_bias", int(token) if is_digits else token, 0)


def _token_ids(name: str, ids: Any) -> list[int]:
    label, listed = f"a token id in {name}", checks.items(name, ids)
    _check_size(name, len(listed), "entries", MAX_TOKEN_IDS)
    return list(dict.fromkeys(checks.integer(label, each, 0) for each in listed))


def _strings(name: str, values: Any, max_entries: int, max_characters: int) -> list[str]:
    if values is None or not (strings := checks.items(name, values)):
        return []
    _check_size(name, len(strings), "entries", max_entries)
    if not all(checks.text(f"each entry of {name}", string) for string in strings):
        raise ValueError(f"{name} must not hold an empty string")
    _check_size(name, sum(map(len, strings)), "characters in all", max_characters)
    return strings


def _check_size(name: str, size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {unit}; the limit is {limit}")


def fingerprint(params: Any) -> bytes | int:
    """The same only for params of the same values and types, which need only one check."""
    try:
        return pickle.dumps(params)
    except Exception:  # a field may hold anything, such as a local class for a schema
        return id(params)


def checked_copy(params: Any) -> SamplingParams:
    """The caller may have set a field since it was made, and may yet set another.

    In the copy, a constraint is always under `structured_outputs`.
    """
    if not isinstance(params, SamplingParams):
        raise checks.invalid("sampling_params", "a SamplingParams", params)
    (checked := copy.copy(params)).__post_init__()
    if checked.guided_decoding is not None:
        checked.structured_outputs, checked.guided_decoding = checked.guided_decoding, None
    return checked
