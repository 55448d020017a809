"""/v1/completions"""

from collections.abc import Iterator
from typing import NamedTuple

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.choices import ChoiceJob
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList
from vllm_rocm.entrypoints.server.protocols.prompt_lists import texts_or_ids, within_token_limit
from vllm_rocm.entrypoints.server.protocols.sampling import sampling_options
from vllm_rocm.entrypoints.server.protocols.truncation import longest_prompt
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.text.encoding import encode_each_within
from vllm_rocm.text.reply_form import ReplyForm


class _Opening(NamedTuple):
    """What each choice of one prompt begins with."""

    prompt_index: int
    text: str
    logprobs: dict[str, LongList]
    fields: Json


_NO_OPENING = _Opening(-1, "", {}, {})


class CompletionJob(ChoiceJob):
    PATH = "/v1/completions"
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    LACKING_FIELDS, ADDS_SPECIAL_TOKENS = ("suffix",), True

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._echo, self._asks_prompt_logprobs = flag(body, "echo"), "prompt_logprobs" in body
        self._repeats_prompt |= self._echo
        self._offsets: dict[int, int] = {}  # by choice, of those that have begun
        self._opening = _NO_OPENING
        options = {"max_tokens": 16} | sampling_options(body, service.engine.sampling_defaults)
        options["logprobs"], max_tokens = body.get("logprobs"), body.get("max_tokens")
        if options["logprobs"] is False:  # chat's spelling
            options["logprobs"] = None
        if self._echo and options["logprobs"] is not None:
            options.setdefault("prompt_logprobs", options["logprobs"])
        if self._echo and max_tokens == 0:  # the prompt alone: one token is made, and not shown
            self._shows_tokens, max_tokens = False, 1
        prompts = within_token_limit(self._prompts(body))
        self._make_order(prompts, options, max_tokens, ReplyForm(thought=None))

    def _prompts(self, body: Json) -> Iterator[Json]:
        given, service = texts_or_ids(body, "prompt"), self._service
        texts = [checks.text("prompt", each) for each in given if isinstance(each, str)]
        tokenizer = service.tokenizer if texts else None  # a server without one takes ids
        limit = longest_prompt(service, body)
        encoded = encode_each_within(tokenizer, texts, limit, add_special_tokens=self._adds_special)
        for each in given:
            if isinstance(each, str):
                yield {"prompt": each, "prompt_token_ids": next(encoded)}
            else:
                yield {"prompt_token_ids": each}

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        if self._opening.prompt_index != prompt_index:
            self._opening = self._opening_of(prompt_index, output)
        for each in output.outputs:
            index, shown = prompt_index * self.params.n + each.index, self._shows_tokens
            text, tokens = (each.text, each.token_ids) if shown else ("", [])
            opening = _NO_OPENING if index in self._offsets else self._opening
            self._offsets.setdefault(index, len(opening.text))
            choice = {
                "index": index,
                "text": opening.text + text,
                "logprobs": None,
                "finish_reason": each.finish_reason if shown else "length",
                "stop_reason": each.stop_reason if shown else None,
                **opening.fields,
            }
            if self._returns_ids:
                choice["token_ids"] = tokens
            if self.params.logprobs is not None:
                made = self._scores.for_completions(tokens, (each.logprobs or [])[: len(tokens)])
                made["text_offset"] = LongList.of(self._output_offsets(index, tokens))
                with_echo = {name: echo + made[name] for name, echo in opening.logprobs.items()}
                choice["logprobs"] = made | with_echo
            shows_each_token = self._returns_ids or self.params.logprobs is not None
            if choice["text"] or each.finish_reason or opening.fields or shows_each_token:
                yield choice

    def _opening_of(self, prompt_index: int, output: RequestOutput) -> _Opening:
        tokens, scores, text = output.prompt_token_ids, output.prompt_logprobs, ""
        logprobs, fields = {}, {}
        if self._echo:
            text = self._echoed(output)
            if self.params.logprobs is not None:
                logprobs = self._scores.for_completions(tokens, scores)
                logprobs["text_offset"] = LongList.of(self._prompt_offsets(text, tokens))
        if self._asks_prompt_logprobs:
            fields["prompt_logprobs"] = self._scores.of_a_prompt(tokens, scores)
        if self._returns_ids:
            fields["prompt_token_ids"] = LongList.of(tokens)
        return _Opening(prompt_index, text, logprobs, fields)

    def _echoed(self, output: RequestOutput) -> str:
        if output.prompt is not None or self._service.vocabulary is None:
            return output.prompt or ""
        return str(self._service.tokenizer.decode(output.prompt_token_ids))

    def _prompt_offsets(self, text: str, tokens: list[int]) -> list[int]:
        """A tokenizer adds what the text lacks: a first token, or a space before the first word."""
        offsets, at, vocabulary = [], 0, self._service.vocabulary
        for token in tokens:
            offsets.append(min(at, len(text)))
            if vocabulary is None:
                continue
            piece = vocabulary.text_of(token)
            if text.startswith(piece, at):
                at += vocabulary.characters_in(token)
            elif token not in vocabulary.special:
                space_was_added = piece.startswith(" ") and not text.startswith(" ", at)
                at += vocabulary.characters_in(token) - space_was_added
        return offsets

    def _output_offsets(self, index: int, tokens: list[int]) -> list[int]:
        offsets, vocabulary = [], self._service.vocabulary
        for token in tokens:
            offsets.append(self._offsets[index])
            if vocabulary and not (self.params.skip_special_tokens and token in vocabulary.special):
                self._offsets[index] += vocabulary.characters_in(token)
        return offsets
