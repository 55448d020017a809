"""Packed weights over ranks."""

import pytest
import torch

from tests.support import packed_models as formats
from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.engines import PROMPT, assert_agrees, greedy, load_oracle, oracle_tokens, start
from tests.support.families import MODELS
from tests.support.packed_models import FORMATS, write_gpt_oss, write_packed
from tests.support.ranks import ranks_of, start_on
from tests.support.tiny_models import write_model
from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.platforms import cpu

pytestmark = pytest.mark.xdist_group("ranks")
PACKED = "VLLM_ROCM_PACKED_GEMM"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_ROCM_FP8_ACTIVATIONS", "0")
        model = write_model(tmp_path_factory.mktemp("first"))
        ranks = ranks_of(start(model, tensor_parallel_size=2))
        yield ranks
        ranks.close()


def check(ranks, monkeypatch, narrow, wide, **options):
    oracle = load_oracle(wide)
    for stays_packed in ("0", "1"):
        monkeypatch.setenv(PACKED, stays_packed)
        assert_agrees(start_on(ranks, narrow, **options), oracle)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_dense_and_with_experts(ranks, name, tmp_path, monkeypatch):
    models = write_packed(tmp_path, *FORMATS[name], "qwen3_moe", mlp_only_layers=[0])
    check(ranks, monkeypatch, *models)


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "compressed-mixed"])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_adapters_over_padded_reordered_and_replicated_shares(ranks, name, kv_heads, tmp_path):
    narrow, wide = write_packed(tmp_path, *FORMATS[name], num_key_value_heads=kv_heads)
    pairs = [write_adapter(tmp_path, base := load_oracle(wide), n) for n in (1, 2)] + [(None, base)]
    llm = start_on(ranks, narrow, enable_lora=True)
    found = adapted_tokens(llm, [PROMPT] * 3, greedy(6), [request for request, _ in pairs])
    assert found == [oracle_tokens(merged, PROMPT, 6) for _, merged in pairs]
    assert len(set(map(tuple, found))) == 3


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "compressed-nvfp4"])
def test_whole_experts(ranks, name, tmp_path, monkeypatch):
    models = write_packed(tmp_path, *FORMATS[name], "qwen3_moe")
    check(ranks, monkeypatch, *models, enable_expert_parallel=True)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("layout", ["openai", "fused", "apart"])
def test_gpt_oss(ranks, layout, whole, tmp_path, monkeypatch):
    check(ranks, monkeypatch, *write_gpt_oss(tmp_path, layout), enable_expert_parallel=whole)


@pytest.mark.parametrize(
    ("name", "model_type", "sizes"),
    [
        ("awq", "phi3", {"pad_token_id": None}),
        ("gptq-desc-act", "llama", {"attention_bias": True, "mlp_bias": True}),
        ("gptq-desc-act", "bloom", {}),
    ],
)
def test_fused_tensors_and_biases(ranks, name, model_type, sizes, tmp_path, monkeypatch):
    check(ranks, monkeypatch, *write_packed(tmp_path, *FORMATS[name], model_type, **sizes))


@pytest.mark.parametrize(
    ("name", "family", "whole"),
    [
        ("compressed-4-asymmetric", "qwen3.5", False),
        ("quark", "qwen3.5-moe", True),
        ("awq-32", "qwen3-next", False),
    ],
)
def test_recurrent_layers(ranks, name, family, whole, tmp_path, monkeypatch):
    (kind, sizes), layers = MODELS[family], r"(_proj|_qkvz?|_z)\.weight$"
    sizes = sizes | {"num_experts": 4, "moe_intermediate_size": 64}
    models = write_packed(tmp_path, *FORMATS[name], kind, layers, **sizes)
    check(ranks, monkeypatch, *models, enable_expert_parallel=whole)


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "compressed-4-asymmetric"])
def test_a_quantized_head_whose_shares_are_padded(ranks, name, tmp_path, monkeypatch):
    layers = f"{formats.PROJECTIONS}|lm_head"
    models = write_packed(tmp_path, *FORMATS[name], layers=layers, vocab_size=392)
    check(ranks, monkeypatch, *models)


@pytest.mark.parametrize("stays_packed", ["0", "1"])
@pytest.mark.parametrize("inner", [2880, 96])  # with 96, five ranks hold only padding
def test_eight_ranks_share_experts_that_they_cannot_cut_between_groups(
    inner, stays_packed, tmp_path, monkeypatch
):
    monkeypatch.setenv(PACKED, stays_packed)
    sizes = {"intermediate_size": inner, "num_attention_heads": 8, "num_hidden_layers": 1}
    narrow, wide = write_gpt_oss(tmp_path, **sizes)
    x = torch.randn(5, 96)
    routes = torch.rand(5, 4).topk(2).indices.int(), torch.rand(5, 2)

    def output(model, rank, size):
        args = EngineArgs(model, dtype="float32", tensor_parallel_size=size)
        config = resolve_config(args, cpu.describe(interprets_triton=False))
        checkpoint = open_checkpoint(config)
        ctx = layer_context(config, Group(rank, size), torch.device("cpu"), checkpoint)
        model = load_model(config.model, checkpoint, ctx)
        ctx.weights.finish()
        return model.layers[0][3].experts(x, routes)

    total = sum(output(narrow, rank, 8) for rank in range(8))
    torch.testing.assert_close(total, output(wide, 0, 1), atol=1e-4, rtol=0)
