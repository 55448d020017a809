"""An executor whose workers are ranks in other processes.

Every rank gets each plan and runs the same step. Only rank 0 is asked for the result.
"""

import gc
import itertools
import marshal
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine_args import with_absolute_paths
from vllm_rocm.executor.interface import Executor, PendingResult
from vllm_rocm.executor.rank_process import Rank
from vllm_rocm.executor.ranks import Ranks
from vllm_rocm.plan import Plan, StepResult, TokenMasks


class MultiRankExecutor:
    def __init__(self, ranks: Ranks, pool: PoolShape) -> None:
        """Each rank's state is a `RankState`."""
        self.ranks, self.pool, self._steps = ranks, pool, itertools.count()
        ranks.starting = False

    @staticmethod
    def start(ranks: Ranks, config: EngineConfig) -> "MultiRankExecutor":
        # The config holds the overrides by now, and a function might not unpickle.
        config = replace(config, args=replace(with_absolute_paths(config.args), hf_overrides=None))
        ranks.ask_all(_add_custom_all_reduce, config)
        blocks = ranks.ask_all(_start, config, seconds=config.env.ready_timeout)
        return MultiRankExecutor(ranks, blocks[0])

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

    def start_profile(self) -> None:
        self._profile("start_profile")

    def stop_profile(self) -> Path:
        """Each rank writes a trace. This is rank 0's."""
        return Path(self._profile("stop_profile"))

    def _profile(self, method: str) -> Any:
        outcomes = self.ranks.ask_all(_attempt, method)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise errors[0]
        return outcomes[0]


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


def _attempt(rank: Rank, method: str) -> Any:
    try:
        return getattr(rank.state.executor, method)()
    except (RuntimeError, OSError) as error:  # no reason to end the engine
        return error
