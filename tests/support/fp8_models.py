"""Tiny FP8 checkpoints in each dialect, quantized by code that shares nothing with the engine's."""

import re
import shutil

import torch

from tests.support.tiny_models import edit_json, edit_weights, write_model

# Keys and values are 160 rows, and so begin inside a block.
SIZES = {"hidden_size": 320, "intermediate_size": 384, "num_attention_heads": 10, "head_dim": 32}
SIZES |= {"num_key_value_heads": 5}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _compressed(strategy, **weights):
    group = {
        "targets": ["Linear"],
        "weights": _FLOAT8 | {"strategy": strategy, **weights},
        "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def _quark(scheme, **more):
    tensor = {"dtype": "fp8_e4m3", "qscheme": scheme, **more}
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": tensor, "input_tensors": tensor},
    }


_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# name: config, the span of a scale, the scale's suffix, and how it is stored
DIALECTS = {
    "fp8-block": (_BLOCKS, "block", "_scale_inv", lambda s: s),
    "fp8-block-bf16": (_BLOCKS, "block", "_scale_inv", lambda s: s.bfloat16()),
    "fp8-block-ue8m0": (
        _BLOCKS | {"scale_fmt": "ue8m0"},
        "block",
        "_scale_inv",
        lambda s: s.log2().ceil().exp2().to(torch.float8_e8m0fnu),
    ),
    "fp8-tensor": ({"quant_method": "fp8"}, "tensor", "_scale", lambda s: s.view(())),
    "compressed-tensor": (_compressed("tensor"), "tensor", "_scale", lambda s: s.view(1)),
    "compressed-channel": (_compressed("channel"), "channel", "_scale", lambda s: s.bfloat16()),
    "compressed-block": (
        _compressed("block", block_structure=[128, 128]),
        "block",
        "_scale",
        lambda s: s,
    ),
    "quark-tensor": (_quark("per_tensor"), "tensor", "_scale", lambda s: s.view(())),
    "quark-block": (_quark("per_block", block_size=[128, 128]), "block", "_scale", lambda s: s),
    "quark-channel": (_quark("per_channel"), "channel", "_scale", lambda s: s.view(-1)),
}


def write_fp8_model(folder, dialect, model_type="llama", keep="^$", config=None, **overrides):
    """Returns its folder, and that of a float32 model of the same numbers. `keep` stays wide."""
    stored_config, span, suffix, store = DIALECTS[dialect]
    wide = write_model(folder / "wide", model_type, **SIZES | overrides)
    narrow, dequantized = shutil.copytree(wide, folder / "fp8"), {}

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            if not re.search(r"(_proj|\.w\d|value|_4h|_h|dense|c_fc)\.weight$", name) or re.search(
                keep, name
            ):
                continue
            rows, columns = {"block": (128, 128), "channel": (1, 10**6), "tensor": (10**6,) * 2}[
                span
            ]
            peaks = [[b.abs().max() for b in band.split(columns, 1)] for band in weight.split(rows)]
            # Uneven on purpose: a scale that is taken for another's must show.
            scales = torch.tensor(peaks) / 448 * (1.1 + 2 * torch.rand(len(peaks), len(peaks[0])))
            stored = store(scales)
            n, k = (torch.arange(size) for size in weight.shape)
            spread = stored.float().view(scales.shape)[n[:, None] // rows, k // columns]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[name + suffix] = stored
            if span == "tensor":
                tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
            dequantized[name] = tensors[name].float() * spread

    edit_weights(narrow, quantize)
    edit_weights(wide, lambda tensors: tensors.update(dequantized))
    edit_json(narrow / "config.json", quantization_config=stored_config | (config or {}))
    return narrow, wide
