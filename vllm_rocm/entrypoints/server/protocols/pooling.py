"""Embeddings, scores, reranking and classes."""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import partial
from typing import ClassVar, NoReturn

from vllm_rocm import checks
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.job import QUICK_ITEMS, Job
from vllm_rocm.entrypoints.server.protocols.long_lists import LongList, Pieces, pieces_of
from vllm_rocm.entrypoints.server.protocols.prompt_lists import (
    as_prompt_list,
    texts_or_ids,
    within_token_limit,
)
from vllm_rocm.entrypoints.server.protocols.wire import Json, dumps, flag
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import vector_of
from vllm_rocm.pooling import Vector, cosines
from vllm_rocm.pooling_params import PoolingParams
from vllm_rocm.text.pooled_prompts import PooledPrompts, Tokenization, scored_texts

_TOKENIZATION = [field.name for field in fields(Tokenization)]
_PAIRED_FIELDS = (
    *(("queries", "documents"), ("queries", "items")),
    *(("text_1", "text_2"), ("data_1", "data_2")),
)


class PoolingJob(Job):
    POOLS = True
    LACKING_FIELDS = (
        *("messages", "stream", "instruction", "chat_template_kwargs"),
        *("max_tokens_per_query", "max_tokens_per_doc"),
    )
    ID_PREFIX: ClassVar[str]
    LIST_NAME: ClassVar[str] = "data"

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, {k: v for k, v in body.items() if k not in _TOKENIZATION})
        checks.one_of("padding", body.get("padding", "do_not_pad"), ("do_not_pad",))
        assert service.pooled_prompts is not None
        self._pooling = service.pooled_prompts.pooling
        options = Tokenization(**{name: body[name] for name in _TOKENIZATION if name in body})
        task, made = self._read(body, service.pooled_prompts, options)
        activates = body.get("use_activation", body.get("normalize"))  # its older name
        asked = PoolingParams(activates, body.get("dimensions"))
        self.params = self._pooling.checked(asked, task)
        prompts = [prompt | {"cache_salt": self._salt} for prompt in within_token_limit(made)]
        lengths = [len(prompt["prompt_token_ids"]) for prompt in prompts]
        self._prompt_tokens = sum(lengths)
        is_full = service.engine.max_model_len in lengths
        self.is_cut_by_context = is_full and options.truncate_prompt_tokens == -1
        lora = service.adapters.get(self._model)
        self._order = Order(prompts, self.params, self._arrival, self._priority, lora=lora)

    @abstractmethod
    def _read(
        self, body: Json, maker: PooledPrompts, options: Tokenization
    ) -> tuple[str, Iterator[Json]]:
        """The task, and its prompts."""

    @abstractmethod
    def _entries(self, vectors: list[Vector]) -> Iterable[Json]: ...

    async def response(self, streams: list[OutputStream]) -> Pieces:
        vectors = []
        for index, stream in enumerate(streams):
            output = await anext(stream)
            if not len(vector := vector_of(output)):
                raise ApiError(400, f"Prompt {index}: {output.outputs[0].stop_reason}")
            vectors.append(vector)
        whole = partial(self._whole, vectors)
        is_short = len(vectors) * len(vectors[0]) + self._prompt_tokens <= QUICK_ITEMS
        return whole() if is_short else await self._service.write(whole)

    def _whole(self, vectors: list[Vector]) -> Pieces:
        head = {"id": f"{self.ID_PREFIX}-{self._id}", "object": "list", "model": self._model}
        entries = LongList([[dumps(each)] for each in self._entries(vectors)])
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._prompt_tokens)
        return pieces_of(
            head | {"created": int(self._arrival), self.LIST_NAME: entries, "usage": usage}
        )

    def chunks(self, streams: list[OutputStream]) -> NoReturn:
        raise AssertionError("a stream is refused")


class EmbeddingJob(PoolingJob):
    PATH, ID_PREFIX = "/v1/embeddings", "embd"

    def _read(
        self, body: Json, maker: PooledPrompts, options: Tokenization
    ) -> tuple[str, Iterator[Json]]:
        self._format = body.get("encoding_format", "float")
        checks.one_of("encoding_format", self._format, ("float", "base64"))
        checks.one_of("embed_dtype", body.get("embed_dtype", "float32"), ("float32",))
        checks.one_of("endianness", body.get("endianness", "little"), ("native", "little"))
        return "embed", maker.singles(texts_or_ids(body, "input"), options)

    def _entries(self, vectors: list[Vector]) -> Iterable[Json]:
        for index, x in enumerate(vectors):
            shown = x.tolist() if self._format == "float" else base64.b64encode(x.data).decode()
            yield {"index": index, "object": "embedding", "embedding": shown}


class ClassificationJob(PoolingJob):
    PATH, ID_PREFIX = "/classify", "classify"

    def _read(
        self, body: Json, maker: PooledPrompts, options: Tokenization
    ) -> tuple[str, Iterator[Json]]:
        return "classify", maker.singles(texts_or_ids(body, "input"), options)

    def _entries(self, vectors: list[Vector]) -> Iterable[Json]:
        for index, x in enumerate(vectors):
            label = self._pooling.labels[x.argmax()]
            yield {"index": index, "label": label, "probs": x.tolist(), "num_classes": len(x)}


class ScoreJob(PoolingJob):
    PATH, ID_PREFIX = "/v1/score", "score"
    FIELDS: ClassVar[tuple[tuple[str, str], ...]] = _PAIRED_FIELDS

    def _read(
        self, body: Json, maker: PooledPrompts, options: Tokenization
    ) -> tuple[str, Iterator[Json]]:
        names = next((pair for pair in self.FIELDS if body.keys() >= {*pair}), None)
        if names is None:
            raise ValueError(f"The body needs {' and '.join(self.FIELDS[0])}")
        self._queries, self._documents = scored_texts(*(body[name] for name in names))
        for name in names:
            as_prompt_list(body[name], name)  # for its limits
        if (task := maker.pooling.scoring_task) == "classify":
            return task, maker.pairs(self._queries, self._documents, options)
        return task, maker.singles(self._queries + self._documents, options)

    def _scores(self, vectors: list[Vector]) -> list[float]:
        if self._pooling.task == "classify":
            return [float(vector[0]) for vector in vectors]
        return cosines(vectors, len(self._queries))

    def _entries(self, vectors: list[Vector]) -> Iterable[Json]:
        for index, score in enumerate(self._scores(vectors)):
            yield {"index": index, "object": "score", "score": score}


class RerankJob(ScoreJob):
    PATH, ID_PREFIX, LIST_NAME = "/v1/rerank", "rerank", "results"
    FIELDS = (("query", "documents"),)

    def __init__(self, service: Service, body: Json) -> None:
        checks.text("query", body.get("query"))
        self._top = checks.integer("top_n", body.get("top_n", 0), 0) or None
        self._shows_documents = flag(body, "return_documents", default=True)
        super().__init__(service, body)

    def _entries(self, vectors: list[Vector]) -> Iterable[Json]:
        ranked = sorted(enumerate(self._scores(vectors)), key=lambda entry: -entry[1])
        for index, score in ranked[: self._top]:
            shown = {"document": {"text": self._documents[index]}} if self._shows_documents else {}
            yield {"index": index, **shown, "relevance_score": score}


POOLING_JOBS: dict[str, type[Job]] = {
    **{job.PATH: job for job in (EmbeddingJob, ClassificationJob, ScoreJob, RerankJob)},
    "/score": ScoreJob,
    **dict.fromkeys(("/rerank", "/v2/rerank"), RerankJob),
}
