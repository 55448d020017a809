"""One request to generate: its checks, its turn on the engine, and its reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from random import Random
from typing import ClassVar

from vllm_rocm import checks
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.engine.request_builder import checked_salt
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.long_lists import Pieces
from vllm_rocm.entrypoints.server.protocols.truncation import tokens_kept, truncate
from vllm_rocm.entrypoints.server.protocols.wire import DONE, Json, flag
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.pooling import CANNOT_GENERATE, CANNOT_POOL
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.encoding import too_long
from vllm_rocm.text.reply_form import ReplyForm

# They would change the reply. Those that SamplingParams has, it refuses itself.
_LACKING_FIELDS = (
    *("prompt_embeds", "return_weight_versions", "return_token_offsets"),
    *("audio", "web_search_options", "multi_modal_data"),
)
_MAX_ID_CHARACTERS = 256
QUICK_ITEMS = 4096  # tokens, scores and characters that are worded without leaving the event loop


class Job(ABC):
    """A checked request to generate. Subclasses say how its outputs are worded."""

    PATH: ClassVar[str]
    LACKING_FIELDS: ClassVar[tuple[str, ...]]
    ADDS_SPECIAL_TOKENS: ClassVar[bool] = False
    POOLS: ClassVar[bool] = False
    params: SamplingParams
    _order: Order

    def __init__(self, service: Service, body: Json) -> None:
        if bool(service.engine.pooling) != self.POOLS:
            raise ValueError(CANNOT_POOL if self.POOLS else CANNOT_GENERATE)
        lacking = (*self.LACKING_FIELDS, *_LACKING_FIELDS)
        if refused := [name for name in lacking if body.get(name)]:
            raise ValueError(f"This route does not support {' or '.join(refused)}")
        self._service, self._unique_id, self._arrival = service, uuid.uuid4().hex, time.time()
        self._id = checks.text("request_id", body.get("request_id") or self._unique_id)
        if len(self._id) > _MAX_ID_CHARACTERS:
            raise checks.invalid("request_id", f"{_MAX_ID_CHARACTERS} characters or less", self._id)
        self._model, self.is_streamed = service.check_model(body), flag(body, "stream")
        self._priority = checks.integer("priority", body.get("priority", 0))
        self._salt = checked_salt(body.get("cache_salt"))
        self._tokens_kept = tokens_kept(service, body)
        self._adds_special = flag(body, "add_special_tokens", self.ADDS_SPECIAL_TOKENS)
        self._kv_transfer_params = body.get("kv_transfer_params")
        self._last_fields: Json = {}  # for the whole response, or a stream's chunk of usage
        self._drafts: dict[tuple[int, int], tuple[int, ...]] = {}  # by prompt and sample
        self._prompt_tokens = self._cached_tokens = self._made_tokens = 0
        self._shows_tokens = True
        self.is_cut_by_context = False  # a larger one would have let a choice go on

    def _make_order(
        self, prompts: list[Json], options: Json, max_tokens: object, form: ReplyForm
    ) -> None:
        """`max_tokens` is the caller's, which must fit. A default just ends with the context."""
        limit, kept = self._service.engine.max_model_len, self._tokens_kept
        if kept:
            for prompt in prompts:
                truncate(self._service, prompt, kept, special=self._adds_special)
        longest = max(len(each["prompt_token_ids"]) for each in prompts)
        needed = None if max_tokens is None else checks.integer("max_tokens", max_tokens, 1)
        if longest + (1 if kept else needed or 1) > limit:  # whoever truncates wants no refusal
            raise ApiError(
                400,
                f"{too_long(limit)} {longest} and the output needs {needed or 'at least 1'}",
                "max_tokens" if needed and longest < limit else "prompt",
            )
        prompts = [prompt | {"cache_salt": self._salt} for prompt in prompts]
        if len(prompts) == 1:  # they name the KV of one prompt
            prompts[0]["kv_transfer_params"] = self._kv_transfer_params
        options = options | {"max_tokens": needed or options["max_tokens"]}
        self.params = SamplingParams(**options)
        lora = self._service.adapters.get(self._model)
        self._order = Order(prompts, self.params, self._arrival, self._priority, form, lora=lora)

    def running(
        self, seeds: Random | None = None
    ) -> AbstractAsyncContextManager[list[OutputStream]]:
        """If the request has no seed, each prompt draws one from `seeds`, or else the engine's."""
        drawn = [None if seeds is None else seeds.getrandbits(64) for _ in self._order.prompts]
        return self._service.running(self._unique_id, replace(self._order, seeds=drawn))

    @abstractmethod
    async def response(self, streams: list[OutputStream]) -> Pieces:
        """The whole reply."""

    @abstractmethod
    def chunks(self, streams: list[OutputStream]) -> AsyncIterator[Pieces]:
        """A stream's events, framed. Those that are ready together come together."""

    def last_events(self, error: ApiError | None) -> str:
        return DONE if error is None else error.event(self.PATH)

    def _take_account_of(self, index: int, output: RequestOutput, is_first: bool) -> None:
        room = self._service.engine.max_model_len - len(output.prompt_token_ids)
        wants_more = self.params.max_tokens is None or self.params.max_tokens > room
        for each in output.outputs:
            self.is_cut_by_context |= wants_more and each.finish_reason == "length"
            if each.finish_reason == "error":
                raise ApiError(400, str(each.stop_reason))  # asking again would not help
            if each.spec_decode_metrics is not None:
                self._drafts[index, each.index] = each.spec_decode_metrics.acceptance_histogram
            self._made_tokens += len(each.token_ids) * self._shows_tokens
        if output.kv_transfer_params is not None:
            self._last_fields["kv_transfer_params"] = output.kv_transfer_params
        if is_first:
            self._prompt_tokens += len(output.prompt_token_ids)
            self._cached_tokens += output.num_cached_tokens
