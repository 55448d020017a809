"""Compiles a request's constraint with llguidance, or refuses it with the reason."""

import functools
import itertools
import json
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_rocm.engine.grammar import Grammar
from vllm_rocm.structured_outputs import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**20
# llguidance recurses along a grammar's rules, and a stack that overflows ends the process.
_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 2**24, 2**11
_STACK_SIZE_LOCK = threading.Lock()
_REMEMBERED = 256
# The copies of a grammar share its lexer: they take turns at it, and it only grows. So requests
# are dealt over several compilations, which are renewed now and then.
_LANES, _REQUESTS_UNTIL_RENEWAL = 8, 1024
# Sets of tokens that llguidance admits whole. Its own stop at 10 characters, and a string that
# is closer to its maxLength then costs a walk of the whole vocabulary.
_SHORT_STRINGS = [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8)]
# Where a schema holds schemas: as a value or a list of them, or by name.
_NESTED = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")


class GrammarCompiler:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._compile = functools.lru_cache(_REMEMBERED)(self._compile_anew)
        self._tools: tuple[Any, Any] | None = None
        self._requests = itertools.count()
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            count = next(self._requests)
            return self._compile(_source(params), count % _LANES, count // _REQUESTS_UNTIL_RENEWAL)
        except RecursionError:
            raise ValueError("The structured output is refused: it is nested too deeply") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"The structured output is refused: {str(error)[:1000]}") from None

    def _compile_anew(self, source: str, lane: int, age: int) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, threads = self._vocabulary_and_threads()
        limits = LLParserLimits(verbose_errors=False)

        def build() -> Any:
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
            matcher.compute_bitmask()  # a grammar that matches nothing fails only here
            return matcher

        matcher = _with_stack(_STACK_BYTES + _STACK_BYTES_PER_CHARACTER * len(source), build)
        if error := str(matcher.get_error()).replace("<non-verbose/>", "").strip():
            raise ValueError("it matches nothing" if error.startswith("NoExtension") else error)
        return Grammar(matcher, threads, vocabulary.vocab_size, self._eos_ids)

    def _vocabulary_and_threads(self) -> tuple[Any, Any]:
        """They take a second to make, so only an engine that needs them does."""
        from llguidance import LLExecutor, LLTokenizer, hf

        with self._lock:
            if self._tools is None:
                if not self._eos_ids:
                    raise ValueError("the model has no EOS token with which to end")
                size = max(self._vocab_size, len(self._tokenizer))
                slices = [*_SHORT_STRINGS, *LLTokenizer.general_slices()]
                vocabulary = hf.from_tokenizer(self._tokenizer, size, self._eos_ids, slices)
                self._tools = vocabulary, LLExecutor()
            return self._tools


def _with_stack(size: int, work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(size // 2**16 * 2**16)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _source(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if params.choice is not None:
        return str(
            grammar_from("choice", _within_limit(json.dumps(params.choice, ensure_ascii=False)))
        )
    if params.regex is not None:
        return str(grammar_from("regex", _within_limit(params.regex)))
    if params.grammar is not None:
        return str(grammar_from("grammar", _within_limit(params.grammar)))
    schema = {"type": "object"} if params.json_object else params.json
    text = _within_limit(schema if isinstance(schema, str) else json.dumps(dict(schema)))
    if params.disable_additional_properties:
        text = json.dumps(_closed(json.loads(text)))
    spacing: Any = {"whitespace_flexible": not params.disable_any_whitespace}
    if params.whitespace_pattern is not None:
        spacing["whitespace_pattern"] = params.whitespace_pattern
    return str(LLMatcher.grammar_from_json_schema(text, defaults=spacing))


def _within_limit(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        )
    return text


def _closed(schema: Any) -> Any:
    """Objects that list their properties allow no others, unless they say so."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    result = {**schema, **{key: _closed(schema[key]) for key in _NESTED if key in schema}}
    for key in _NAMED:
        if isinstance(schema.get(key), Mapping):
            result[key] = {name: _closed(each) for name, each in schema[key].items()}
    if "properties" in schema or "patternProperties" in schema:
        result.setdefault("additionalProperties", False)
    return result
