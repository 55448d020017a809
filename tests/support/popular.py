"""The checkpoints that AMD's users run most, a row for each. docs/models.md has the same table."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.support import deepseek_v4, kimi_models, minimax_m3
from tests.support import packed_models as formats
from tests.support import published_configs as configs
from tests.support.engines import load_oracle
from tests.support.published_files import tiny


class Row(NamedTuple):
    name: str
    card: str
    ranks: int
    gigabytes: float  # of its files, as reported or from its parameter count: a check on the config
    config: dict  # config.json at full size, as `write_config` takes it
    write: Callable  # a tiny checkpoint, given a folder and that config. It returns the oracle.
    format: str
    unverified: str = "-"  # what no published copy or report confirmed


def fp8_blocks(weight):
    stored, numbers = formats.fp8(weight, blocks=True)
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, numbers


def fp8_static(weight):
    values, scale = (torch.randn(weight.shape) * 64).to(formats.FP8), (weight.std() / 64).bfloat16()
    stored = {"weight": values, "weight_scale_inv": scale, "activation_scale": scale * 9}
    return stored, values.float() * scale.float()


def mxfp4_stack(inputs_first):
    stored, numbers = formats.mxfp4(inputs_first.mT)
    blocks = stored["weight"].unflatten(-1, (-1, 16))
    return {"_blocks": blocks, "_scales": stored["weight_scale"]}, numbers.mT


def int4_stack(experts):
    """No tensor has its shape."""
    stored, numbers = int4(experts.flatten(0, 1))
    parts = {ending: stored[f"weight{ending}"] for ending in ("_packed", "_scale")}
    stacked = {ending: each.unflatten(0, experts.shape[:2]) for ending, each in parts.items()}
    return stacked, numbers.view_as(experts)


def each_layer(stem, *modules):
    return [f"{stem}.{{each}}.{module}" for module in modules]


def quantized(config, method, **settings):
    return config | {"quantization_config": {"quant_method": method, **settings}}


def in_fp8(config, *wide):
    skips = {"modules_to_not_convert": ["lm_head", *wide]} if wide else {}
    blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return quantized(config, "fp8", **blocks, **skips)


def in_quark(config, *wide, **settings):
    export = {"pack_method": "reorder", "weight_format": "real_quantized"}
    stored = formats.QUARK | {"exclude": list(wide), "export": export} | settings
    return config | {"quantization_config": stored}


def in_int4(config, *wide, symmetric):
    group = formats.group_of("int", 4, 32, symmetric=symmetric, observer="mse")
    stored = formats.compressed("pack-quantized", group, ignore=["lm_head", *wide])
    return config | {"quantization_config": stored}


def in_mxfp4(config):
    wide = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return quantized(config, "mxfp4", modules_to_not_convert=[*wide, "lm_head"])


int4, mxfp4 = partial(formats.packed, group=32), formats.mxfp4
LAYERS, TEXT = "model.layers", "model.language_model.layers"
LATENT = [f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "o")]
LATENT += ["self_attn.kv_a_proj_with_mqa", "mlp.gate"]
INDEXER = [f"self_attn.indexer.{part}" for part in ("wq_b", "wk", "weights_proj")]
ATTENTION = [f"self_attn.{part}_proj" for part in "qkvo"]
MLP = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
RATES = ["linear_attn.in_proj_a", "linear_attn.in_proj_b"]
DELTA = [*RATES, *(f"linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj"))]
GATES = ["mlp.gate", "mlp.shared_expert_gate"]
SHARED = [name.replace("mlp.", "mlp.shared_expert.") for name in MLP]
BUT_EXPERTS = [*ATTENTION, *DELTA, *GATES, *SHARED]
FOUR_LAYERS = partial(tiny, num_hidden_layers=4)
GROUPED = partial(tiny, num_key_value_heads=1)
GPT_OSS = GROUPED(stack=mxfp4_stack, hidden_size=160, intermediate_size=96)


def minimax_m3_files(folder, _):
    packed, wide = minimax_m3.write_minimax_m3(folder / "both")
    shutil.copytree(packed, folder, dirs_exist_ok=True)
    return load_oracle(wide)


ROWS = [
    Row(
        *("deepseek-ai/DeepSeek-V4-Pro", "MI355X", 8, 865, deepseek_v4.PRO),
        deepseek_v4.write_published,
        "FP8 in blocks, and MXFP4 in routed experts",
        "Its tensors' names and types are taken from V4-Flash.",
    ),
    Row(
        *("deepseek-ai/DeepSeek-R1-0528", "MI300X", 8, 689),
        in_fp8(configs.DEEPSEEK_R1),
        FOUR_LAYERS({"eh_proj": None, "": fp8_blocks}),
        "FP8 in blocks",
        "Its config is taken from the first R1.",
    ),
    Row(
        *("amd/DeepSeek-R1-0528-MXFP4", "MI355X", 4, 403),
        in_quark(
            configs.DEEPSEEK_R1,
            *("lm_head", *each_layer(LAYERS, *LATENT), "re:model.layers.{draft}.*"),
        ),
        FOUR_LAYERS({r"layers\.[0-3]\.mlp": mxfp4}),
        "Quark MXFP4 in experts and dense MLPs",
        "Its sizes are taken from the first R1.",
    ),
    Row(
        *("Qwen/Qwen3.5-397B-A17B-FP8", "MI325X", 4, 406),
        in_fp8(
            configs.QWEN35_397B,
            *(*each_layer(TEXT, "linear_attn.conv1d", *RATES, *GATES), "model.visual", "mtp.fc"),
        ),
        FOUR_LAYERS({r"in_proj_[ab]\.": None, "": fp8_blocks}),
        "FP8 in blocks",
        "Which layers stay wide.",
    ),
    Row(
        *("amd/Qwen3.5-397B-A17B-MXFP4", "MI355X", 2, 239),
        in_quark(
            configs.QWEN35_397B,
            *("lm_head", *each_layer(TEXT, *BUT_EXPERTS), "model.visual.*", "mtp.*"),
        ),
        FOUR_LAYERS({r"^model.*\.experts\.": mxfp4}),
        "Quark MXFP4 in routed experts",
        "Its skip list is inferred from that of AMD's later MoE-MXFP4.",
    ),
    Row(
        *("amd/GLM-5.2-MXFP4", "MI355X", 4, 438),
        in_quark(
            configs.GLM_52,
            *("lm_head", *each_layer(LAYERS, *LATENT, *INDEXER, *MLP), "model.layers.{draft}.*"),
        ),
        tiny({r"layers\.[34]\..*experts\.": mxfp4}, num_hidden_layers=5),
        "Quark MXFP4 in routed and shared experts",
        "How its skip list is spelled.",
    ),
    Row(
        *("amd/Kimi-K2.5-MXFP4", "MI355X", 4, 559),
        in_quark(
            configs.KIMI_K25,
            *("language_model.lm_head", *each_layer(f"language_model.{LAYERS}", *LATENT)),
        ),
        tiny(
            {"mlp": mxfp4}, towers=("vision_tower.encoder.final_layernorm", "mm_projector.proj.0")
        ),
        "Quark MXFP4 in experts and the dense MLP",
        "That the shared experts and the dense MLP are packed is inferred from its size.",
    ),
    Row(
        *("moonshotai/Kimi-K3", "MI355X", 8, 1561, kimi_models.wrapped(kimi_models.K3)),
        lambda folder, _: kimi_models.write_k3(folder),
        "compressed-tensors MXFP4 in routed experts",
        "Its arithmetic is read from vLLM and from a copy of its maker's code. The tests compare "
        "it only with our own reference.",
    ),
    Row(
        *("MiniMaxAI/MiniMax-M3-MXFP8", "MI355X", 4, 444, minimax_m3.published_config()),
        minimax_m3_files,
        "MXFP8",
        "Its config and names rest on one report.",
    ),
    Row(
        *("openai/gpt-oss-120b", "MI300X", 1, 65),
        *(in_mxfp4(configs.GPT_OSS_120B), GPT_OSS, "MXFP4 in experts"),
    ),
    Row(
        *("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "MI300X", 4, 236),
        in_fp8(
            configs.QWEN3_235B,
            *each_layer(LAYERS, "input_layernorm", "mlp.gate", "post_attention_layernorm"),
        ),
        GROUPED({"": fp8_blocks}),
        "FP8 in blocks",
        "Its context and RoPE base. The rest is taken from Qwen3-235B-A22B-FP8.",
    ),
    Row(
        *("meta-llama/Llama-3.3-70B-Instruct", "MI300X", 1, 141),
        *(configs.LLAMA_70B, GROUPED(), "bfloat16"),
    ),
    Row(
        *("openai/gpt-oss-20b", "RX 7900 XTX", 1, 13.8),
        *(in_mxfp4(configs.GPT_OSS_20B), GPT_OSS, "MXFP4 in experts"),
    ),
    Row(
        *("cyankiwi/Qwen3.6-35B-A3B-AWQ-4bit", "Radeon 8060S 128GB", 1, 25.0),
        quantized(
            configs.QWEN36_35B,
            "awq",
            **{"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
            modules_to_not_convert=[
                *("lm_head", "model.visual", "mtp.fc"),
                *each_layer(TEXT, *BUT_EXPERTS),
                *each_layer("mtp.layers", *BUT_EXPERTS),
            ],
        ),
        FOUR_LAYERS({r"\.experts\.": partial(formats.awq, group=32)}),
        "AWQ in routed experts, groups of 32",
        "Its method rests on one report. Which layers stay wide is inferred from its size.",
    ),
    Row(
        *("cyankiwi/Qwen3.6-27B-AWQ-INT4", "Radeon PRO W7900", 1, 20.4),
        in_int4(
            configs.QWEN36_27B,
            *(*each_layer(TEXT, *RATES), "re:.*visual.*", "mtp.fc"),
            symmetric=False,
        ),
        FOUR_LAYERS({r"in_proj_[ab]\.": None, "": partial(int4, symmetric=False)}),
        "compressed-tensors INT4, asymmetric, groups of 32",
        "Which layers stay wide, besides the tower.",
    ),
    Row(
        *("cyankiwi/gemma-4-26B-A4B-it-AWQ-4bit", "RX 7900 XTX", 1, 17.2),
        in_int4(
            configs.GEMMA4_26B,
            *(*each_layer(TEXT, *MLP, "router.proj"), "re:.*vision.*"),
            symmetric=True,
        ),
        tiny(
            {"self_attn": int4},
            stack=int4_stack,
            **{"num_hidden_layers": 6, "intermediate_size": 160, "moe_intermediate_size": 96},
        ),
        "compressed-tensors INT4 in attention and stacked experts, groups of 32",
        "Symmetry and wide layers are inferred from its size. Later uploads may not stack the "
        "experts.",
    ),
    Row(
        *("amd/Qwen3.8-27B-Quark-AWQ-MXFP4", "Radeon AI PRO R9700", 1, 19.8),
        in_quark(
            configs.QWEN36_27B,
            *("lm_head", "model.visual.*", "mtp.fc"),
            *(f"mtp.layers.0.{name}" for name in (*ATTENTION, *MLP)),
            algo_config=[{"name": "awq"}],
        ),
        FOUR_LAYERS({"^model": mxfp4}),
        "Quark MXFP4",
        "Its sizes are taken from Qwen3.6-27B, and agree with the size of its file.",
    ),
    Row(
        *("mistralai/Ministral-3-8B-Instruct-2512", "Radeon AI PRO R9700", 1, 10.4),
        quantized(
            configs.MINISTRAL_8B,
            "fp8",
            **{"activation_scheme": "static", "weight_block_size": None},
            modules_to_not_convert=["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        ),
        GROUPED({"": fp8_static}, towers=("vision_tower.ln_pre", "multi_modal_projector.norm")),
        "FP8 by tensor",
        "Its skip list is taken from transformers' converter.",
    ),
    Row(
        *("meta-llama/Llama-3.1-8B-Instruct", "Radeon PRO W7800 32GB", 1, 16.1),
        *(configs.LLAMA_8B, GROUPED(), "bfloat16", "Its config is taken from the base model."),
    ),
    Row(
        *("Qwen/Qwen3-8B-FP8", "Radeon AI PRO R9700", 1, 9.4),
        in_fp8(configs.QWEN3_8B),
        GROUPED({"": fp8_blocks}),
        "FP8 in blocks",
        "Its format is taken from Qwen3-32B-FP8.",
    ),
]
