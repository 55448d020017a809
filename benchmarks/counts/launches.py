"""Every Triton launch that the engine would make on a card that is not here.

A two-layer model runs the engine's own warm-up on CPU tensors, so each kernel gets the arguments of
a real launch. Needs TRITON_INTERPRET unset.
"""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from triton.runtime.jit import JITFunction

from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.kernels.slots import Located
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.survey import cache_layout, survey
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import site_for
from vllm_rocm.ops.dispatch import Choices, Kernels, sites_of
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.ops.locate_tokens import LocateTokens
from vllm_rocm.ops.sample import Sample
from vllm_rocm.worker.drafts.ngram import NgramProposer
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import finder_for
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up


def _model(family, heads=32, kv_heads=8, size=128, options=None, env=None, **config):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    base = {"hidden_size": 4096, "intermediate_size": 4096, "vocab_size": 128256}
    names = {"model_type": family, "num_hidden_layers": 2}
    return base | sizes | names | config, {"dtype": "bfloat16", **(options or {})}, env or {}


_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
_BY_CHANNEL = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_CACHE = {"kv_cache_dtype": "fp8"}
_FP8 = {"quantization": "fp8", **_FP8_CACHE}
_WIDE_INPUTS = {"VLLM_ROCM_FP8_ACTIVATIONS": "0"}
_ALTERNATE = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4 |= {"hidden_size": 3840, "hidden_size_per_layer_input": 0}
_GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 8}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
_QWEN35 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 16}
_QWEN35 |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
_SIGMOID = {"num_experts_per_tok": 4, "moe_intermediate_size": 256, "first_k_dense_replace": 1}
_SIGMOID |= {"n_routed_experts": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_DEEPSEEK = _SIGMOID | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DEEPSEEK |= {"n_group": 8, "topk_group": 4, "index_n_heads": 64, "index_topk": 2048}
_GLM = _SIGMOID | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
_V4 = {"n_routed_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 768}
_V4 |= {"num_hash_layers": 1, "o_groups": 2, "o_lora_rank": 64}
_V4_PRO = {"hidden_size": 7168, "index_topk": 1024}
_MINIMAX = {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 768}
_M3 = {"moe_layer_freq": [0, 1], "sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
_M3 |= {"bos_token_id": 0, "eos_token_id": 1, "partial_rotary_factor": 0.5}
_M3 |= _MINIMAX | {"shared_intermediate_size": 768, "dense_intermediate_size": 3072}
_KIMI = _DEEPSEEK | {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "num_experts": 256}
_KIMI |= {"layer_types": _QWEN35["layer_types"], "hidden_size": 2304, "vocab_size": 163840}
_KIMI |= {"first_k_dense_replace": 0}  # the last layer takes too few tokens to group them
_K3_DELTA = {"num_heads": 12, "gate_lower_bound": -5.0, "use_full_rank_gate": True}
_K3 = _KIMI | {"hidden_size": 7168, "linear_attn_config": _K3_DELTA, "attn_res_block_size": 1}
_K3 |= {"q_lora_rank": 1536, "mla_use_output_gate": True, "num_shared_experts": 2}
_K3 |= {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
_K3 |= {"num_experts": 896, "num_experts_per_tok": 16, "moe_intermediate_size": 128}
_K3 |= {"routed_expert_hidden_size": 512, "latent_moe_use_norm": True}
# Between them they have each kind of weight and cache, at small, odd, usual and wide heads.
MODELS = {
    "llama-8b": _model("llama"),
    "adapters": _model("llama", options={"enable_lora": True, "max_loras": 8}),
    "odd-sizes": _model(
        "mistral", 9, 3, 80, {"dtype": "float16"}, hidden_size=576, sliding_window=256
    ),
    "wide-heads": _model("qwen3", 64, 1, 256, hidden_act="gelu_pytorch_tanh"),
    "wide-fp8-cache": _model("qwen3", 16, 8, 256, _FP8_CACHE),
    "gemma2": _model("gemma2", 16, 8, 256, **_ALTERNATE),
    "gemma4": _model("gemma4_text", 16, 8, 256, **_ALTERNATE, **_GEMMA4),
    "gpt-oss": _model("gpt_oss", 64, 8, 64, **_ALTERNATE, **_GPT_OSS),
    "odd-fp8-cache": _model("llama", 32, 32, 96, _FP8_CACHE),
    "float32": _model("llama", options={"dtype": "float32"}),
    "experts": _model("qwen3_moe", **_EXPERTS),
    "fp8-experts": _model("qwen3_moe", options=_FP8, **_EXPERTS),
    "fp8-by-channel": _model("llama", 15, 5, 64, hidden_size=960, quantization_config=_BY_CHANNEL),
    "widened-experts": _model("qwen3_moe", size=64, options=_FP8, env=_WIDE_INPUTS, **_EXPERTS),
    "awq": _model("llama", options={"dtype": "float16"}, quantization_config=_AWQ),
    "int4-experts": _model("qwen3_moe", options={"quantization": "int4"}, **_EXPERTS),
    "mxfp4-experts": _model("gpt_oss", 64, 8, 64, **_ALTERNATE, **_GPT_OSS, **_MXFP4),
    "qwen3.5": _model("qwen3_5_text", 16, 4, 256, **_QWEN35),
    "qwen3.5-drafts": _model("qwen3_5_text", 16, 4, 256, _DRAFTS, **_QWEN35),
    "deepseek-v3.2": _model("deepseek_v32", 16, 16, 64, _FP8_CACHE, **_DEEPSEEK),  # one rank of 8
    "deepseek-v4": _model("deepseek_v4", 64, 1, 512, **_V4, compress_ratios=[4, 128]),
    "deepseek-v4-fp8-cache": _model(  # one rank of Pro's 8
        "deepseek_v4", 16, 1, 512, _FP8_CACHE, **_V4 | _V4_PRO, compress_ratios=[0, 4]
    ),
    "glm-4.7-flash": _model("glm4_moe_lite", 20, 20, 64, **_GLM),
    "kimi-linear": _model("kimi_linear", 32, 32, 64, **_KIMI, linear_num_heads=32),
    "kimi-k3-drafts": _model("kimi_linear", 12, 12, 64, _DRAFTS, **_K3),  # one rank of 8
    "minimax-experts": _model("minimax_m2", **_MINIMAX),
    "minimax-m3": _model("minimax_m3_vl_text", 64, 4, **_M3),
}


def launch_everything(device, model, on_launch, *, rivals):
    """Calls `on_launch(kernel, arguments, options, is_default)` in place of each launch.

    The default launch shapes come first. `rivals`: then the others that a first start tries.
    """
    hf, options, env = MODELS[model]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, env):
        Path(folder, "config.json").write_text(json.dumps(hf))
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 1100, "max_model_len": 512}
        device = replace(device, runs_native=False)
        config = resolve_config(EngineArgs(folder, **limits, **options), device)
    needs = survey(config)
    sites = sites_of(needs.operations, Setup(device, config.env))
    names = {s: [n for n in s.rivals if n.startswith("triton")] or ["torch"] for s in sites}
    for turn in range(max(map(len, names.values())) if rivals else 1):

        def run(kernel, *arguments, grid, warmup, is_default=turn == 0, **options):
            on_launch(kernel, arguments, options, is_default)

        chosen = {site: each[min(turn, len(each) - 1)] for site, each in names.items()}
        with patch.object(JITFunction, "run", run):
            _warm_up(config, needs, Choices(sites, chosen))


def _warm_up(config, needs, choices):
    def without_results(operation, kernel):
        """Nothing is really run, and the vendor's GEMM would take long here."""
        if isinstance(operation, Sample):
            return lambda *arguments: kernel(*arguments).zero_()
        if isinstance(operation, LocateTokens):
            return lambda *arguments: Located(*map(torch.zeros_like, kernel(*arguments)))
        if not isinstance(operation, PlainLinear):
            return kernel
        chosen = choices.of(operation)
        return lambda x, weight, bias: (
            x.new_empty(len(x), len(weight))
            if chosen[site_for(len(x), list(chosen))] == "torch"
            else kernel(x, weight, bias)
        )

    kernels = Kernels(Setup(config.device, config.env), choices, without_results)
    cpu = torch.device("cpu")
    ctx = layer_context(config, Group(), cpu, kernels=kernels)
    model = FAMILIES[config.model.architecture](ctx, config.model.hf_config, tied=True)
    layout = cache_layout(config, needs)
    cache, speculation = KVCache(layout, 0, Group(), cpu), config.scheduler.speculation
    drafts = speculation.num_speculative_tokens if speculation else 0
    tables = SlotTables(
        4, 512, config.scheduler.block_size, cpu, drafts, layout.num_tables, layout.state_pages
    )
    proposer = speculation and NgramProposer(tables, speculation)
    parts = {layer.window: 16 for layer in cache.layers}
    finder = finder_for(choices, tables, forced=False)
    runner = ModelRunner(model, tables, cache, cache.layers, parts, finder, Group(), proposer)
    warm_up(runner, config.scheduler, needs.operations, [choices])
