"""The made-up steps that an engine on a GPU takes before its first request."""

import pytest

from tests.support.engines import start, worker_of
from vllm_rocm import EngineArgs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.loading.survey import survey
from vllm_rocm.worker.warm_up import warm_up


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_no_step_has_more_tokens_than_kernels_were_chosen_for(tiny, budget, monkeypatch):
    runner = worker_of(_llm := start(tiny, max_num_batched_tokens=budget)).runner
    config = resolve_config(EngineArgs(str(tiny), max_num_batched_tokens=budget))
    sizes, forward = [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda p: sizes.append(sum(p.num_new)) or forward(p))
    warm_up(runner, config.scheduler, survey(config).operations, ())
    assert max(sizes) == budget
