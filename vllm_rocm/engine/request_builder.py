"""The door: makes a checked request of token ids from what a caller sent, or refuses it."""

import random
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_rocm import checks
from vllm_rocm.cache_layout import PoolShape, pages_for
from vllm_rocm.config import EngineConfig
from vllm_rocm.core.beam_search import BeamSettings
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.core.sequence import NEVER, Request
from vllm_rocm.engine.adapter_store import AdapterStore
from vllm_rocm.logger import warn_once
from vllm_rocm.option_values import image_limit
from vllm_rocm.plan import Adapter, Sampling
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.encoding import encode_within
from vllm_rocm.text.grammar_compiler import GrammarCompiler
from vllm_rocm.text.image_prompts import ImagePrompts, PromptImage
from vllm_rocm.text.output_style import OutputStyle
from vllm_rocm.text.reasoning import Thought
from vllm_rocm.text.reply_form import ReplyForm
from vllm_rocm.text.syntaxes import REASONING_PARSERS, named
from vllm_rocm.text.vocabulary import Vocabulary

LACKING_REQUEST_OPTIONS: dict[str, tuple[Any, ...]] = {
    "tokenization_kwargs": ({},),
    "guided_options_request": (),
}
_GREEDY_BELOW = 1e-5  # as in vLLM
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_LACKING_KEYS: dict[str, tuple[Any, ...]] = {"prompt_embeds": ()}
_MAX_BAD_WORD_TOKENS, _MAX_BAD_WORDS_TOKENS = 128, 2**15
_MAX_BAD_WORD_CHARACTERS = 2048
_MAX_SALT_CHARACTERS = 1024  # as in vLLM
_TAIL_TOKENS = 16  # of a prompt, which show whether it opens a thought


@dataclass(frozen=True)
class Settings:
    """What follows from the sampling parameters alone. Any number of prompts can share it."""

    style: OutputStyle
    sampling: Sampling
    stop_token_ids: frozenset[int]
    form: ReplyForm | None  # None: a thought may come first, unless the prompt has closed it
    grammars: dict[Thought | None, Callable[[], Grammar]]  # filled on demand
    adapter: Adapter | None = None


