"""The step loop."""

import time
from collections import deque

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core.results import apply_result
from vllm_rocm.core.scheduler import Scheduler
from vllm_rocm.core.sequence import Update
from vllm_rocm.executor.interface import Executor, PendingResult


class EngineCore:
    def __init__(self, config: SchedulerConfig, executor: Executor) -> None:
        self.executor = executor
        self.scheduler = Scheduler(config, executor.pool)
        self._queued: deque[PendingResult] = deque()
        self._steps_ahead = 1 if config.overlap else 0

    def step(self) -> list[Update]:
        """Queue one step and collect one. With overlap, the one collected is the one before."""
        try:
            with self.executor.span("schedule"):
                plan = self.scheduler.schedule(time.monotonic())
            if plan is not None:
                self.executor.forward(plan)
                masks = None
                if tickets := self.scheduler.tickets_with_grammar(plan):
                    # A mask needs the tokens before it. The device has the forward pass meanwhile.
                    self._collect(leaving=0)
                    drafts = self.executor.drafts() if plan.drafting else {}
                    with self.executor.span("masks"):
                        masks = self.scheduler.grammar_masks(tickets, drafts)
                self._queued.append(self.executor.sample(masks))
            self._collect(leaving=self._steps_ahead if plan is not None else 0)
        except BaseException:
            # The scheduler has counted on work that the device may not have done.
            self._queued.clear()
            self.scheduler.restart()
            raise
        return self.scheduler.take_updates()

    def collect_all(self) -> None:
        """Waits for the queued step. The next `step` returns its updates."""
        try:
            self._collect(leaving=0)
        except BaseException:
            self._queued.clear()
            self.scheduler.restart()
            raise

    def _collect(self, leaving: int) -> None:
        while len(self._queued) > leaving:
            with self.executor.span("wait"):
                result = self._queued.popleft()()
            with self.executor.span("update"):
                apply_result(self.scheduler, result)
