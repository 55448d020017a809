"""The door: makes a checked request of token ids from what a caller sent, or refuses it."""

import copy
import random
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_rocm import checks
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine.beam_search import BeamSettings
from vllm_rocm.engine.sequence import Request
from vllm_rocm.logger import warn_once
from vllm_rocm.plan import Sampling
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.grammar_compiler import GrammarCompiler
from vllm_rocm.text.tokenizer import encode

_GREEDY_BELOW = 1e-5  # as in vLLM
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_LACKING_KEYS: dict[str, tuple[Any, ...]] = {
    "multi_modal_data": ({},),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
}
_MAX_BAD_WORD_TOKENS = 128
_MAX_BAD_WORD_CHARACTERS = 2048


class RequestBuilder:
    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._model, self._tokenizer = config.model, tokenizer
        self._by_priority = config.args.scheduling_policy == "priority"
        self._vocab_size = config.model.shape.vocab_size
        self._seeds = random.Random(config.args.seed or 0)
        eos = {*config.model.eos_token_ids, getattr(tokenizer, "eos_token_id", None)}
        self._eos_ids = {i for i in eos if i is not None and 0 <= i < self._vocab_size}
        self._grammars = GrammarCompiler(tokenizer, self._vocab_size, self._eos_ids)
        self._max_logprobs, self._max_num_seqs = (
            config.args.max_logprobs,
            config.scheduler.max_num_seqs,
        )

    def build(
        self, request_id: str, prompt: Any, params: SamplingParams | None, priority: int
    ) -> tuple[Request, str | None, SamplingParams]:
        """Returns the request, the prompt's text if it had any, and a private copy of params."""
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams", params)
        params = copy.copy(params)
        params.__post_init__()  # checks again, for the caller may have set a field since
        if params.stop:
            self._need_tokenizer("stop strings")
        if checks.integer("priority", priority) and not self._by_priority:
            warn_once("Priorities have no effect unless scheduling_policy is 'priority'")
        text, tokens, salt = self._read_prompt(prompt)
        room = self._model.max_model_len - len(tokens)
        stop_ids = set(self._in_vocabulary("stop_token_ids", params.stop_token_ids or []))
        grammar = None
        if constraint := params.structured_outputs or params.guided_decoding:
            self._need_tokenizer("structured output")
            grammar = self._grammars.compile(constraint).copy(params.min_tokens)
        # Even with ignore_eos, as in vLLM, min_tokens keeps EOS out of the first tokens.
        ending = stop_ids | self._eos_ids if grammar is None else stop_ids - self._eos_ids
        sampling = self._sampling(params, ending)
        # A grammar that is complete allows nothing but EOS.
        passes_eos = params.ignore_eos and grammar is None
        limit = self._model.rope_rescales_after
        rescaled_for = len(tokens) if limit is not None and len(tokens) > limit else 0
        request = Request(
            request_id=request_id,
            prompt=tokens,
            max_len=len(tokens) + min(params.max_tokens or room, room),
            sampling=sampling,
            stop_token_ids=frozenset(stop_ids if passes_eos else stop_ids | self._eos_ids),
            priority=int(priority) if self._by_priority else 0,
            cache_salt=f"{rescaled_for}:{salt}".encode(),
            reads_prefix_cache=not params.skip_reading_prefix_cache,
            samples=1 if params.use_beam_search else params.best_of or params.n,
            beams=self._beams(params),
            prompt_logprobs=self._alternatives("prompt_logprobs", params.prompt_logprobs),
            grammar=grammar,
        )
        return request, text, params

    def _beams(self, params: SamplingParams) -> BeamSettings | None:
        if not params.use_beam_search:
            return None
        if (width := params.best_of or params.n) > self._max_num_seqs:
            raise ValueError(f"The beam width is {width}, but max_num_seqs is {self._max_num_seqs}")
        return BeamSettings(width, params.length_penalty)

    def _alternatives(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self._vocab_size if asked == -1 else min(asked, self._vocab_size)
        if count > self._max_logprobs >= 0:
            raise ValueError(f"{name} is {asked}, but max_logprobs is {self._max_logprobs}")
        return count

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int], str]:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        keys = (*_PROMPT_KEYS, "kv_transfer_params")
        given = checks.known_options(prompt, keys, (), _LACKING_KEYS)
        text, ids, salt = (given.get(key) for key in _PROMPT_KEYS)
        if ids is None:
            self._need_tokenizer("text prompts")
            ids = encode(self._tokenizer, checks.text("prompt", text), add_special_tokens=True)
        tokens = self._in_vocabulary("prompt_token_ids", checks.items("prompt_token_ids", ids))
        if not tokens:
            raise ValueError("The prompt is empty: it must come to at least one token")
        if len(tokens) >= self._model.max_model_len:
            raise ValueError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for output: "
                f"max_model_len is {self._model.max_model_len}"
            )
        return text, tokens, "" if salt is None else checks.text("cache_salt", salt)

    def _sampling(self, params: SamplingParams, ending_ids: set[int]) -> Sampling:
        bias = params.logit_bias or {}
        self._in_vocabulary("logit_bias", list(bias))
        allowed = self._in_vocabulary("allowed_token_ids", params.allowed_token_ids or [])
        bad = self._bad_sequences(params.bad_words or [])
        ending = ending_ids if params.min_tokens else set()
        banned = {*ending, *(words[0] for words in bad if len(words) == 1)}
        if allowed and banned.issuperset(allowed):
            raise ValueError("bad_words or min_tokens rule out every one of allowed_token_ids")
        logprobs = self._alternatives("logprobs", params.logprobs)
        if params.chooses:  # best_of ranks by them, and a beam's come with its choice
            logprobs = logprobs or (None if params.use_beam_search else 0)
        draws = params.temperature >= _GREEDY_BELOW and not params.use_beam_search
        return Sampling(
            temperature=params.temperature if draws else 0.0,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            min_p=params.min_p,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=tuple(bias.items()),
            allowed_token_ids=tuple(allowed),
            bad_sequences=bad,
            min_tokens=min(params.min_tokens, self._model.max_model_len),
            ending_token_ids=tuple(sorted(ending)),
            logprobs=logprobs,
        )

    def _bad_sequences(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens at the start of a text than after a space. Both are banned."""
        sequences = set()
        for word in words:
            self._need_tokenizer("bad_words")
            if len(word) > _MAX_BAD_WORD_CHARACTERS:
                raise checks.invalid(
                    "A bad word", f"{_MAX_BAD_WORD_CHARACTERS} characters or less", word
                )
            bare = word.lstrip()
            for spelling in (bare, " " + bare) if bare else (word,):
                ids = encode(self._tokenizer, spelling, add_special_tokens=False)
                if len(ids) > _MAX_BAD_WORD_TOKENS:
                    raise checks.invalid(
                        "A bad word", f"{_MAX_BAD_WORD_TOKENS} tokens or less", word
                    )
                sequences.add(tuple(self._in_vocabulary("bad_words", ids)))
        return tuple(sorted(sequences - {()}))

    def _in_vocabulary(self, name: str, ids: list[Any]) -> list[int]:
        try:
            tokens = array("I", ids)  # far quicker than a check of each
            if not tokens or np.frombuffer(tokens, np.uint32).max() < self._vocab_size:
                return tokens.tolist()
        except (TypeError, OverflowError):
            pass
        return [checks.integer(f"a token id in {name}", i, 0, self._vocab_size - 1) for i in ids]

    def _need_tokenizer(self, feature: str) -> None:
        if self._tokenizer is None:
            raise ValueError(f"With skip_tokenizer_init there is no tokenizer for {feature}")
