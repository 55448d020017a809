import json
import math
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.engines import (
    DEVICE,
    complete,
    greedy,
    metric,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from vllm_rocm import EngineArgs, LLMEngine

PROMPTS = random_prompts(40, 9, 17)
either_way = pytest.mark.parametrize("overlap", "01", ids=["serial", "overlapped"])


def test_the_engine_streams_and_aborts(tiny, llm):
    engine = LLMEngine.from_engine_args(
        EngineArgs(tiny, dtype="float32", num_gpu_blocks_override=32, max_num_seqs=4)
    )
    for name, prompt in zip("ab", PROMPTS, strict=False):
        engine.add_request(name, prompt, greedy(6))
    with pytest.raises(ValueError, match="already in use"):
        engine.add_request("a", [5], greedy())
    seen = []
    while engine.has_unfinished_requests():
        seen += engine.step()
        if seen:
            engine.abort_request(["b", "unknown"])
    expected = complete(llm, PROMPTS[0], greedy(6)).token_ids
    assert [o.outputs[0].token_ids for o in seen if o.request_id == "a"] == [
        expected[: n + 1] for n in range(6)
    ]
    assert [o.request_id for o in seen if o.finished] == ["a"]
    assert metric(engine, "kv_cache_usage_perc") == 0


def test_priorities_decide_the_order(tiny):
    llm = start(tiny, scheduling_policy="priority", max_num_seqs=1)
    outputs = llm.generate(PROMPTS, greedy(2), priority=[2, 0, 1])
    assert [o.prompt_token_ids for o in outputs] == PROMPTS
    assert sorted(range(3), key=lambda i: outputs[i].metrics.scheduled_ts) == [1, 2, 0]


def test_the_prefix_cache_can_be_salted_reset_and_switched_off(tiny):
    def cached(llm, **extra):
        return llm.generate({"prompt_token_ids": PROMPTS[0], **extra}, greedy(2))[
            0
        ].num_cached_tokens

    llm, off = start(tiny), start(tiny, enable_prefix_caching=False)
    assert [cached(llm), cached(llm), cached(llm, cache_salt="mine")] == [0, 32, 0]
    assert llm.reset_prefix_cache()
    assert [cached(llm), cached(off), cached(off)] == [0, 0, 0]


@either_way
def test_logits_that_are_not_finite_fail_that_request_alone(tiny, monkeypatch, overlap):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    llm, poison = start(tiny), 0
    good = [PROMPTS[0], PROMPTS[1]]
    expected = tokens_of(llm, good, greedy())
    llm.reset_prefix_cache()
    worker_of(llm).runner.model.embedding.weight[poison] = math.nan
    # The first good request shares two blocks with the bad one, in the same step.
    bad = [*PROMPTS[0][:35], poison, 5]
    failed, *others = llm.generate(
        [bad, *good], [greedy(allowed_token_ids=[3]), greedy(), greedy()]
    )
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert "not finite" in failed.outputs[0].stop_reason
    assert [other.outputs[0].token_ids for other in others] == expected
    assert tokens_of(llm, good, greedy()) == expected


@either_way
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_leaves_the_llm_usable(tiny, monkeypatch, request, overlap, presses):
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # ignored in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    llm = start(tiny)
    expected = tokens_of(llm, PROMPTS, greedy())
    llm.reset_prefix_cache()
    runner = worker_of(llm).runner

    def interrupted(plan, forward=runner.forward):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        forward(plan)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, greedy())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert metric(llm, "kv_cache_usage_perc") == 0
    assert tokens_of(llm, PROMPTS, greedy()) == expected


def test_deleting_an_llm_frees_its_tensors_at_once(tiny):
    llm = start(tiny)
    llm.generate(PROMPTS, greedy(repetition_penalty=1.1))
    runner = worker_of(llm).runner
    tensors = [weakref.ref(runner.cache.stacks[0]), weakref.ref(runner.model.head.weight)]
    del llm, runner
    assert [tensor() for tensor in tensors] == [None, None]


def test_the_progress_bar_and_the_metrics_count_tokens(tiny, capsys):
    llm = start(tiny)
    llm.generate(PROMPTS, greedy(5))
    assert "3/3" in (bar := capsys.readouterr().err)
    assert "toks/s" in bar
    counts = [
        metric(llm, name) for name in ("prompt_tokens", "generation_tokens", "request_success")
    ]
    assert counts == [66, 15, 3]
    (gaps,) = (m for m in llm.get_metrics() if m.name == "vllm:inter_token_latency_seconds")
    assert gaps.count == gaps.buckets["+Inf"] == 12


def test_a_profile_has_named_ranges(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", str(tmp_path))
    llm = start(tiny)
    llm.start_profile()
    llm.generate(PROMPTS, greedy(2))
    names = {
        event.get("name") for event in json.loads(llm.stop_profile().read_text())["traceEvents"]
    }
    assert names >= {
        f"vllm_rocm.{n}" for n in ("schedule", "forward", "sample", "wait", "update", "detokenize")
    }


def test_vllms_import_paths_work_without_importing_torch():
    code = """
import sys
from vllm_rocm.engine.arg_utils import EngineArgs
from vllm_rocm.engine.llm_engine import LLMEngine
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.inputs import TokensPrompt
from vllm_rocm.outputs import RequestOutput
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_threads_that_share_an_llm_each_get_their_own_answer(llm):
    expected = [tokens_of(llm, [prompt], greedy()) for prompt in PROMPTS]
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda p: tokens_of(llm, [p], greedy()), PROMPTS, timeout=60)) == expected
        )


def test_generate_leaves_the_engines_other_requests_to_their_owner(tiny):
    llm = start(tiny)
    llm.llm_engine.add_request("0", PROMPTS[1], sampling_params=greedy(2))
    assert llm.generate(prompt_token_ids=PROMPTS[:1])[0].request_id == "1"
    assert [output.finished for output in llm.llm_engine.step()] == [False, True]


def test_the_callers_autocast_and_default_type_stay_outside(tiny):
    params = greedy(40, bad_words=["the"], repetition_penalty=1.1)
    expected = tokens_of(start(tiny), PROMPTS, params)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            llm = start(tiny)
            logits = record_logits(worker_of(llm))
            assert tokens_of(llm, PROMPTS, params) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert not torch.equal(logits[0], logits[0].bfloat16().float())


def test_deleting_an_llms_engine_frees_the_model(tiny):
    llm = start(tiny)
    worker = weakref.ref(worker_of(llm))
    del llm.llm_engine
    assert worker() is None
