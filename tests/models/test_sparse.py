"""Sparse attention's indexer within an engine."""

import gc
import weakref

import pytest
import torch

from tests.support.draft_head import add_deepseek_head
from tests.support.engines import (
    PROMPT,
    assert_agrees,
    force_triton,
    greedy,
    load_oracle,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.families import MODELS
from tests.support.tiny_models import edit_weights, write_model
from vllm_rocm import EngineArgs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.layers.indexer import Indexer
from vllm_rocm.layers.latent_attention import LatentAttention
from vllm_rocm.loading.survey import survey
from vllm_rocm.ops import top_k
from vllm_rocm.worker.divergence import compare_with_references
from vllm_rocm.worker.warm_up import warm_up

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def write(folder, name):
    return write_model(folder, MODELS[name][0], **MODELS[name][1])


def test_the_kernels_agree_with_transformers(tmp_path, monkeypatch):
    force_triton(monkeypatch, "INDEXER")
    oracle = load_oracle(write(tmp_path, "deepseek-v3.2"))
    assert_agrees(start(tmp_path), oracle)


@pytest.mark.parametrize("flags", [[], ["INDEXER"]])
def test_slices_chunks_and_drafts_change_no_token(flags, tmp_path, monkeypatch):
    add_deepseek_head(write(tmp_path, "glm-5.2"), "glm-5.2")
    prompts = random_prompts(3, 12, 26)
    expected = tokens_of(start(tmp_path), prompts, greedy(4))
    force_triton(monkeypatch, *flags)
    monkeypatch.setattr(top_k, "_MOST_SCORES", 3 * 48)
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    llm = start(tmp_path, speculative_config=drafts, max_num_batched_tokens=20, max_model_len=48)
    assert tokens_of(llm, prompts, greedy(4)) == expected


def test_a_step_frees_its_choices_without_the_collector(tmp_path, monkeypatch):
    llm = start(write(tmp_path, "glm-5.2"), max_num_batched_tokens=20)
    choices, most_alive, run = [], [], Indexer.run

    def recording(self, x, low_rank, angles, step, count):
        run(self, x, low_rank, angles, step, count)
        choices.append(weakref.ref(step.chosen))
        most_alive.append(sum(each() is not None for each in choices))

    monkeypatch.setattr(Indexer, "run", recording)
    monkeypatch.setattr(gc, "enable", lambda: None)
    gc.disable()
    try:
        tokens_of(llm, random_prompts(3, 100), greedy(8))
    finally:
        monkeypatch.undo()
        gc.enable()
    assert len(choices) > 12
    assert max(most_alive) == 1


@pytest.mark.parametrize("flags", [[], ["INDEXER"]])
def test_a_token_that_is_not_finite_fails_the_request_though_others_could_be_chosen(
    flags, tmp_path, monkeypatch
):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][1] = torch.inf

    force_triton(monkeypatch, *flags)
    edit_weights(model := write(tmp_path, "deepseek-v3.2"), poison)
    engine = start(model).llm_engine
    engine.add_request("fails", {"prompt_token_ids": [*PROMPT[:9], 1, *PROMPT[9:30]]}, greedy(1))
    outputs = [output for _ in range(3) for output in engine.step()]
    assert outputs[-1].outputs[0].finish_reason == "error"


def test_a_wrong_choice_is_blamed_on_the_top_k(tmp_path, monkeypatch):
    from vllm_rocm.kernels.triton import top_k as kernels

    force_triton(monkeypatch, "INDEXER")
    model, right = str(write(tmp_path, "deepseek-v3.2")), kernels.top_k
    config = resolve_config(EngineArgs(model, dtype="float32", skip_tokenizer_init=True))
    assert compare_with_references(config, PROMPT[:11]).first_beyond_tolerance is None
    monkeypatch.setattr(kernels, "top_k", lambda scores, *rest, **o: right(-scores, *rest, **o))
    assert compare_with_references(config, PROMPT[:11]).first_beyond_tolerance.operation == "top_k"


@pytest.mark.parametrize(("name", "top_k"), [("deepseek-v3", None), ("deepseek-v3.2", 64)])
def test_the_warm_up_takes_both_routes_of_prompts_with_full_steps(
    name, top_k, tmp_path, monkeypatch
):
    family, config = MODELS[name]
    write_model(tmp_path, family, **config | {"index_topk": top_k})
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_model_len": 128}
    runner = worker_of(_llm := start(tmp_path, **limits)).runner
    config, expands = resolve_config(EngineArgs(str(tmp_path), **limits)), LatentAttention._expands
    taken = set()

    def noted(layer, batch):
        taken.add((route := expands(layer, batch), int(batch.query_starts[-1])))
        return route

    monkeypatch.setattr(LatentAttention, "_expands", noted)
    warm_up(runner, config.scheduler, survey(config).operations, ())  # as when memory is measured
    assert taken >= {(True, 128), (False, 128)}
