"""Sleep and new weights under real graphs, with the driver's count of memory."""

import gc
import math

import pytest
import torch
import triton
from safetensors.torch import load_file

from tests.gpu.test_tuned_path import start_bf16, write_real_shape
from tests.support.engines import (
    cache_scales,
    greedy,
    load_oracle,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.training import load, trained
from vllm_rocm import SamplingParams

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(300, 33, 5)
CACHE_BYTES = 2**32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_real_shape(tmp_path_factory.mktemp("model"), "qwen3-0.6b-cut")


def start_large(model):
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": CACHE_BYTES}
    return start(model, dtype="bfloat16", skip_tokenizer_init=True, enable_sleep_mode=True, **sizes)


def answers(llm):
    """From an empty prefix cache, so that every step has the same sizes each time."""
    outputs = llm.generate(PROMPTS, greedy(16, logprobs=0), use_tqdm=False)
    assert worker_of(llm).runner.graphs.replays
    return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in outputs]


def free_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def watch_compiles(monkeypatch):
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **c: seen.append(c["repr"]))
    return seen


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_memory_back_to_the_driver(model, level, record_property):
    answers(start_large(model))  # libraries and kernels stay loaded, whoever used them
    before, allocated = free_bytes(), torch.cuda.memory_allocated()
    llm = start_large(model)
    expected = answers(llm)
    for _ in range(3):
        awake = torch.cuda.mem_get_info()[0]
        llm.sleep(level)
        share = (torch.cuda.mem_get_info()[0] - awake) / (before - awake)
        record_property("freed", round(share, 4))
        assert share >= 0.95
        assert torch.cuda.memory_allocated() - allocated < worker_of(llm).weight_bytes / 20
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        assert answers(llm) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-0.6b-cut", {"enable_lora": True}),
        ("qwen3-0.6b-cut", {"quantization": "int4"}),
        ("qwen3-moe-cut", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("qwen3.5-9b-cut", {}),
    ],
    ids=["lora", "int4", "fp8-experts", "recurrent"],
)
def test_waking_gives_the_same_bits_and_compiles_nothing(name, options, tmp_path, monkeypatch):
    folder = write_real_shape(tmp_path, name)
    llm = start_bf16(folder, enable_sleep_mode=True, **options)
    expected, compiled = answers(llm), watch_compiles(monkeypatch)
    llm.sleep(1)
    taken = torch.full([2**28], math.nan, device="cuda")  # so that addresses change
    llm.wake_up()
    assert answers(llm) == expected
    llm.sleep(2)
    del taken
    llm.wake_up(["weights"])
    load(llm, load_file(folder / "model.safetensors", device="cuda").items())
    llm.wake_up(["kv_cache"])
    assert answers(llm) == expected
    assert compiled == []


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_new_weights_from_another_stream_reach_the_graphs(model, cache, tmp_path, monkeypatch):
    new = trained(load_oracle(model, torch.bfloat16))
    new.model.layers[0].self_attn.v_proj.weight.data *= 64
    new.save_pretrained(tmp_path)
    llm, fresh = (start_bf16(folder, kv_cache_dtype=cache) for folder in (model, tmp_path))
    old, expected, compiled = answers(llm), answers(fresh), watch_compiles(monkeypatch)
    graphs, new = worker_of(llm).runner.graphs, new.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        load(llm, ((name, weight.float()) for name, weight in new.named_parameters()))
    assert old != answers(llm) == expected
    assert cache_scales(worker_of(llm)) == cache_scales(worker_of(fresh))
    assert (worker_of(llm).runner.graphs is graphs) == (cache == "auto")
    assert compiled == []


@pytest.mark.parametrize("room", [2**27, CACHE_BYTES // 2], ids=["for-weights", "for-the-cache"])
def test_with_too_little_memory_it_stays_asleep(model, room):
    expected = answers(llm := start_large(model))
    llm.sleep()
    taken = torch.empty(free_bytes() - room, dtype=torch.uint8, device="cuda")
    allocated = torch.cuda.memory_allocated()
    with pytest.raises(RuntimeError, match="stays asleep"):
        llm.wake_up()
    assert llm.is_sleeping()
    assert torch.cuda.memory_allocated() <= allocated
    del taken
    assert llm.wake_up()
    assert answers(llm) == expected


def test_processed_logprobs_never_wait_and_describe_what_is_sampled(model):
    llm = start_bf16(model, logprobs_mode="processed_logprobs")
    params = SamplingParams(max_tokens=30, temperature=0.7, top_k=10, top_p=0.8, logprobs=20)
    tokens_of(llm, PROMPTS, params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for made in (each.outputs[0] for each in outputs):
        for token, scores in zip(made.token_ids, made.logprobs, strict=True):
            assert scores[token].logprob > -math.inf
            total = sum(math.exp(each.logprob) for each in scores.values())
            assert total == pytest.approx(1, abs=1e-4)
