"""One worker, in this process."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.executor.interface import PendingResult
from vllm_rocm.plan import Plan, TokenMasks
from vllm_rocm.worker.isolation import Isolation
from vllm_rocm.worker.worker import Worker
from vllm_rocm.worker_state import WorkerState


class InProcessExecutor:
    def __init__(self, config: EngineConfig, group: Group | None = None) -> None:
        self._isolated = Isolation(config.device)
        with self._isolated():
            self.worker = Worker(config, group or Group())
        self.pool = self.worker.pool
        weakref.finalize(self, self.worker.close).atexit = False

    def forward(self, plan: Plan) -> None:
        with self.span("forward"), self._isolated():
            self.worker.runner.forward(plan)

    def drafts(self) -> dict[int, list[int]]:
        return self.worker.runner.drafts()

    def sample(self, masks: TokenMasks | None) -> PendingResult:
        with self.span("sample"), self._isolated():
            return self.worker.runner.sample(masks)

    def check_health(self) -> None:
        pass  # it cannot die alone

    def span(self, name: str) -> AbstractContextManager[object]:
        return self.worker.profiler.span(name)

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        with self._isolated.in_order():
            return [getattr(self.worker, method)(*arguments)]

    @property
    def state(self) -> WorkerState:
        return self.worker.state
