"""What the histograms and counters say of samples, aborts, preemption and cached prompts."""

import pytest

from tests.support.engines import PROMPT, greedy, metric, random_prompts, start, tokens_of
from vllm_rocm import SamplingParams
from vllm_rocm.metrics import Histogram


def histograms(llm):
    found = (each for each in llm.get_metrics() if isinstance(each, Histogram))
    return {each.name.removeprefix("vllm:"): each for each in found}


def finished(llm):
    found = (each for each in llm.get_metrics() if each.name == "vllm:request_success")
    return {each.labels["finished_reason"]: each.value for each in found if each.value}


def test_each_sample_counts_as_a_request(tiny):
    llm = start(tiny)
    params = SamplingParams(n=6, seed=1, max_tokens=6, stop_token_ids=list(range(60)))
    outputs = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs
    lengths, reasons = [len(o.token_ids) for o in outputs], [o.finish_reason for o in outputs]
    assert finished(llm) == {reason: reasons.count(reason) for reason in ("stop", "length")}
    found = histograms(llm)
    expected = {
        "request_prompt_tokens": (6, 6 * len(PROMPT)),
        "request_generation_tokens": (6, sum(lengths)),
        "request_max_num_generation_tokens": (1, 6),
    }
    assert {name: (found[name].count, found[name].sum) for name in expected} == expected
    assert found["inter_token_latency_seconds"].count == sum(lengths) - 6
    assert found["time_to_first_token_seconds"].count == 6
    assert found["iteration_tokens_total"].sum == len(PROMPT) + sum(lengths)
    assert metric(llm, "prompt_tokens") == 6 * len(PROMPT)
    buckets = found["request_prompt_tokens"].buckets
    assert (buckets["20.0"], buckets["50.0"]) == (0, 6)


def test_preemption_counts_nothing_twice_and_the_phases_add_up(tiny):
    llm = start(tiny, num_gpu_blocks_override=8, block_size=16)
    outputs = llm.generate(random_prompts(30, 30, 30), greedy(40), use_tqdm=False)
    assert metric(llm, "num_preemptions")
    found, times = histograms(llm), [output.metrics for output in outputs]
    assert {each.count for name, each in found.items() if "request" in name} == {3}
    decode = sum(t.last_token_ts - t.first_token_ts for t in times)
    expected = {
        "request_prompt_tokens": 90,
        "request_generation_tokens": 120,
        "request_queue_time_seconds": sum(t.scheduled_ts - t.queued_ts for t in times),
        "request_prefill_time_seconds": sum(t.first_token_ts - t.scheduled_ts for t in times),
        "request_inference_time_seconds": sum(t.last_token_ts - t.scheduled_ts for t in times),
        "request_decode_time_seconds": decode,
        "inter_token_latency_seconds": decode,
        "request_time_per_output_token_seconds": decode / 39,
    }
    assert {name: found[name].sum for name in expected} == pytest.approx(expected)


def test_a_cached_prompt_counts_whole_but_not_as_work(tiny):
    llm = start(tiny, block_size=16)
    for _ in range(2):
        tokens_of(llm, [PROMPT], greedy(1))
    found = histograms(llm)
    assert (found["request_prompt_tokens"].sum, metric(llm, "prefix_cache_hits")) == (80, 32)
    assert found["iteration_tokens_total"].sum == 80 - 32 + 2
    assert found["request_time_per_output_token_seconds"].sum == 0


def test_an_abort_is_counted_and_leaves_no_times(tiny):
    llm = start(tiny)
    engine = llm.llm_engine
    engine.add_request("running", PROMPT, greedy(50, n=2))
    for _ in range(4):
        engine.step()
    engine.add_request("waiting", PROMPT, greedy(50))
    engine.abort_request(["running", "waiting"])
    assert finished(llm) == {"abort": 3}
    assert {each.count for name, each in histograms(llm).items() if "request" in name} == {0}
