"""Pooling models on the default GPU path."""

import copy

import pytest
import torch
import triton

from tests.support.engines import random_prompts, worker_of
from tests.support.pooling import (
    POOLS,
    embeddings,
    expected_vectors,
    pair_logits,
    pooled_by,
    scores,
    unit,
    write_modules,
    write_pooling_model,
)
from vllm_rocm import LLM, PoolingParams

pytestmark = pytest.mark.gpu

SIZES = {"num_attention_heads": 12, "intermediate_size": 1536, "max_position_embeddings": 514}
SMALL = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
PROMPTS = random_prompts(1, 2, 15, 16, 17, 129, 300, 512, 1)
RAW = {"pooling_params": PoolingParams(use_activation=False)}


def served(llm, monkeypatch, call):
    """What `call` returns, if it compiles nothing, never waits, and reads no unwritten cache."""
    worker, compiled = worker_of(llm), []
    assert worker.runner.graphs is None
    references = {each.name for each in worker.choices.on_references()}
    assert not references & {"prefill_attention", "decode_attention", "rope_and_cache"}
    for stack in worker.runner.cache.stacks:
        stack.fill_(255)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [each["repr"] for each in compiled] == []
    return found


def assert_as_close_as_transformers(found, model, dtype, expected_of):
    """Within twice its error in that type."""
    rounded = copy.deepcopy(model).to("cuda", dtype)
    truth, theirs = expected_of(model), expected_of(rounded)
    assert (found - truth).norm() < 2 * (theirs - truth).norm()


@pytest.mark.parametrize(
    ("kind", "head_size", "dtype"),
    [("bert", 32, "auto"), ("bert", 64, "bfloat16"), ("xlm-roberta", 64, "auto")],
)
def test_an_encoder_runs_on_triton(kind, head_size, dtype, tmp_path, monkeypatch):
    from vllm_rocm.kernels.triton.prefill_attention import _prefill_attention as kernel

    model = write_pooling_model(tmp_path, kind, hidden_size=12 * head_size, **SIZES)
    write_modules(tmp_path, pooled_by(list(POOLS)))
    llm, launches, run = LLM(tmp_path, dtype=dtype, **SMALL), [], kernel.run
    assert worker_of(llm).choices.summary()["prefill_attention"] == "triton"
    assert worker_of(llm).pool.num_pages == 2 * 2048 // 16 + 64
    monkeypatch.setattr(kernel, "run", lambda *a, **k: (launches.append(1), run(*a, **k))[1])
    batches = [PROMPTS, PROMPTS[:1], PROMPTS[2:3], random_prompts(*range(1, 150))]
    found = served(llm, monkeypatch, lambda: torch.cat([embeddings(llm, b) for b in batches]))
    assert len(launches) >= 2 * 7
    prompts = [prompt for batch in batches for prompt in batch]
    rounded = torch.float16 if dtype == "auto" else torch.bfloat16
    assert_as_close_as_transformers(
        found, model, rounded, lambda each: expected_vectors(each, prompts, *POOLS)
    )


def test_a_cross_encoder_with_token_types(tmp_path, monkeypatch):
    model = write_pooling_model(tmp_path, labels=1, hidden_size=384, **SIZES)
    llm, texts = LLM(tmp_path, **SMALL), [f"{n} engines " * (n % 40) for n in range(160)]
    found = served(llm, monkeypatch, lambda: scores(llm, "a fox", texts, **RAW))
    assert_as_close_as_transformers(
        found,
        model,
        torch.float16,
        lambda each: pair_logits(each, llm.get_tokenizer(), "a fox", texts)[:, 0],
    )


def test_a_decoder_in_chunks_and_from_the_cache(tmp_path, monkeypatch):
    model = write_pooling_model(tmp_path, "qwen3", hidden_size=384, head_dim=64, **SIZES)
    llm = LLM(tmp_path, max_num_seqs=16, max_num_batched_tokens=256, num_gpu_blocks_override=256)
    found = served(llm, monkeypatch, lambda: torch.cat([embeddings(llm, PROMPTS) for _ in "12"]))
    assert llm.embed(PROMPTS[6], use_tqdm=False)[0].num_cached_tokens == 288
    assert_as_close_as_transformers(
        found, model, torch.float16, lambda m: unit(expected_vectors(m, PROMPTS * 2, "lasttoken"))
    )


def test_an_encoder_in_fp8(tmp_path, monkeypatch):
    model = write_pooling_model(tmp_path, hidden_size=384, **SIZES)
    llm = LLM(tmp_path, quantization="fp8", **SMALL)
    found = served(llm, monkeypatch, lambda: embeddings(llm, PROMPTS))
    assert (found * unit(expected_vectors(model, PROMPTS, "cls"))).sum(1).min() > 0.99
