"""/v1/completions"""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_rocm import checks
from vllm_rocm.entrypoints.openai.job import Job, prompt_logprobs
from vllm_rocm.entrypoints.openai.protocol import MAX_PROMPTS, Json, finite, flag
from vllm_rocm.entrypoints.openai.sampling import sampling_options
from vllm_rocm.entrypoints.openai.service import Service
from vllm_rocm.logprobs import Logprob, PromptLogprobs
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.text.tokenizer import encode


class CompletionJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        if body.get("suffix"):
            raise ValueError("suffix is not supported")
        self._echo, self._asks_prompt_logprobs = flag(body, "echo"), "prompt_logprobs" in body
        self._offsets: dict[int, int] = {}  # by choice, of those that have begun
        self._prompt_places: PromptLogprobs = []
        options = {"max_tokens": 16} | sampling_options(body, service.engine.sampling_defaults)
        options["logprobs"], max_tokens = body.get("logprobs"), body.get("max_tokens")
        if options["logprobs"] is False:  # chat's spelling
            options["logprobs"] = None
        if self._echo and options["logprobs"] is not None:
            options.setdefault("prompt_logprobs", options["logprobs"])
        if self._echo and max_tokens == 0:  # the prompt alone: one token is made, and not shown
            self._shows_tokens, max_tokens = False, 1
        special = flag(body, "add_special_tokens", default=True)
        prompts = [self._prompt(each, special) for each in _prompts(body.get("prompt"))]
        self._settle(prompts, options, max_tokens)

    def _prompt(self, given: Any, special: bool) -> Json:
        if not isinstance(given, str):
            return {"prompt_token_ids": checks.items("prompt", given)}
        text = self._service.check_length(checks.text("prompt", given))
        ids = encode(self._service.tokenizer, text, add_special_tokens=special)
        return {"prompt": text, "prompt_token_ids": ids}

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        # They come once, and a stream's later choices need them too.
        self._prompt_places = output.prompt_logprobs or self._prompt_places
        for each in output.outputs:
            index, shown = prompt_index * self.params.n + each.index, self._shows_tokens
            text, tokens = (each.text, each.token_ids) if shown else ("", [])
            places: PromptLogprobs = [*(each.logprobs or [])[: len(tokens)]]
            is_first = index not in self._offsets
            self._offsets.setdefault(index, 0)
            echoed = ""
            if is_first and self._echo:
                echoed = self._echoed(output)
                text, tokens = echoed + text, output.prompt_token_ids + tokens
                places = [*self._prompt_places, *places]
            logprobs = None
            if self.params.logprobs is not None:
                echoes = len(output.prompt_token_ids) if is_first and self._echo else 0
                offsets = self._prompt_offsets(echoed, tokens[:echoes])
                self._offsets[index] += len(echoed)
                offsets += self._output_offsets(index, tokens[echoes:])
                logprobs = self._logprobs(tokens, places) | {"text_offset": offsets}
            if text or each.finish_reason or (logprobs and tokens):
                yield {
                    "index": index,
                    "text": text,
                    "logprobs": logprobs,
                    "finish_reason": each.finish_reason if shown else "length",
                    "stop_reason": each.stop_reason if shown else None,
                    **(prompt_logprobs(output) if self._asks_prompt_logprobs else {}),
                }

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
                at += vocabulary.characters_in(token) - (piece[:1] == " " != text[at : at + 1])
        return offsets

    def _output_offsets(self, index: int, tokens: list[int]) -> list[int]:
        offsets, vocabulary = [], self._service.vocabulary
        for token in tokens:
            offsets.append(self._offsets[index])
            if vocabulary and not (self.params.skip_special_tokens and token in vocabulary.special):
                self._offsets[index] += vocabulary.characters_in(token)
        return offsets

    def _logprobs(self, tokens: list[int], places: Sequence[dict[int, Logprob] | None]) -> Json:
        vocabulary = self._service.vocabulary
        spell = vocabulary.unique_text_of if vocabulary else "token_id:{}".format
        return {
            "tokens": list(map(spell, tokens)),
            "token_logprobs": [
                place and finite(place[token].logprob)
                for token, place in zip(tokens, places, strict=True)
            ],
            "top_logprobs": [
                place and {spell(token): finite(each.logprob) for token, each in place.items()}
                for place in places
            ],
        }


def _prompts(given: Any) -> list[Any]:
    """A text, token ids, or a list of either."""
    prompts = [given] if isinstance(given, str) else checks.items("prompt", given)
    if not prompts or not isinstance(prompts[0], str | list):
        return [prompts]
    if len(prompts) > MAX_PROMPTS:
        raise ValueError(f"The request has {len(prompts)} prompts, and the limit is {MAX_PROMPTS}")
    return prompts
