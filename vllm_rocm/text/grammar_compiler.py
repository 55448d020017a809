"""Compiles a request's constraint with llguidance, or refuses it with the reason."""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vllm_rocm.core.grammar import Endings, Grammar
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text import grammar_source
from vllm_rocm.text.grammar_trial import (
    SECONDS_FOR_A_LARGE_SCHEMA,
    SECONDS_TO_COMPILE,
    build_matcher,
    tried_source,
)
from vllm_rocm.text.reply_form import ReplyForm

_LARGE_CHARACTERS = 2**15
_UNTRIED_REGEX_CHARACTERS = 512  # a Unicode class of a few characters can take milliseconds
_REMEMBERED, _REMEMBERED_LARGE = 256, 4
# The copies of a grammar share its lexer: they take turns at it, and it only grows. So requests
# are dealt over several compilations, which are renewed now and then.
_LANES, _REQUESTS_UNTIL_RENEWAL = 8, 1024
# Sets of tokens that llguidance admits whole. Its own stop at 10 characters, and a string that
# is closer to its maxLength then costs a walk of the whole vocabulary.
_SHORT_STRINGS = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 4, 6, 8)]
# By a part of llguidance's message, which would name options that callers do not have.
_REASONS = {
    "NoExtension": "it matches nothing",
    "coerce_one_of": "two branches of a oneOf might match the same value, which cannot be ruled "
    "out while generating. Write anyOf instead, or give the union a discriminator",
    "symbols.len()": "it has too many parts. Use fewer tools, properties or rules",
    "initial_lexer_fuel": "its regular expressions are too complex",
}


@dataclass(frozen=True)
class _GrammarKey:
    """Equal ones make the same grammar."""

    description: str
    layout: Any  # all else of the form that matters
    form: ReplyForm = field(compare=False)
    must_try: bool = field(compare=False)
    seconds_to_compile: float = field(compare=False)


class GrammarCompiler:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._compile = functools.lru_cache(_REMEMBERED)(self._compile_anew)
        self._compile_large = functools.lru_cache(_REMEMBERED_LARGE)(self._compile_anew)
        self._source = functools.lru_cache(_REMEMBERED)(self._source_anew)
        self._vocabulary_and_threads: tuple[Any, Any] | None = None
        self._requests = itertools.count()
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams, form: ReplyForm) -> Callable[[], Grammar]:
        """The result gives each request its grammar."""
        constraint = params.structured_outputs
        with _refusing():
            description = grammar_source.described(constraint, form)
            vocabulary, threads = self.vocabulary_and_threads()
        is_large = len(description) > _LARGE_CHARACTERS
        calls = form.calls and (form.calls.syntax, form.calls.only_one, form.calls.strict)
        layout = (form.thought, form.tags, calls)
        is_regex_or_lark = bool(constraint and (constraint.regex or constraint.grammar))
        # A few lines of Lark can expand to millions. Only a schema's cost follows from its size.
        is_large_schema = is_large and not is_regex_or_lark
        seconds = SECONDS_FOR_A_LARGE_SCHEMA if is_large_schema else SECONDS_TO_COMPILE
        must_try = is_large or bool(constraint and constraint.grammar)
        key = _GrammarKey(description, layout, form, must_try, seconds)
        compiled, lanes = (self._compile_large, 1) if is_large else (self._compile, _LANES)
        stop_ids, beams = params.stop_token_ids or (), params.use_beam_search
        endings = Endings(vocabulary.vocab_size, self._eos_ids, stop_ids, beams=beams)

        def grammar() -> Grammar:
            count = next(self._requests)
            with _refusing():
                matcher = compiled(key, count % lanes, count // _REQUESTS_UNTIL_RENEWAL)
            return Grammar(matcher, threads, endings, params.min_tokens)

        return grammar

    def _compile_anew(self, key: _GrammarKey, lane: int, renewals: int) -> Any:
        source = self._source_anew if len(key.description) > _LARGE_CHARACTERS else self._source
        matcher = build_matcher(self.vocabulary_and_threads()[0], source(key))
        if error := str(matcher.get_error()).replace("<non-verbose/>", "").strip():
            raise ValueError(next((_REASONS[part] for part in _REASONS if part in error), error))
        return matcher

    def _source_anew(self, key: _GrammarKey) -> str:
        text, form = key.description, key.form
        markers = form.tags.markers + (form.calls.syntax.MARKERS if form.calls else ())
        specials = {m: token for m in markers if (token := self._special_id(m)) is not None}
        if key.must_try or grammar_source.regex_characters(text) > _UNTRIED_REGEX_CHARACTERS:
            return tried_source(text, form, specials, key.seconds_to_compile)
        return grammar_source.source(text, form, specials)

    def _special_id(self, text: str) -> int | None:
        """llguidance matches such a token by its id alone, and never as text."""
        token = self._tokenizer.backend_tokenizer.token_to_id(text)
        is_special = token is not None and self.vocabulary_and_threads()[0].is_special_token(token)
        return token if is_special else None

    def vocabulary_and_threads(self) -> tuple[Any, Any]:
        """They take up to a second to make, in which no other Python thread runs."""
        from llguidance import LLExecutor, LLTokenizer, hf

        with self._lock:
            if self._vocabulary_and_threads is None:
                if not self._eos_ids:
                    raise ValueError("the model has no EOS token with which to end")
                size = max(self._vocab_size, len(self._tokenizer))
                slices = [*_SHORT_STRINGS, *LLTokenizer.general_slices()]
                vocabulary = hf.from_tokenizer(self._tokenizer, size, self._eos_ids, slices)
                self._vocabulary_and_threads = vocabulary, LLExecutor()
            return self._vocabulary_and_threads


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError("The structured output is refused: it is nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"The structured output is refused: {str(error)[:1000]}") from None
