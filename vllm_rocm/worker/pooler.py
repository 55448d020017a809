"""Takes the sampler's place in a pooling model: from a step's hidden states to vectors."""

from collections.abc import Callable

import numpy as np

from vllm_rocm.kernels.transfer import download_pieces, upload
from vllm_rocm.layers.pooling_head import PoolingHead
from vllm_rocm.plan import Plan, StepResult, TokenMasks
from vllm_rocm.worker.step_layout import Rows
from vllm_rocm.worker.step_sampler import Forward, PendingResult


class Pooler:
    def __init__(self, head: PoolingHead) -> None:
        self._head = head

    def prepare(
        self, plan: Plan, rows: Rows, order: list[int], output: Forward, *_: object
    ) -> Callable[[TokenMasks | None], PendingResult]:
        """As `StepSampler.prepare`."""
        hidden, starts = output.last_hidden, np.arange(len(order) + 1)
        if self._head.reads_every_token:
            assert plan.num_new == plan.max_lens, "the scheduler cuts no such prompt"
            hidden, starts[1:] = output.hidden, rows.num_new.cumsum()
        pooled = self._head(hidden, upload(starts, hidden.device))
        wait = download_pieces([pooled], len(order))

        def result() -> StepResult:
            vectors, found = wait(), StepResult({}, [])
            are_finite = np.isfinite(vectors).all(axis=1).tolist()
            for entry, vector, is_finite in zip(order, vectors, are_finite, strict=True):
                if plan.samples[entry] and is_finite:
                    found.vectors[plan.tickets[entry]] = vector
                elif plan.samples[entry]:
                    found.failed.append(plan.tickets[entry])
            return found

        return lambda _: result
