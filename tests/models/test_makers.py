"""Checkpoints as the makers' own libraries write and read them."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.engines import SMOL, assert_agrees, load_oracle, start
from tests.support.packed_models import SIZES, write_gpt_oss
from tests.support.tiny_models import write_model

PACKED = "VLLM_ROCM_PACKED_GEMM"


def test_transformers_reads_the_same_numbers_from_gpt_oss(tmp_path):
    narrow, wide = write_gpt_oss(tmp_path)
    oracle, stored = load_oracle(wide), load_file(narrow / "model.safetensors")
    for name, weight in oracle.named_parameters():
        if name.endswith("_proj"):
            blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"]
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_agrees(start(narrow), oracle)


def compress(source, folder, preset, **changes):
    """Rounds to the nearest code. Returns the model with the library's decompressed weights."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = load_oracle(source), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations, args = None, scheme.weights.model_copy(update=changes)
    scheme.weights = args
    config = quantization.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = [each for each in model.modules() if hasattr(each, "weight_scale")]
    for layer in layers:
        groups = layer.weight.data.unflatten(1, (-1, args.group_size or layer.in_features))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(*groups.aminmax())
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, overall)
        layer.weight_scale.data.copy_(scales)
        layer.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.float()


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "MXFP4A16", "NVFP4A16", "MXFP8A16"]
)
def test_compressed_tensors(preset, tmp_path, monkeypatch):
    from compressed_tensors.compressors.nvfp4 import base

    # It would round the decompressed weights to bfloat16.
    unpack = partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
    monkeypatch.setattr(base, "unpack_fp4_from_uint8", unpack)
    source = write_model(
        tmp_path / "wide", **SIZES | {"hidden_size": 256, "intermediate_size": 384}
    )
    oracle = compress(source, tmp_path / "packed", preset)
    for stays_packed in ("0", "1"):
        monkeypatch.setenv(PACKED, stays_packed)
        assert_agrees(start(tmp_path / "packed", skip_tokenizer_init=True), oracle)


@pytest.mark.slow
@pytest.mark.hub
def test_compressed_tensors_of_the_real_smollm2(tmp_path):
    oracle = compress(SMOL, tmp_path, "W4A16_ASYM", group_size=64)
    assert_agrees(start(tmp_path, skip_tokenizer_init=True, max_model_len=256), oracle)
