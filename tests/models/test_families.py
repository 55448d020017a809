"""Greedy float32 tokens equal transformers', however they are scheduled."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.engines import (
    PROMPT,
    SMOL,
    force_triton,
    greedy,
    load_oracle,
    logits_of,
    metric,
    oracle_tokens,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.tiny_models import write_model
from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import SingleRank
from vllm_rocm.entrypoints.startup import resolve_config
from vllm_rocm.plan import Admission, Plan, Sampling
from vllm_rocm.worker.worker import Worker


def rope(kind, trained=256, **options):
    return {
        "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options},
        "max_position_embeddings": trained,
    }


WINDOWED = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}
QWEN3_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
ERNIE_MOE = {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 48}
GRANITE = {
    "num_local_experts": 5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "rope-llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "rope-yarn": ("llama", rope("yarn", factor=8.0, original_max_position_embeddings=32)),
    "rope-linear": ("llama", rope("linear", factor=4.0)),
    "rope-dynamic": ("llama", rope("dynamic", trained=24, factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 10}),
    "qwen2": ("qwen2", {}),
    "qwen2-windowed": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-windowed": ("qwen3", {"head_dim": 32, **WINDOWED}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 10}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-half-dense": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "granite-moe": ("granitemoe", GRANITE),
    "ernie": ("ernie4_5", {"use_bias": True}),
    "ernie-moe": ("ernie4_5_moe", ERNIE_MOE),
    "bloom": ("bloom", {}),
    "bloom-residual-from-norm": ("bloom", {"apply_residual_connection_post_layernorm": True}),
    "opt": ("opt", {"ffn_dim": 160}),
    "opt-350m": (
        "opt",
        {
            "ffn_dim": 160,
            "word_embed_proj_dim": 64,
            "num_hidden_layers": 1,
            "do_layer_norm_before": False,
        },
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def check_every_schedule(model, prompts, expected, monkeypatch):
    params = greedy(len(expected[0]))
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "0")
    llm = start(model)
    for prompt, tokens in zip(prompts, expected, strict=True):
        assert tokens_of(llm, [prompt], params) == [tokens], "alone"
        assert llm.reset_prefix_cache()
    assert tokens_of(llm, prompts, params) == expected, "batched"
    hits = metric(llm, "prefix_cache_hits")
    assert tokens_of(llm, prompts, params) == expected, "cached"
    assert metric(llm, "prefix_cache_hits") > hits

    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    blocks = (max(map(len, prompts)) + params.max_tokens) // 16 + 1
    llm = start(model, max_num_batched_tokens=7, num_gpu_blocks_override=blocks)
    assert tokens_of(llm, prompts, params) == expected, "chunked, overlapped and preempted"
    assert metric(llm, "num_preemptions") > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_checkpoint_matches_transformers(name, tmp_path, monkeypatch):
    model_type, overrides = MODELS[name]
    model = write_model(tmp_path, model_type, **overrides)
    prompts = random_prompts(1, 15, 16, 33, 50)
    prompts.append(prompts[-1][:40])
    # A fresh oracle each time: with dynamic RoPE it remembers the longest sequence that it saw.
    expected = [oracle_tokens(load_oracle(model), prompt, 20) for prompt in prompts]
    assert len({token for tokens in expected for token in tokens}) > 15
    check_every_schedule(model, prompts, expected, monkeypatch)


@pytest.mark.parametrize(
    ("name", "flags", "operations"),
    [
        ("ernie-moe", ["MOE", "ROPE"], {"route", "experts", "rope_and_cache"}),
        ("bloom", ["FLASH", "ROPE"], {"prefill_attention", "rope_and_cache"}),
    ],
)
def test_logits_match_transformers_on_the_triton_kernels(
    name, flags, operations, tmp_path, monkeypatch
):
    force_triton(monkeypatch, *flags)
    model = write_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    llm = start(model, max_num_batched_tokens=40)
    assert {worker_of(llm).chosen[operation] for operation in operations} == {"triton"}
    expected = load_oracle(model)(torch.tensor([[*PROMPT, 7]])).logits[0, -2:]
    torch.testing.assert_close(logits_of(llm, 2), expected, atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_real_checkpoint_matches_transformers(model):
    llm = start(model)
    prompts = llm.get_tokenizer()(["The capital of France is", "def fibonacci(n):"]).input_ids
    ours = tokens_of(llm, prompts, greedy(16))
    del llm
    oracle = load_oracle(model)
    assert ours == [oracle_tokens(oracle, prompt, 16) for prompt in prompts]


@pytest.mark.hub
def test_smollm2_matches_transformers(monkeypatch):
    from transformers import AutoTokenizer

    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "1, 2, 3,",
        "In a quiet village by the sea there lived an old clockmaker, who every single morning",
    ]
    prompts, oracle = AutoTokenizer.from_pretrained(SMOL)(texts).input_ids, load_oracle(SMOL)
    check_every_schedule(
        SMOL, prompts, [oracle_tokens(oracle, p, 16) for p in prompts], monkeypatch
    )


@pytest.mark.hub
def test_smollm2_matches_transformers_on_the_triton_kernels(monkeypatch):
    force_triton(monkeypatch, "FLASH", "DECODE_ATTN", "NORM", "ROPE", "ACTIVATION", "SAMPLER")
    llm = start(SMOL)
    assert [op for op, name in worker_of(llm).chosen.items() if name != "triton"] == ["linear"]
    prompt = llm.get_tokenizer().encode("The capital of France is")
    assert tokens_of(llm, [prompt], greedy(3)) == [oracle_tokens(load_oracle(SMOL), prompt, 3)]


class ThreadRank:
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def _exchange(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        everyone = list(self._board)
        self._barrier.wait()
        return everyone

    def all_reduce(self, x):
        return sum(self._exchange(x))

    def all_gather(self, x):
        return torch.cat(self._exchange(x), dim=-1)


@pytest.mark.parametrize(
    ("ranks", "name"), [(2, "llama-biased-tied"), (4, "qwen3"), (2, "ernie-moe"), (4, "bloom")]
)
def test_sharded_layers_give_the_tokens_of_one_rank(ranks, name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    options = MODELS[name][1] | {"num_attention_heads": 8, "vocab_size": 387}
    config = resolve_config(
        EngineArgs(write_model(tmp_path, MODELS[name][0], **options), num_gpu_blocks_override=16)
    )
    rows, prompts = list(range(8)), random_prompts(*[9] * 8)
    admissions = [Admission(row, prompts[row], 9, 0, Sampling()) for row in rows]
    plan = Plan(
        [],
        admissions,
        [(row, 0, [row + 1]) for row in rows],
        rows,
        rows,
        [9] * 8,
        [9] * 8,
        [True] * 8,
    )

    def first_tokens(group):
        runner = Worker(config, group).runner
        runner.forward(plan)
        return runner.sample(None)().tokens

    board, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    with ThreadPoolExecutor(ranks) as pool:
        sharded = list(
            pool.map(first_tokens, [ThreadRank(r, board, barrier) for r in range(ranks)])
        )
    assert sharded == [first_tokens(SingleRank())] * ranks
