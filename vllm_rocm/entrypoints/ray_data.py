"""Data parallelism on Ray Data: an engine in each replica."""

import asyncio
import json
import math
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, TypeVar

from vllm_rocm import checks, envs
from vllm_rocm.engine.async_llm_engine import AsyncLLMEngine, EngineDeadError
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.executor.ray_cluster import connect
from vllm_rocm.logger import logger
from vllm_rocm.media.sources import ImageSources
from vllm_rocm.platforms import host_memory, visibility
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text import chat

__all__ = ["LLMPredictor", "connect"]

Started = TypeVar("Started")


class LLMPredictor:
    """For `Dataset.map_batches`. docs/parallel.md describes its columns."""

    def __init__(
        self, model: str, sampling_params: SamplingParams | None = None, **options: Any
    ) -> None:
        options.setdefault("disable_log_stats", True)
        args = EngineArgs(model, **options)
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams) or params.n != 1:
            raise checks.invalid("sampling_params", "a SamplingParams with n=1", params)
        self._params = replace(params, output_kind=RequestOutputKind.FINAL_ONLY)
        self._seeds = (
            _RowSeeds(args.seed) if args.seed is not None and params.seed is None else None
        )
        self._template = chat.read_template(args.chat_template)
        self._images = ImageSources(args)
        # Engines with one seed would repeat each other.
        self._engine = start_replica(lambda: AsyncLLMEngine(replace(args, seed=None)))

    async def __call__(self, batch: Any) -> Any:
        """A dict of arrays or an Arrow table, and the same comes back."""
        is_table = not isinstance(batch, Mapping)
        given = list(batch.column_names if is_table else batch)
        if len(columns := [name for name in ("prompt", "messages") if name in given]) != 1:
            raise ValueError(f"The rows need either a prompt or messages. They have {given}")
        prompts = batch[columns[0]].to_pylist() if is_table else batch[columns[0]]
        settings = [self._params] * len(prompts)
        if self._seeds:
            seeds = self._seeds.of(batch.to_pydict() if is_table else batch)
            settings = [replace(self._params, seed=seed) for seed in seeds]
        with replica_life():
            rows = await asyncio.gather(*map(partial(self._row, columns[0]), prompts, settings))
        for at, name in enumerate(("generated_text", "finish_reason", "error")):
            values = [row[at] for row in rows]
            if is_table:
                batch = batch.drop_columns([name] * (name in given)).append_column(name, [values])
            else:
                batch = {**batch, name: values}
        yield batch

    async def _row(self, column: str, prompt: Any, params: SamplingParams) -> tuple[str, str, str]:
        """No None, for a column of nothing else has no type, and files of it do not join."""
        try:
            if column == "messages":
                prompt = await self._chat_prompt(prompt)
            async for output in self._engine.generate(prompt, params, uuid.uuid4().hex):
                (completion,) = output.outputs
        except ValueError as error:
            return "", "error", str(error)
        failed = completion.finish_reason == "error"
        return (
            completion.text,
            str(completion.finish_reason),
            str(completion.stop_reason) if failed else "",
        )

    async def _chat_prompt(self, messages: Any) -> Any:
        tokenizer, options = await self._engine.get_tokenizer(), {"add_generation_prompt": True}
        image_prompts = self._engine._client.image_prompts  # noqa: SLF001
        rendered = chat.render(tokenizer, messages, self._template, options, image_prompts)
        if not rendered.images:
            return rendered.tokenized(tokenizer)
        pictures = await self._images.pictures(rendered.images)
        return await asyncio.to_thread(rendered.expanded, image_prompts, pictures, None)


class _RowSeeds:
    """From all that a row holds: Ray numbers no rows, and any replica may get any of them."""

    def __init__(self, seed: int) -> None:
        self._seed, self._used = seed, set[int]()

    def of(self, columns: Mapping[str, Any]) -> list[int | None]:
        """None for a row that has a twin, so that the two do not share their noise."""
        rows = zip(*(columns[name] for name in sorted(columns)), strict=True)
        texts = (json.dumps([self._seed, row], default=_plain, sort_keys=True) for row in rows)
        seeds = [Random(text).getrandbits(64) for text in texts]
        unique = {seed for seed, count in Counter(seeds).items() if count == 1} - self._used
        self._used.update(seeds)
        return [seed if seed in unique else None for seed in seeds]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def start_replica(start: Callable[[], Started], replicas: float = math.inf) -> Started:
    """`replicas` is their number in the whole cluster, if that is known."""
    import ray

    from vllm_rocm.platforms import detect

    detect.keep_gpus_from_ray()
    if ray.is_initialized() and detect.gpu_count(envs.read()):
        if not ray.get_gpu_ids():
            raise ValueError(visibility.UNASSIGNED)
        envs.change(_part_of_the_node(replicas))
    return start()


def _part_of_the_node(replicas: float) -> dict[str, str]:
    """Ray may put as many replicas here as there are GPUs for. The first reads the host for all."""
    import ray
    from ray.experimental import internal_kv

    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    key = f"vllm_rocm/spare/{context.get_job_id()}/{node['NodeID']}"
    put, get = internal_kv._internal_kv_put, internal_kv._internal_kv_get  # noqa: SLF001
    put(key, str(host_memory.read().spare), overwrite=False)
    gpus = node["Resources"]["GPU"]
    replicas_here = gpus / context.get_assigned_resources().get("GPU", gpus)
    return host_memory.allot(int(get(key)), min(replicas_here, replicas))


@contextmanager
def replica_life() -> Iterator[None]:
    """A replica ends with its engine. Ray then starts another, and gives it the same rows."""
    try:
        yield
    except EngineDeadError as error:
        logger.error("%s", error)
        os._exit(1)
