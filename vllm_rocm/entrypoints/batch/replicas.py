"""Runs a batch's lines on several engines. Ray Data schedules them, and retries."""

import asyncio
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from vllm_rocm import envs
from vllm_rocm.entrypoints.batch.answers import Answerer
from vllm_rocm.entrypoints.batch.inputs import Line
from vllm_rocm.entrypoints.batch.results import Result
from vllm_rocm.entrypoints.ray_data import replica_life, start_replica
from vllm_rocm.executor import ray_cluster

_MAX_LINES_A_TASK = 64  # the work that is lost, at most, is a few tasks a replica
_TASKS_A_REPLICA = 32  # at once: 2,048 lines keep the largest default batch fed
_RETRIES = 3
_QUEUED_BYTES = 2**25


class _Replica:
    def __init__(
        self, start: Callable[[], Answerer], replicas: int, inherited: dict[str, str]
    ) -> None:
        envs.change(envs.with_defaults(inherited))
        self._refusal = None
        try:
            self._answerer = start_replica(start, replicas)
        except ValueError as error:  # Ray would try again, and bury it in tracebacks
            self._refusal = str(error)

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        if self._refusal is not None:
            return {"results": pickle.dumps(self._refusal)}
        with replica_life():
            lines = pickle.loads(row["lines"])
            results = await asyncio.gather(*map(self._answerer.answer, lines))
        return {"results": pickle.dumps(results)}


def run_on_replicas(
    start: Callable[[], Answerer],
    lines: Callable[[], Iterator[Line]],
    count: int,
    replicas: int,
    ranks: int,
) -> Iterator[Result]:
    """`lines` gives `count` of them. Only this host reads the input and writes the output."""
    ray_cluster.connect()
    import ray

    gpus = ray_cluster.gpus_for(replicas * ranks, envs.read()) // replicas
    lines_a_task = min(_MAX_LINES_A_TASK, -(-count // (replicas * _TASKS_A_REPLICA)))

    def tasks(_: Any) -> Iterator[dict[str, Any]]:
        rest = lines()
        while some := list(itertools.islice(rest, lines_a_task)):
            yield {"lines": [pickle.dumps(some)]}

    context = ray.data.DataContext.get_current().copy()
    context.target_max_block_size = 1  # so each row is a task, and leaves once it is made
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_QUEUED_BYTES * replicas
    )
    context.enable_progress_bars = context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # their advice is for whoever wrote the pipeline
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with ray.data.DataContext.current(context), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ray_remote_args")  # the extra's bound sees to that
        rows = (
            ray.data.from_items([0])
            .map_batches(tasks, num_cpus=0.001, label_selector=here)
            .map(
                _Replica,
                fn_constructor_args=[start, replicas, envs.for_other_hosts()],
                compute=ray.data.ActorPoolStrategy(
                    size=replicas, max_tasks_in_flight_per_actor=_TASKS_A_REPLICA
                ),
                max_concurrency=_TASKS_A_REPLICA,
                num_gpus=gpus,
                num_cpus=0,
                max_restarts=_RETRIES,
                max_task_retries=_RETRIES,
            )
        )
    try:
        for row in rows.iter_rows():
            if isinstance(results := pickle.loads(row["results"]), str):
                raise ValueError(f"A replica did not start: {results}")
            yield from results
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"A replica failed: {str(error).strip().splitlines()[-1]}") from error