class RequestBuilder:
    def __init__(self, config: EngineConfig, tokenizer: Any, pool: PoolShape) -> None:
        self._model, self._tokenizer = config.model, tokenizer
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._by_priority = config.args.scheduling_policy == "priority"
        self._thought_tags = named(REASONING_PARSERS, config.args.reasoning_parser, tokenizer)
        self._vocab_size = config.model.shape.vocab_size
        self._seeds = random.Random(config.args.seed or 0)
        eos = {*config.model.eos_token_ids, getattr(tokenizer, "eos_token_id", None)}
        self._eos_ids = {i for i in eos if i is not None and 0 <= i < self._vocab_size}
        self.grammars = GrammarCompiler(tokenizer, self._vocab_size, self._eos_ids)
        model, limit = config.model, image_limit(config.args.limit_mm_per_prompt)
        vision = model.vision or model.why_no_images
        self.image_prompts = ImagePrompts(vision, tokenizer, model.max_model_len, limit)
        self._step_tokens = config.scheduler.max_num_batched_tokens
        self._max_logprobs = config.args.max_logprobs
        self._max_num_seqs, self._pool = config.scheduler.max_num_seqs, pool
        self.adapters = AdapterStore(config)

    def settings(
        self,
        params: SamplingParams,
        form: ReplyForm | None = None,
        lora_request: Any = None,
        *,
        packs_scores: bool = False,
    ) -> Settings:
        """`params` is a `checked_copy`."""
        if params.stop:
            self._need_tokenizer("stop strings")
        if constrained := is_constrained(params, form):
            self._need_tokenizer("structured output")
        stop_ids = frozenset(self._in_vocabulary("stop_token_ids", params.stop_token_ids or []))
        # Even with ignore_eos, as in vLLM, min_tokens keeps EOS out of the first tokens. A grammar
        # sees to that itself, and once it is complete allows nothing but an ending.
        sampling = self._sampling(params, frozenset() if constrained else stop_ids | self._eos_ids)
        if constrained or not params.ignore_eos:
            stop_ids |= self._eos_ids
        markers = form.markers if form else ()
        if constrained and self._thought_tags:
            markers += self._thought_tags.markers  # so that the answer can be told from the thought
        style = OutputStyle(
            params, self._tokenizer, self._vocabulary, markers, packs_scores=packs_scores
        )
        adapter = None if lora_request is None else self.adapters.get(lora_request)
        return Settings(style, sampling, stop_ids, form, {}, adapter)

    def build(
        self, request_id: str, prompt: Any, settings: Settings, priority: int, seed: int | None
    ) -> tuple[Request, str | None, list[PromptImage]]:
        """Returns the request, and the prompt's text and images. A seed in the params wins."""
        if checks.integer("priority", priority) and not self._by_priority:
            warn_once("Priorities have no effect unless scheduling_policy is 'priority'")
        params, (text, tokens, salt, images) = settings.style.params, self._read_prompt(prompt)
        if (seed := seed if params.seed is None else params.seed) is None:
            seed = self._seeds.getrandbits(64)
        room, limit = self._model.max_model_len - len(tokens), self._model.rope_rescales_after
        if uncut := [each.image.end - each.image.start for each in images if each.image.two_way]:
            room = min(room, self._room_beside(max(uncut), len(tokens)))
        # Past that limit, keys depend on the prompt's length, so only equally long ones may share.
        rescaled_for = len(tokens) if limit is not None and len(tokens) > limit else 0
        adapted = f"+{settings.adapter.digest.hex()}" if settings.adapter else ""
        sampling = settings.sampling
        request = Request(
            request_id=request_id,
            prompt=tokens,
            max_len=len(tokens) + min(params.max_tokens or room, room),
            sampling=replace(sampling, seed=seed % 2**64) if sampling.temperature else sampling,
            stop_token_ids=settings.stop_token_ids,
            priority=int(priority) if self._by_priority else 0,
            cache_salt=f"{rescaled_for}{adapted}:{salt}".encode(),
            reads_prefix_cache=not params.skip_reading_prefix_cache,
            num_samples=1 if params.use_beam_search else params.best_of or params.n,
            beams=self._beams(params, len(tokens)),
            prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            grammar=self._grammar(settings, tokens),
            rescales_after=self._model.rope_switches_after or NEVER,
            images=tuple(each.image for each in images),
            adapter=settings.adapter,
        )
        return request, text, images

    def _room_beside(self, uncut: int, prompt_len: int) -> int:
        """For output. After a preemption, the cache holds that during the image's step too."""
        needs = f"The {uncut} tokens of an image must be computed in one step, but"
        if uncut > self._step_tokens:
            raise ValueError(f"{needs} max_num_batched_tokens is {self._step_tokens}")
        if (room := self._pool.longest_in_steps_of(uncut) - prompt_len) < 1:
            raise ValueError(f"{needs} the KV cache is too small for that")
        return room

    def _grammar(self, settings: Settings, prompt: list[int]) -> Grammar | None:
        params, form = settings.style.params, settings.form
        if not is_constrained(params, form):
            return None
        if form is None or form.thought is None:
            may_open, form = form is None, ReplyForm()
            if tags := self._thought_tags:
                thought = tags.after(self._tokenizer.decode(prompt[-_TAIL_TOKENS:]))
                if may_open or thought != "possible":
                    form = ReplyForm(thought, tags=tags)
        if form.thought not in settings.grammars:
            settings.grammars[form.thought] = self.grammars.compile(params, form)
        return settings.grammars[form.thought]()

    def _beams(self, params: SamplingParams, prompt_len: int) -> BeamSettings | None:
        if not params.use_beam_search:
            return None
        if (width := params.best_of or params.n) > self._max_num_seqs:
            raise ValueError(f"The beam width is {width}, but max_num_seqs is {self._max_num_seqs}")
        if width > 1 and (pool := self._pool).state_pages:
            room = pool.num_pages - pages_for(pool.groups, prompt_len)
            if width > (most := room // (pool.state_pages + pool.groups[0].pages)):
                raise ValueError(
                    f"The beam width is {width}, but beside this prompt the KV cache has room for "
                    f"the recurrent states of only {most} beams"
                )
        return BeamSettings(width, params.length_penalty)

    def _num_logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self._vocab_size if asked == -1 else min(asked, self._vocab_size)
        if self._max_logprobs != -1 and count > self._max_logprobs:
            raise ValueError(f"{name} is {asked}, but max_logprobs is {self._max_logprobs}")
        return count

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int], str, list[PromptImage]]:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        prompt = self.image_prompts.expanded(prompt, add_special_tokens=True)
        keys = (*_PROMPT_KEYS, "kv_transfer_params", "images")
        given = checks.known_options(prompt, keys, ("multi_modal_uuids",), _LACKING_KEYS)
        images = given.get("images") or []
        if not (isinstance(images, list) and all(type(each) is PromptImage for each in images)):
            raise ValueError('A prompt takes its images as multi_modal_data={"image": ...}')
        text, ids, salt = (given.get(key) for key in _PROMPT_KEYS)
        if ids is None:
            self._need_tokenizer("text prompts")
            text, max_len = checks.text("prompt", text), self._model.max_model_len
            ids = encode_within(self._tokenizer, text, max_len, add_special_tokens=True)
        tokens = self._in_vocabulary("prompt_token_ids", checks.items("prompt_token_ids", ids))
        if not tokens:
            raise ValueError("The prompt is empty: it must come to at least one token")
        if len(tokens) >= self._model.max_model_len:
            raise ValueError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for output: "
                f"max_model_len is {self._model.max_model_len}"
            )
        return text, tokens, checked_salt(salt), images

    def _sampling(self, params: SamplingParams, ending_ids: frozenset[int]) -> Sampling:
        bias = params.logit_bias or {}
        self._in_vocabulary("logit_bias", list(bias))
        allowed = self._in_vocabulary("allowed_token_ids", params.allowed_token_ids or [])
        bad = self._bad_sequences(params.bad_words or [])
        ending = ending_ids if params.min_tokens else frozenset()
        banned = {*ending, *(words[0] for words in bad if len(words) == 1)}
        if allowed and banned.issuperset(allowed):
            raise ValueError("bad_words or min_tokens rule out every one of allowed_token_ids")
        logprobs = self._num_logprobs("logprobs", params.logprobs)
        if params.chooses:  # best_of ranks by them, and a beam's come with its choice
            logprobs = logprobs or (None if params.use_beam_search else 0)
        is_greedy = params.temperature < _GREEDY_BELOW or params.use_beam_search
        return Sampling(
            temperature=0.0 if is_greedy else params.temperature,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            min_p=params.min_p,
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
        if not words:
            return ()
        self._need_tokenizer("bad_words")
        if len(longest := max(words, key=len)) > _MAX_BAD_WORD_CHARACTERS:
            limit = f"{_MAX_BAD_WORD_CHARACTERS} characters or less"
            raise checks.invalid("A bad word", limit, longest)
        spellings: list[str] = []
        for word in words:
            spellings += (bare, " " + bare) if (bare := word.lstrip()) else (word,)
        found = self._tokenizer(spellings, add_special_tokens=False, verbose=False)["input_ids"]
        for spelling, ids in zip(spellings, found, strict=True):
            if len(ids) > _MAX_BAD_WORD_TOKENS:
                limit = f"{_MAX_BAD_WORD_TOKENS} tokens or less"
                raise checks.invalid("A bad word", limit, spelling)
        sequences = sorted(set(map(tuple, found)) - {()})
        all_ids = self._in_vocabulary("bad_words", [token for ids in sequences for token in ids])
        if len(all_ids) > _MAX_BAD_WORDS_TOKENS:
            raise ValueError(
                f"bad_words has {len(all_ids)} tokens in all, with and without a leading space; "
                f"the limit is {_MAX_BAD_WORDS_TOKENS}"
            )
        return tuple(sequences)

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


def is_constrained(params: SamplingParams, form: ReplyForm | None) -> bool:
    return bool(params.structured_outputs or (form and form.calls))


def checked_salt(salt: Any) -> str:
    if salt is not None and len(checks.text("cache_salt", salt)) > _MAX_SALT_CHARACTERS:
        raise checks.invalid("cache_salt", f"{_MAX_SALT_CHARACTERS} characters or less", salt)
    return salt or ""
