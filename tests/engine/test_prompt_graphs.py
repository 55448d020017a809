"""Steps with short prompts replay graphs, whose padding changes no result."""

import pytest
import torch

from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.engines import (
    force_triton,
    greedy,
    load_oracle,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.fake_graphs import fake_graphs
from tests.support.families import MODELS
from tests.support.tiny_models import write_model
from vllm_rocm.sampling_params import BeamSearchParams
from vllm_rocm.worker import graphs

PROMPTS = random_prompts(1, 2, 15, 33, 50, 7, 21)
SIZED_ON_THE_HOST = ("qwen3.5", "qwen3-next", "deepseek", "glm-4.7", "glm-5", "kimi", "minimax-m3")


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    if not torch.cuda.is_available():
        fake_graphs(monkeypatch)
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")


def results(llm):
    """Requests end at different steps, so that later prompts come beside decodes."""
    params = [greedy(3 + index, logprobs=0, prompt_logprobs=0) for index in range(len(PROMPTS))]
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    scores = [at for each in outputs for at in each.prompt_logprobs[1:] + each.outputs[0].logprobs]
    tokens = [each.outputs[0].token_ids for each in outputs]
    return tokens, torch.tensor([next(iter(at.values())).logprob for at in scores])


def assert_same_as_eager(model, **options):
    options = {"max_num_seqs": 3, "max_num_batched_tokens": 24} | options
    graphed, eager = start(model, **options), start(model, enforce_eager=True, **options)
    before = worker_of(graphed).runner.graphs.prompt_replays
    (tokens, scores), (expected_tokens, expected_scores) = results(graphed), results(eager)
    assert tokens == expected_tokens
    torch.testing.assert_close(scores, expected_scores, atol=2e-4, rtol=0)
    return worker_of(graphed).runner.graphs.prompt_replays - before


@pytest.mark.parametrize("name", MODELS)
def test_every_family_gives_the_results_of_eager_steps(name, tmp_path):
    replays = assert_same_as_eager(write_model(tmp_path, MODELS[name][0], **MODELS[name][1]))
    assert replays == 0 if name.startswith(SIZED_ON_THE_HOST) else replays >= 6


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        {"model_impl": "transformers"},
        {"kv_cache_dtype": "fp8"},
        {"max_num_batched_tokens": 2},
    ],
    ids=["drafts", "fallback", "fp8-cache", "two-tokens"],
)
def test_other_settings_do_too(tiny, options):
    assert assert_same_as_eager(tiny, **options) >= 6


def test_tritons_attention_passes_over_idle_rows(tiny, monkeypatch):
    force_triton(monkeypatch, "FLASH", "DECODE_ATTN")
    llm, oracle = start(tiny, max_num_seqs=3, max_num_batched_tokens=16), load_oracle(tiny)
    graphs, prompts = worker_of(llm).runner.graphs, random_prompts(3, 20, 5)
    assert worker_of(llm).choices.summary()["prefill_attention"] == "triton"
    before = graphs.prompt_replays
    assert tokens_of(llm, prompts, greedy(2)) == [oracle_tokens(oracle, p, 2) for p in prompts]
    assert graphs.prompt_replays - before == 2


def test_adapters_and_beams_run_beside_prompts(tiny, llm, tmp_path):
    request, merged = write_adapter(tmp_path, base := load_oracle(tiny))
    graphed = start(tiny, enable_lora=True, max_num_seqs=4, max_num_batched_tokens=24)
    found = adapted_tokens(graphed, PROMPTS[2:6], greedy(5), [request, None] * 2)
    oracles = zip([merged, base] * 2, PROMPTS[2:6], strict=True)
    assert found == [oracle_tokens(*pair, 5) for pair in oracles]
    searches = (each.beam_search(PROMPTS, BeamSearchParams(2, 5)) for each in (graphed, llm))
    ours, eager = ([b.tokens for each in found for b in each.sequences] for found in searches)
    assert ours == eager
    assert worker_of(graphed).runner.graphs.prompt_replays >= 6


def test_a_step_with_more_prompts_than_a_graph_has_rows_runs_eagerly(tiny):
    llm, prompts = start(tiny), random_prompts(*[3] * 9)
    graphs = worker_of(llm).runner.graphs
    before = graphs.prompt_replays
    assert tokens_of(llm, prompts, greedy(2))[:8] == tokens_of(llm, prompts[:8], greedy(2))
    assert graphs.prompt_replays - before == 1


def test_a_lone_sequence_uploads_its_rows_only_now_and_then(tiny, monkeypatch):
    llm, uploads, staged = start(tiny), [], graphs.staged
    monkeypatch.setattr(graphs, "staged", lambda *each: uploads.append(1) or staged(*each))
    expected = tokens_of(start(tiny, enforce_eager=True), PROMPTS[:1], greedy(40))
    assert tokens_of(llm, PROMPTS[:1], greedy(40)) == expected
    assert len(uploads) == 2  # for lengths up to 32, and past that
