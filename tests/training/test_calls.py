"""Calls to workers, wherever those are. One that fails leaves the engine alive."""

import asyncio
import threading

import pytest
import torch

from tests.support.engines import PROMPT, greedy, load_oracle, oracle_tokens, start, tokens_of
from tests.support.families import MODELS
from tests.support.tiny_models import write_model
from tests.support.training import EXTENSION, rank_plus, trained
from vllm_rocm import AsyncLLMEngine, EngineArgs

OPTIONS = {"worker_extension_cls": EXTENSION, "enable_sleep_mode": True}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **MODELS["qwen3-moe"][1])


@pytest.fixture(scope="module")
def ranks(experts):
    placement = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    if torch.cuda.is_available():
        placement |= {"device_ids": [0, 0], "disable_custom_all_reduce": True}
    return start(experts, **placement, **OPTIONS)


def assert_runs(llm, model):
    assert tokens_of(llm, [PROMPT], greedy(6)) == [oracle_tokens(model, PROMPT, 6)]


def test_in_process_anything_can_be_passed(tiny):
    llm, lock = start(tiny, **OPTIONS), threading.Lock()
    assert llm.collective_rpc(lambda worker, x: x, args=(lock,)) == [lock]
    assert llm.collective_rpc("describe")[0][:2] == ("hello", 0)
    assert llm.apply_model(lambda model: model.load_weights([])) == [set()]
    with pytest.raises(KeyError, match="only here"):
        llm.collective_rpc("fail_on", args=(0,))
    assert_runs(llm, load_oracle(tiny))
    config = llm.model_config
    assert (config.dtype, config.get_vocab_size(), config.model) == (torch.float32, 384, str(tiny))
    assert llm.llm_engine.tokenizer is llm.get_tokenizer()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no.such.Class", "module.Class"),
        ("os.getcwd", "must name a class"),
        ("vllm_rocm.worker.handle.RunnerHandle", "defines get_model"),
    ],
)
def test_a_bad_extension_is_refused(tiny, name, message):
    with pytest.raises(ValueError, match=message):
        start(tiny, worker_extension_cls=name)


def test_each_rank_answers(ranks):
    found = ranks.collective_rpc("describe", kwargs={"greeting": "hi"})
    assert [(*each[:2], each[3]) for each in found] == [("hi", r, torch.float32) for r in (0, 1)]
    assert ranks.llm_engine.collective_rpc(rank_plus, args=(10,)) == [10, 11]
    with pytest.raises(AttributeError, match="Use collective_rpc"):
        _ = ranks.llm_engine.model_executor.driver_worker


@pytest.mark.parametrize(
    ("method", "args", "kind", "message"),
    [
        ("fail_on", (1,), KeyError, "only here"),
        ("fail_on", (0, True), RuntimeError, "OddError: an odd error"),
        ("nonsense", (), ValueError, "no method 'nonsense'"),
        ("describe", (1, 2), TypeError, "positional"),
        ("describe", (threading.Lock(),), ValueError, "The call cannot be sent"),
        ("unpicklable", (), ValueError, "The result cannot be sent"),
    ],
)
def test_ranks_outlive_a_call_that_fails(ranks, experts, method, args, kind, message):
    with pytest.raises(kind, match=message):
        ranks.collective_rpc(method, args=args)
    assert_runs(ranks, load_oracle(experts))


def test_ranks_sleep_and_take_new_weights_however_long_that_takes(ranks, experts, monkeypatch):
    new = trained(load_oracle(experts))
    *firsts, last = sorted(new.named_parameters(), key=lambda pair: "experts" in pair[0])
    ranks.sleep(2)
    ranks.wake_up()
    with monkeypatch.context() as patch:
        patch.setattr(ranks._engine.executor.ranks, "_step_timeout", 0.01)
        ranks.collective_rpc("load_slowly", args=(0.2, firsts))
    with pytest.raises(RuntimeError, match="have not been loaded again"):
        assert_runs(ranks, new)
    ranks.collective_rpc("update_weight", args=last)
    assert_runs(ranks, new)
    old = load_oracle(experts)
    with pytest.raises(TimeoutError):
        ranks.collective_rpc("load_slowly", 0, args=(1, list(old.named_parameters())))
    ranks.llm_engine.check_health()
    assert_runs(ranks, old)


def test_the_async_engine_keeps_requests_over_sleep_and_new_weights(tiny):
    new = trained(load_oracle(tiny))
    sizes = {"dtype": "float32", "num_gpu_blocks_override": 64, "max_num_seqs": 4}
    engine = AsyncLLMEngine(EngineArgs(str(tiny), **sizes, **OPTIONS))

    async def run(name):
        return [each async for each in engine.generate(PROMPT, greedy(6), name)][-1].outputs[0]

    async def waiting(name):
        task = asyncio.create_task(run(name))
        while not any(m.value for m in await engine.get_metrics() if m.name.endswith("_waiting")):
            assert not task.done()
        return task

    async def main():
        await run("fills the prefix cache")
        with pytest.raises(KeyError, match="only here"):
            await engine.collective_rpc("fail_on", args=(0,))
        with pytest.raises(ValueError, match="The result cannot be sent"):
            await engine.collective_rpc("unpicklable")
        with pytest.raises(asyncio.TimeoutError):
            await engine.collective_rpc("load_slowly", 0.01, (0.5, []))
        await engine.pause_generation()
        aborted = await waiting("aborted")
        await engine.sleep(2)
        assert (await aborted).finish_reason == "abort"
        kept = await waiting("kept")
        await engine.resume_generation()
        assert await engine.is_sleeping()
        assert await engine.wake_up()
        with pytest.raises(ValueError, match="have not been loaded again"):
            await run("too early")
        await engine.collective_rpc("load_slowly", args=(0, list(new.named_parameters())))
        assert (await kept).token_ids == oracle_tokens(new, PROMPT, 6)

    try:
        asyncio.run(asyncio.wait_for(main(), 120))
    finally:
        engine.shutdown()
