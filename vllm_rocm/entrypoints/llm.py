"""The offline API."""

import itertools
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine.interrupts import watching_for_interrupts
from vllm_rocm.engine.llm_engine import LLMEngine
from vllm_rocm.engine.request_builder import LACKING_REQUEST_OPTIONS, Settings
from vllm_rocm.engine.text_engine import TextEngine
from vllm_rocm.engine.training import Trainable
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.offline.collector import no_full_collections
from vllm_rocm.entrypoints.offline.images import with_images_read
from vllm_rocm.entrypoints.offline.pooling import PoolingMethods
from vllm_rocm.entrypoints.offline.progress import Progress
from vllm_rocm.inputs import PromptType
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.media.sources import ImageSources
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from vllm_rocm.pooling import CANNOT_GENERATE
from vllm_rocm.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    checked_copy,
    fingerprint,
)
from vllm_rocm.text import chat

Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None  # one for all prompts, or one each


class LLM(PoolingMethods, Trainable):
    """A model, its tokenizer and its KV cache. The keywords are the fields of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._start(EngineArgs(model=os.fspath(model), **{"disable_log_stats": True, **options}))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        llm = cls.__new__(cls)
        cls._start(llm, engine_args)
        return llm

    def _start(self, args: EngineArgs) -> None:
        self._chat_template = chat.read_template(args.chat_template)
        self._images = ImageSources(args)
        self.llm_engine = LLMEngine(args)
        self.model_config = self.llm_engine.model_config
        self._request_ids = map(str, itertools.count())
        self._lock = threading.RLock()

    @property
    def _engine(self) -> TextEngine:
        """No reference of its own, since vLLM's users free a model with `del llm.llm_engine`."""
        return self.llm_engine.text_engine

    @contextmanager
    def _in_turn(self) -> Iterator[TextEngine]:
        with self._lock:
            yield self._engine

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        prompt_token_ids: Sequence[list[int]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none is run."""
        checks.known_options(options, (), (), LACKING_REQUEST_OPTIONS)
        if prompt_token_ids is not None:  # the older spelling
            if prompts is not None:
                raise ValueError("Give either prompts or prompt_token_ids")
            prompts = prompt_token_ids
        batch = self._batch(prompts, mm_processor_kwargs)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        if isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params] * len(batch)
        all_params = _one_each("sampling_params", sampling_params, batch)
        with self._added(batch, all_params, priority, lora_request) as ids:
            return self._run(ids, use_tqdm)

    def _batch(self, prompts: Any, image_options: Any = None) -> list[Any]:
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        elif not isinstance(prompts, Iterator):
            prompts = checks.items("prompts", prompts)
        marks = self._engine.builder.image_prompts
        batch = with_images_read(prompts, marks, self._images, image_options)
        return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch

    @contextmanager
    def _added(
        self,
        batch: list[Any],
        all_params: list[Any],
        priority: Sequence[int] | None,
        lora_request: Adapters,
    ) -> Iterator[list[str]]:
        """Adds the requests, and gives their ids. If anything goes wrong, it aborts them."""
        priorities = (
            [0] * len(batch) if priority is None else _one_each("priority", priority, batch)
        )
        is_shared = not isinstance(lora_request, list | tuple)
        loras = _one_each(
            "lora_request", [lora_request] * len(batch) if is_shared else lora_request, batch
        )
        with self._lock, no_full_collections(), watching_for_interrupts():
            unused = (name for name in self._request_ids if name not in self._engine.open_requests)
            ids = list(itertools.islice(unused, len(batch)))
            # Made once for the prompts that have equal params and share their adapter.
            settings: dict[tuple[bytes | int, int], Settings] = {}
            distinct = {id(params): params for params in all_params}
            marks = {identity: fingerprint(params) for identity, params in distinct.items()}
            try:
                for index, (name, params) in enumerate(zip(ids, all_params, strict=True)):
                    try:
                        if (key := (marks[id(params)], id(loras[index]))) not in settings:
                            settings[key] = self._settings(params, loras[index])
                        self._engine.add(name, batch[index], settings[key], None, priorities[index])
                    except ValueError as error:
                        where = f"Prompt {index}: " if len(batch) > 1 else ""
                        raise ValueError(f"{where}{error}") from None
                yield ids
            except BaseException:
                self._engine.abort(ids)
                raise

    def _settings(self, given: Any, lora_request: Any) -> Settings:
        params = checked_copy(given)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        return self._engine.builder.settings(params, None, lora_request)

    def _run(
        self,
        ids: list[str],
        use_tqdm: bool | Callable[..., Any],
        meanwhile: Callable[[], object] | None = None,
    ) -> list[RequestOutput]:
        """`meanwhile` is called once, when the device has its first step to work on."""
        engine, wanted = self._engine, set(ids)
        done: dict[str, RequestOutput] = {}
        others: list[RequestOutput] = []  # of requests added to the engine directly
        progress = Progress(use_tqdm, len(ids), engine.stats)
        try:
            while len(done) < len(ids):
                if not engine.has_unfinished_requests():
                    raise RuntimeError("Something else aborted or collected this call's requests")
                before = len(done)
                for output in engine.step():
                    if output.request_id in wanted:
                        done[output.request_id] = output
                    else:
                        others.append(output)
                progress.advance(len(done) - before)
                if meanwhile is not None:
                    meanwhile()
                    meanwhile = None
        finally:
            engine.put_back(others)
            progress.close()
        return [done[request_id] for request_id in ids]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        *,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        if self._engine.config.model.pooling:
            raise ValueError(CANNOT_GENERATE)
        lacking = LACKING_REQUEST_OPTIONS | {"chat_template_content_format": ("auto", "string")}
        checks.known_options(options, (), (), lacking)
        conversations = checks.items("messages", messages)
        if not conversations or isinstance(conversations[0], Mapping):
            conversations = [conversations]
        template_kwargs = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools or None,
            **(chat_template_kwargs or {}),
        }
        template = chat.read_template(chat_template) or self._chat_template
        tokenizer, marks = self.get_tokenizer(), self._engine.builder.image_prompts
        chats = [chat.render(tokenizer, c, template, template_kwargs, marks) for c in conversations]
        prompts = [each if each.images else each.tokenized(tokenizer) for each in chats]
        prompts = self._batch(prompts, mm_processor_kwargs)
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The best `beam_width` continuations of each prompt."""
        checks.known_options(
            {"concurrency_limit": concurrency_limit}, (), ["concurrency_limit"], {}
        )
        if not isinstance(params, BeamSearchParams):
            raise checks.invalid("params", "a BeamSearchParams", params)
        batch, sampling_params = self._batch(prompts), params.to_sampling_params()
        priorities = [priority] * len(batch) if isinstance(priority, int) else priority
        with self._added(batch, [sampling_params] * len(batch), priorities, lora_request) as ids:
            prompt_ids = [self._engine.open_requests[name].prompt_token_ids for name in ids]
            unread = (self._decode(each, params.skip_special_tokens) for each in prompt_ids)
            texts: list[str | None] = []
            outputs = self._run(ids, use_tqdm, meanwhile=lambda: texts.extend(unread))
            return list(map(_with_prompt, outputs, texts))

    def _decode(self, tokens: list[int], skip: bool) -> str | None:
        tokenizer = self._engine.tokenizer
        return None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=skip)

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses when given none: the model's generation config."""
        return SamplingParams(**self.llm_engine.model_config.sampling_defaults)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def get_metrics(self) -> list[Metric]:
        return self.llm_engine.get_metrics()

    def start_profile(self) -> None:
        with self._lock:
            self.llm_engine.start_profile()

    def stop_profile(self) -> Path:
        with self._lock:
            return self.llm_engine.stop_profile()


def _with_prompt(output: RequestOutput, text: str | None) -> BeamSearchOutput:
    return BeamSearchOutput([
        BeamSearchSequence(
            output.prompt_token_ids + beam.token_ids,
            beam.logprobs or [],
            -math.inf if beam.finish_reason == "error" else beam.cumulative_logprob or 0.0,
            None if text is None else text + beam.text,
            beam.finish_reason,
            beam.stop_reason,
        )
        for beam in output.outputs
    ])  # fmt: skip


def _one_each(name: str, values: Any, prompts: list[Any]) -> list[Any]:
    listed = checks.items(name, values)
    if len(listed) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts, but {name} has {len(listed)} entries")
    return listed
