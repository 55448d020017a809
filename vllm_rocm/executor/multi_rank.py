"""An executor whose workers are ranks in other processes.

Every rank gets each plan and runs the same step. Only rank 0 is asked for the result.
"""

import gc
import itertools
import marshal
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine_args import with_absolute_paths
from vllm_rocm.executor.calls import Outcome, packed
from vllm_rocm.executor.interface import Executor, PendingResult
from vllm_rocm.executor.rank_process import Rank
from vllm_rocm.executor.ranks import Ranks
from vllm_rocm.plan import Plan, StepResult, TokenMasks
from vllm_rocm.worker_state import WorkerState


class MultiRankExecutor:
    def __init__(self, ranks: Ranks, pool: PoolShape) -> None:
        """Each rank's state is a `RankState`."""
        self.ranks, self.pool, self._steps = ranks, pool, itertools.count()
        self._state = WorkerState()
        ranks.starting = False

    @staticmethod
    def start(ranks: Ranks, config: EngineConfig) -> "MultiRankExecutor":
        # The config holds the overrides by now, and a function might not unpickle.
        config = replace(config, args=replace(with_absolute_paths(config.args), hf_overrides=None))
        ranks.ask_all(_add_custom_all_reduce, config)
        pools = ranks.ask_all(_start, config, seconds=config.env.ready_timeout)
        return MultiRankExecutor(ranks, pools[0])

    def forward(self, plan: Plan) -> None:
        self.ranks.queue(_forward, plan)

    def drafts(self) -> dict[int, list[int]]:
        return dict(self.ranks.ask_rank_zero(_drafts))

    def sample(self, masks: TokenMasks | None) -> PendingResult:
        # It leaves with the request for a result, which the step loop makes next.
        self.ranks.queue(_sample, step := next(self._steps), masks)
        return partial(self._collect, step)

    def _collect(self, step: int) -> StepResult:
        answer: tuple[StepResult, bytes] = self.ranks.ask_rank_zero(_result, step)
        result, tokens = answer
        result.tokens = marshal.loads(tokens)
        return result

    def check_health(self) -> None:
        self.ranks.check()

    def span(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        self._catch_up()
        ranks, call = self.ranks, packed((method, *arguments), "The call")
        ranks.begin(_call, call)
        is_done = ranks.wait_for_answers(timeout, failed=lambda answer: answer[0].stack)
        answers = sorted(ranks.answers.items())
        if is_done:
            self._catch_up()
        results = [outcome.result(f"On rank {rank}") for rank, (outcome, _) in answers]
        if not is_done:
            raise TimeoutError(f"The call did not end on all ranks in {timeout} s. It goes on.")
        return results

    @property
    def state(self) -> WorkerState:
        self._catch_up()
        return self._state

    def _catch_up(self) -> None:
        """A call that was given up on may yet change the ranks' state."""
        if self.ranks.owe_answers:
            self._state = WorkerState.of_all([state for _, state in self.ranks.end()])


# The rest runs in the ranks.


@dataclass
class RankState:
    executor: Executor
    pending: dict[int, PendingResult] = field(default_factory=dict)  # by step


def _add_custom_all_reduce(rank: Rank, config: EngineConfig) -> None:
    if rank.group is not None:
        rank.group.add_custom_all_reduce(config)


def _start(rank: Rank, config: EngineConfig) -> PoolShape:
    from vllm_rocm.executor.in_process import InProcessExecutor

    # The config has rank 0's device, and this host's firmware may be set otherwise.
    device = replace(config.device, shares_host_memory=rank.device.shares_host_memory)
    config = replace(config, device=device)
    rank.state = RankState(executor := InProcessExecutor(config, rank.group))
    gc.freeze()  # a full collection on one rank would hold up all
    return executor.pool


def _forward(rank: Rank, plan: Plan) -> None:
    rank.state.executor.forward(plan)


def _drafts(rank: Rank) -> Any:
    return rank.state.executor.drafts()


def _sample(rank: Rank, step: int, masks: TokenMasks | None) -> None:
    pending = rank.state.executor.sample(masks)
    if rank.seat.rank == 0:
        rank.state.pending[step] = pending


def _result(rank: Rank, step: int) -> tuple[StepResult, bytes]:
    state: RankState = rank.state
    wanted = state.pending[step]
    state.pending = {later: pending for later, pending in state.pending.items() if later > step}
    result = wanted()  # marshal reads many small lists in half of pickle's time
    return replace(result, tokens={}), marshal.dumps(result.tokens, 2)


def _call(rank: Rank, call: bytes) -> tuple[Outcome, WorkerState]:
    executor: Executor = rank.state.executor
    return Outcome.of(lambda *arguments: executor.call(*arguments)[0], call), executor.state
