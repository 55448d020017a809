"""Adapters on the default GPU path."""

import pytest
import torch
import triton

from tests.gpu.test_tuned_path import start_bf16, write_real_shape
from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.engines import greedy, load_oracle, random_prompts, record_logits, worker_of
from vllm_rocm.kernels.triton.early import EARLY

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("rank", [8, 100])
@pytest.mark.parametrize("name", ["qwen3-0.6b-cut", "qwen3.5-9b-cut", "gemma4-e2b-cut"])
def test_bf16_logits_in_graphs_are_within_twice_the_error_of_the_merged_model(
    name, rank, tmp_path, record_property
):
    base = load_oracle(folder := write_real_shape(tmp_path, name))
    pairs = [write_adapter(tmp_path, base, 1, rank), (None, base)]
    pairs.append(write_adapter(tmp_path, base, 2, 3, "v_proj|down_proj"))
    llm = start_bf16(folder, enable_lora=True, max_loras=3, max_lora_rank=rank)
    worker, prompts = worker_of(llm), random_prompts(900, 300, 33)
    assert worker.choices.summary()["add_adapters"] == "triton"
    steps, before = record_logits(worker), worker.runner.graphs.replays
    outputs = adapted_tokens(llm, prompts, greedy(24), [request for request, _ in pairs])
    assert worker.runner.graphs.replays - before == 23
    for row, (_, merged) in enumerate(pairs):
        ids = torch.tensor([prompts[row] + outputs[row][:-1]], device="cuda")
        with torch.no_grad():
            truth = merged.cuda()(ids).logits[0, -24:].cpu()
            for weight in merged.parameters():  # but not the rotary tables
                weight.data = weight.data.bfloat16()
            theirs = merged(ids).logits[0, -24:].float().cpu()
        ours = torch.stack([step[row] for step in steps])
        ratio = float((ours - truth).norm() / (theirs - truth).norm())
        record_property("error ratio", round(ratio, 3))
        assert ratio < 2


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_turns_compile_nothing_and_launching_early_changes_no_bit(
    quantization, tmp_path, monkeypatch
):
    base = load_oracle(folder := write_real_shape(tmp_path, "qwen3-0.6b-cut"))
    requests = [None, *(write_adapter(tmp_path, base, number)[0] for number in range(1, 5))]
    logits, compiled = [], []
    for early in (0, 1):
        monkeypatch.setenv("VLLM_ROCM_EARLY_LAUNCH", str(early))
        options = {"enable_lora": True, "max_loras": 3, "max_num_seqs": 64}
        llm = start_bf16(folder, quantization=quantization, **options)
        assert early or not EARLY
        logits.append(record_logits(worker_of(llm)))
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c))
            for count in (1, 2, 7, 60):
                prompts = random_prompts(*range(20, 20 + count), seed=count)
                adapted_tokens(llm, prompts, greedy(30), (requests * 12)[:count])
    assert compiled == []
    assert torch.equal(*map(torch.cat, logits))
