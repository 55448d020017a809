"""`LLM`'s methods for pooling models."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, TypeVar

from vllm_rocm import checks
from vllm_rocm.engine.llm_engine import LLMEngine
from vllm_rocm.entrypoints.offline.collector import no_full_collections
from vllm_rocm.inputs import PromptType
from vllm_rocm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestError,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    vector_of,
)
from vllm_rocm.pooling import CANNOT_POOL, Vector, cosines
from vllm_rocm.pooling_params import PoolingParams
from vllm_rocm.text.pooled_prompts import PooledPrompts, Tokenization, scored_texts

Prompts = PromptType | Sequence[PromptType]
Params = PoolingParams | Sequence[PoolingParams] | None
Output = TypeVar("Output", bound=PoolingRequestOutput[Any])
_LACKING = dict.fromkeys(("chat_template", "media_io_kwargs", "mm_processor_kwargs"), ())
_TRUNCATES = (True, "longest_first")


class PoolingMethods(ABC):
    """Each also takes `use_tqdm`, `tokenization_kwargs`, `lora_request` and `cache_salt`."""

    llm_engine: LLMEngine

    @abstractmethod
    def generate(self, *prompts_and_params: Any, **options: Any) -> list[RequestOutput]: ...

    def embed(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """An embedding of each prompt, in order."""
        done = self._pool("embed", _batch(prompts), None, pooling_params, options)
        return _shown(done, EmbeddingRequestOutput, lambda x: EmbeddingOutput(x.tolist()))

    def classify(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Any
    ) -> list[ClassificationRequestOutput]:
        """The probability of each label, for each prompt."""
        done = self._pool("classify", _batch(prompts), None, pooling_params, options)
        return _shown(done, ClassificationRequestOutput, lambda x: ClassificationOutput(x.tolist()))

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: str | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Either of those, as a tensor."""
        import torch

        task = pooling_task or self._pooled_prompts.pooling.task
        done = self._pool(task, _batch(prompts), None, pooling_params, options)
        return _shown(done, PoolingRequestOutput, lambda x: PoolingOutput(torch.from_numpy(x)))

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        """How well each text of `data_2` suits the one text of `data_1`, or its own there."""
        task = self._pooled_prompts.pooling.scoring_task
        queries, documents = scored_texts(data_1, data_2)
        if task == "classify":
            done = self._pool(task, queries, documents, pooling_params, options)
            return _shown(done, ScoringRequestOutput, lambda x: ScoringOutput(_only_entry(x)))
        done = self._pool(task, queries + documents, None, pooling_params, options)
        scores = cosines(list(map(vector_of, done)), len(queries))
        shown = _shown(done, ScoringRequestOutput, lambda _: ScoringOutput(math.nan))
        for index, pair in enumerate(shown[len(queries) :]):
            query, pair.outputs.score = shown[index % len(queries)], scores[index]
            pair.prompt_token_ids = query.prompt_token_ids + pair.prompt_token_ids
            pair.error = pair.error or query.error
        return shown[len(queries) :]

    @cached_property
    def _pooled_prompts(self) -> PooledPrompts:
        engine = self.llm_engine.text_engine
        if (pooling := engine.config.model.pooling) is None:
            raise ValueError(CANNOT_POOL)
        return PooledPrompts(pooling, engine.tokenizer, engine.config.model.max_model_len)

    def _pool(
        self,
        task: str,
        batch: list[Any],
        seconds: list[str] | None,
        params: Params,
        options: dict[str, Any],
    ) -> list[RequestOutput]:
        maker, how = self._pooled_prompts, _take_tokenization(options)
        checked: Any = (
            [maker.pooling.checked(each, task) for each in params]
            if isinstance(params, list | tuple)
            else maker.pooling.checked(params, task)  # type: ignore[arg-type]
        )
        salt = {"cache_salt": options.pop("cache_salt", None)}
        checks.known_options({n: options.pop(n, None) for n in _LACKING}, (), (), _LACKING)
        made = maker.singles(batch, how) if seconds is None else maker.pairs(batch, seconds, how)
        with no_full_collections():
            prompts = [salt | prompt for prompt in made]
        if isinstance(checked, list) and len(checked) != len(prompts):
            raise checks.invalid("pooling_params", f"{len(prompts)} entries long", params)
        done = self.generate(prompts, checked, **options)
        for output, prompt in zip(done, prompts, strict=True):
            output.prompt_token_ids = prompt["prompt_token_ids"]  # the engine's hold their types
        return done


def _batch(prompts: Any) -> list[Any]:
    batch = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def _take_tokenization(options: dict[str, Any]) -> Tokenization:
    """Also from transformers' keywords, and from vLLM's older one."""
    given = dict(options.pop("tokenization_kwargs", None) or {})
    truncation, length = given.pop("truncation", None) or False, given.pop("max_length", None)
    checks.one_of("truncation", truncation, (False, "do_not_truncate", *_TRUNCATES))
    if length and truncation not in _TRUNCATES:
        raise ValueError("max_length needs truncation=True")
    count = options.pop("truncate_prompt_tokens", None)
    given.setdefault("truncate_prompt_tokens", length or -1 if truncation in _TRUNCATES else count)
    names = [field.name for field in fields(Tokenization)]
    known = checks.known_options(given, names, (), {"padding": (False, "do_not_pad")})
    return Tokenization(**{name: value for name, value in known.items() if value is not None})


def _only_entry(vector: Vector) -> float:
    return float(vector[0]) if len(vector) else math.nan


def _shown(
    done: list[RequestOutput], kind: type[Output], worded: Callable[[Vector], Any]
) -> list[Output]:
    shown = []
    with no_full_collections():
        for each in done:
            cause, outputs = each.outputs[0].stop_reason, worded(vector_of(each))
            error = RequestError("not_finite", str(cause)) if cause else None
            about = each.prompt_token_ids, each.num_cached_tokens
            shown.append(kind(each.request_id, outputs, *about, finished=True, error=error))
    return shown
