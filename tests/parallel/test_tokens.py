"""Ranks in processes of their own give one rank's float32 tokens."""

import pytest
import torch

from tests.support import ranks as commands
from tests.support.draft_head import add_deepseek_head, write_model_with_head
from tests.support.engines import (
    PROMPT,
    SMOL,
    cache_scales,
    first_logits,
    greedy,
    metric,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.families import MODELS
from tests.support.fp8_models import write_fp8_model
from tests.support.ranks import EIGHT_HEADS, ranks_of, start_on
from tests.support.tiny_models import edit_weights, write_model
from vllm_rocm import SamplingParams

pytestmark = pytest.mark.xdist_group("ranks")
PROMPTS = random_prompts(1, 16, 33)
EXPERTS = [name for name in MODELS if any(key.endswith("experts") for key in MODELS[name][1])]


@pytest.fixture(scope="module", autouse=True)
def _on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        yield


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("first"), **EIGHT_HEADS)
    ranks = ranks_of(start(model, tensor_parallel_size=request.param))
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    ("name", "whole_experts"),
    [*((n, False) for n in MODELS if "rope" not in n), *((n, True) for n in EXPERTS)],
)
def test_every_family(ranks, name, whole_experts, tmp_path):
    """With 2 KV heads, 4 ranks replicate them."""
    kind, sizes = MODELS[name]
    counts = {key: 8 for key in sizes if whole_experts and key.endswith("experts")}
    model = write_model(tmp_path, kind, **sizes | counts | EIGHT_HEADS)
    one = start(model)
    many = start_on(ranks, model, enable_expert_parallel=whole_experts, max_num_batched_tokens=20)
    assert tokens_of(many, PROMPTS, greedy(8)) == tokens_of(one, PROMPTS, greedy(8))
    assert max(ranks.ask_all(commands.weight_bytes)) < 0.7 * worker_of(one).weight_bytes


def test_one_kv_head_with_beams_samples_scores_and_grammars(ranks, tmp_path):
    model = write_model(tmp_path, num_key_value_heads=1, **EIGHT_HEADS)
    params = [
        SamplingParams(n=3, use_beam_search=True, max_tokens=6),
        SamplingParams(n=2, seed=3, top_p=0.9, frequency_penalty=1, logprobs=2, prompt_logprobs=1),
        SamplingParams(seed=1, structured_outputs={"regex": "[a-f]{9}"}),
    ]
    one, many = (
        [
            each
            for output in llm.generate(PROMPTS, params, use_tqdm=False)
            for each in output.outputs
        ]
        for llm in (start(model), start_on(ranks, model))
    )
    assert [each.token_ids for each in many] == [each.token_ids for each in one]
    assert [each.cumulative_logprob for each in many] == pytest.approx(
        [each.cumulative_logprob for each in one], abs=1e-4
    )


@pytest.mark.parametrize(
    ("dialect", "model_type", "whole_experts"),
    [
        ("fp8-block", "llama", False),
        ("compressed-channel", "llama", False),
        ("fp8-tensor", "mixtral", False),
        ("fp8-block", "mixtral", False),
        ("fp8-block", "mixtral", True),
    ],
)
def test_fp8(ranks, dialect, model_type, whole_experts, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
    if dialect == "fp8-block" and not whole_experts:  # a share must be whole blocks
        sizes["intermediate_size"] = 512
    fp8, wide = write_fp8_model(tmp_path, dialect, model_type, **sizes)
    expected = first_logits(wide)
    for quantized_inputs in ("0", "1"):
        monkeypatch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", quantized_inputs)
        many = start_on(ranks, fp8, enable_expert_parallel=whole_experts)
        ranks.ask_all(commands.keep_logits)
        tokens_of(many, [PROMPT], greedy(1))
        first, *others = (torch.tensor(each[0]) for each in ranks.ask_all(commands.kept_logits))
        assert all(torch.equal(first, other) for other in others)
        error = (first - expected).norm() / expected.norm()
        if quantized_inputs == "0":
            assert error < 1e-5
        else:  # ranks round other groups of inputs than one rank does, but no worse
            assert error < 1.5 * (first_logits(fp8) - expected).norm() / expected.norm() + 1e-5


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_drafts(ranks, method, tmp_path):
    model = write_model_with_head(tmp_path, echo=True, tie_word_embeddings=True, **EIGHT_HEADS)
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"model": model} if method == "draft_model" else {}
    params = [greedy(30), greedy(30), greedy(30, structured_outputs={"regex": "(a+b)+"})]
    many = start_on(ranks, model, speculative_config=config)
    assert tokens_of(many, PROMPTS, params) == tokens_of(start(model), PROMPTS, params)
    assert metric(many, "spec_decode_num_accepted_tokens")


def test_deepseeks_draft_layer_with_whole_experts(ranks, tmp_path):
    model = write_model(tmp_path, MODELS["glm-5.2"][0], **MODELS["glm-5.2"][1])
    add_deepseek_head(model, "glm-5.2")
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    one = start(model, **options)
    many = start_on(ranks, model, enable_expert_parallel=True, **options)
    params = SamplingParams(temperature=5, seed=1, max_tokens=12)  # so that some drafts pass
    assert tokens_of(many, PROMPTS, params) == tokens_of(one, PROMPTS, params)
    accepted = "spec_decode_num_accepted_tokens"
    assert metric(many, accepted) == metric(one, accepted) > 0


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_on_three_ranks():
    texts = ["The capital of France is", "def fibonacci(n):"]
    many = start(SMOL, tensor_parallel_size=3)
    assert tokens_of(many, texts, greedy(16)) == tokens_of(start(SMOL), texts, greedy(16))


def test_an_fp8_cache_has_the_same_scales_at_any_split(ranks, tmp_path):
    def enlarge_the_last_head(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][-1] *= 1024

    edit_weights(write_model(tmp_path, **EIGHT_HEADS), enlarge_the_last_head)
    one = start(tmp_path, kv_cache_dtype="fp8")
    expected = cache_scales(worker_of(one))
    many = start_on(ranks, tmp_path, kv_cache_dtype="fp8")
    assert ranks_of(many).ask_all(commands.fp8_cache_scales) == [expected] * len(ranks._devices)
