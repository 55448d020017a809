#!/usr/bin/env python3
"""The engine's host time to send a decode plan to local ranks and collect its result.

The ranks are real processes with no model, so this is the cost of the messages alone.
"""

import argparse
import statistics
import time
from collections.abc import Callable

from vllm_rocm import envs
from vllm_rocm.executor.local_launch import LocalLaunch
from vllm_rocm.executor.multi_rank import MultiRankExecutor, RankState
from vllm_rocm.executor.rank_process import Rank
from vllm_rocm.executor.ranks import Ranks
from vllm_rocm.plan import Plan, StepResult


class Echo:
    def forward(self, plan: Plan) -> None:
        self._tickets = plan.tickets

    def sample(self, masks: None) -> Callable[[], StepResult]:
        tickets = self._tickets
        return lambda: StepResult({ticket: [100_000 + ticket] for ticket in tickets}, [])


def install(rank: Rank) -> None:
    rank.state = RankState(Echo())


def measure(size: int, sequences: int, steps: int) -> tuple[float, float]:
    """Microseconds a step: of the engine's thread, and the median on the clock."""
    ranks = Ranks(LocalLaunch([0] * size), envs.read({"VLLM_TARGET_DEVICE": "cpu"}))
    ranks.ask_all(install)
    executor, rows = MultiRankExecutor(ranks, 0), list(range(sequences))
    plan = Plan(
        new_pages=[(slot, 0, 70, [9000 + slot]) for slot in rows[::16]],
        tickets=[5000 + row for row in rows],
        slots=rows,
        num_new=[1] * sequences,
        max_lens=[1100 + row for row in rows],
        samples=[True] * sequences,
    )
    took, began = [], time.thread_time()
    for _ in range(steps):
        start = time.perf_counter()
        executor.forward(plan)
        assert len(executor.sample(None)().tokens) == sequences
        took.append(time.perf_counter() - start)
    busy = (time.thread_time() - began) / steps
    ranks.close()
    return busy * 1e6, statistics.median(took) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args()
    for size in args.ranks:
        busy, clock = measure(size, args.sequences, args.steps)
        print(f"{size} ranks: {busy:.0f} us of host time a step, {clock:.0f} us there and back")


if __name__ == "__main__":
    import plan_messages  # the ranks find functions by their module's name

    plan_messages.main()
