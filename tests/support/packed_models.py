"""Tiny checkpoints in each packed format, written by code that shares nothing with the engine's.

A packer draws codes and scales for a matrix of about the given one's size. It returns its tensors,
by the endings of their names, and the numbers that they stand for.
"""

import re
import shutil
import zlib
from functools import partial

import numpy as np
import torch

from tests.support.tiny_models import edit_json, edit_weights, write_model

FP8 = torch.float8_e4m3fn
# Groups of 128 end short, ranks cut through them, and two ranks must pad an expert.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 4, "head_dim": 96}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
PROJECTIONS = r"(_proj|\.w\d|value|_4h|_h|dense)\.weight$"
ORDERS = torch.Generator()  # as in real files, projections of one input get the same


def words_of(codes, bits, order=None):
    """int32, along the last axis. Field i has the code at `order`[i] of its word."""
    per_word = 32 // bits
    codes = np.pad(codes.numpy(), [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_word)])
    total = sum(
        codes[..., at::per_word].astype(np.int64) << bits * i
        for i, at in enumerate(order or range(per_word))
    )
    return torch.from_numpy(np.ascontiguousarray(total).astype(np.uint32).view(np.int32))


def _integers(weight, bits, group, symmetric, shuffled=False):
    (n, k), top = weight.shape, 2**bits
    groups = torch.arange(k) // (group if group > 0 else k)
    size = n, int(groups[-1]) + 1
    groups = groups[torch.randperm(k, generator=ORDERS)] if shuffled else groups
    zeros = torch.full(size, top // 2) if symmetric else torch.randint(top, size)
    codes = (zeros[:, groups] + torch.randn(n, k) * top / 6).round().clamp(0, top - 1).long()
    scales = (weight.std() * 6 / top * (0.5 + torch.rand(size))).half()
    numbers = (codes - zeros[:, groups]) * scales.float()[:, groups]
    return codes, zeros, scales, groups.int(), numbers


def awq(weight, group=128, symmetric=False):
    codes, zeros, scales, _, numbers = _integers(weight, 4, group, symmetric)
    pack = partial(words_of, bits=4, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, numbers


def gptq(weight, bits=4, group=128, symmetric=True, version=1, shuffled=False, bare=False):
    codes, zeros, scales, groups, numbers = _integers(weight, bits, group, symmetric, shuffled)
    stored = words_of(zeros.T, bits)
    if version == 1:
        stored = stored - words_of(torch.ones(32 // bits, dtype=torch.long), bits)
    tensors = {"qweight": words_of(codes, bits).T, "qzeros": stored, "scales": scales.T}
    return tensors | ({} if bare else {"g_idx": groups}), numbers


def packed(weight, bits=4, group=128, symmetric=True, shuffled=False, byte_zeros=False):
    codes, zeros, scales, groups, numbers = _integers(weight, bits, group, symmetric, shuffled)
    tensors = {"weight_packed": words_of(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = signed if byte_zeros else words_of(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), numbers


def int8(weight, symmetric=True):
    codes, zeros, scales, _, numbers = _integers(weight, 8, -1, symmetric)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    if not symmetric:  # and static inputs, whose scale and zero are of no use
        tensors["weight_zero_point"] = (zeros - 128).to(torch.int8)
        tensors |= {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1).to(torch.int8)}
    return tensors, numbers


def int8_by_tensor(weight):
    codes, scale = torch.randint(-128, 128, weight.shape), weight.std().view(1) / 74
    return {"weight": codes.to(torch.int8), "weight_scale": scale}, codes * scale


def _fp4(shape):
    codes = torch.randint(16, shape)
    exponent, half = codes >> 1 & 3, (codes & 1) / 2
    size = torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1))
    octets = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return octets, torch.where(codes >= 8, -size, size)


def _microscaled(weight, values):
    size = (*weight.shape[:-1], weight.shape[-1] // 32)
    powers = (weight.std() / values.std()).log2().round() + torch.randint(-2, 2, size)
    return (powers + 127).to(torch.uint8), values * (2.0**powers).repeat_interleave(32, dim=-1)


def mxfp4(weight, codes="weight"):
    octets, values = _fp4(weight.shape)
    scales, numbers = _microscaled(weight, values)
    return {codes: octets, "weight_scale": scales}, numbers


def mxfp8(weight, scale="weight_scale"):
    values = (torch.randn(weight.shape) * 64).to(FP8)
    scales, numbers = _microscaled(weight, values.float())
    return {"weight": values, scale: scales}, numbers


def nvfp4(weight, divides=True):
    """Every matrix has another global scale."""
    (octets, values), (n, k) = _fp4(weight.shape), weight.shape
    scales = (torch.rand(n, k // 16) * 400).to(FP8)
    overall = weight.std() / 700 * (0.5 + torch.rand(()))
    numbers = values * scales.float().repeat_interleave(16, dim=1)
    if not divides:
        tensors = {"weight": octets, "weight_scale_2": overall, "input_scale": torch.ones(())}
        return tensors | {"weight_scale": scales}, numbers * overall
    tensors = {"weight_packed": octets, "weight_global_scale": 1 / overall.view(1)}
    tensors |= {"weight_scale": scales, "input_global_scale": torch.ones(1)}
    return tensors, numbers / tensors["weight_global_scale"]


def fp8(weight, blocks=False):
    values, (n, k) = (torch.randn(weight.shape) * 64).to(FP8), weight.shape
    scales = weight.std() / 64 * (0.5 + torch.rand((-(-n // 128), -(-k // 128)) if blocks else ()))
    spread = scales[torch.arange(n)[:, None] // 128, torch.arange(k) // 128] if blocks else scales
    return {"weight": values, "weight_scale": scales}, values.float() * spread


def group_of(kind, bits, group=None, targets=("Linear",), **more):
    weights = {"type": kind, "num_bits": bits, "group_size": group}
    weights["strategy"] = {None: "channel", 16: "tensor_group"}.get(group, "group")
    return {"targets": list(targets), "weights": weights | more}


def compressed(packing, *groups, ignore=("lm_head",)):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    config = {"quant_method": "compressed-tensors", "format": packing, "ignore": list(ignore)}
    return config | {"config_groups": named}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "data_type": "int"}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
_QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": _QUARK_FP4, "input_tensors": _QUARK_FP4},
    "exclude": ["lm_head"],
}
_PACKED = partial(compressed, "pack-quantized")
# name: its config, and a packer, or packers by a pattern of names, of which the first fit counts
FORMATS = {
    "awq": (AWQ, awq),
    "awq-32": (AWQ | {"group_size": 32}, partial(awq, group=32)),
    "gptq": (GPTQ, gptq),
    "gptq-asymmetric": (
        GPTQ | {"sym": False, "group_size": 64},
        partial(gptq, group=64, symmetric=False),
    ),
    "gptq-8-asymmetric": (GPTQ | {"bits": 8, "sym": False}, partial(gptq, bits=8, symmetric=False)),
    "gptq-v2-one-group": (
        GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "group_size": -1},
        partial(gptq, group=-1, symmetric=False, version=2),
    ),
    "gptq-desc-act": (
        GPTQ | {"desc_act": True, "sym": False},
        partial(gptq, symmetric=False, shuffled=True),
    ),
    "gptq-dynamic": (
        GPTQ | {"dynamic": {r"-:.*\.k_proj": {}, r"+:.*(v|down)_p": {"bits": 8, "group_size": 32}}},
        {"k_proj": None, "(v|down)_proj": partial(gptq, bits=8, group=32), "": gptq},
    ),
    "auto-round": (
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
        partial(gptq, symmetric=False, version=2, bare=True),
    ),
    "auto-round-gptq": (
        AUTO_ROUND
        | {"packing_format": "auto_round:auto_gptq", "block_name_to_quantize": "model.layers"}
        | {"extra_config": {".*q_proj.*": {"bits": 16}, "self_attn.o_proj": {"bits": 8}}},
        {"q_proj": None, r"\.o_proj": partial(gptq, bits=8), "": partial(gptq, bare=True)},
    ),
    "auto-round-awq": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
        partial(awq, symmetric=True),
    ),
    "compressed-4": (_PACKED(group_of("int", 4, 128)), packed),
    "compressed-4-asymmetric": (
        _PACKED(group_of("int", 4, 32, symmetric=False)),
        partial(packed, group=32, symmetric=False),
    ),
    "compressed-8-channel": (
        _PACKED(group_of("int", 8, symmetric=False)),
        partial(packed, bits=8, group=-1, symmetric=False),
    ),
    "compressed-older": (
        _PACKED(group_of("int", 4, 64, symmetric=False, actorder="group")),
        partial(packed, group=64, symmetric=False, shuffled=True, byte_zeros=True),
    ),
    "compressed-int8": (compressed("int-quantized", group_of("int", 8)), int8),
    "compressed-int8-tensor": (
        compressed("int-quantized", group_of("int", 8, strategy="tensor")),
        int8_by_tensor,
    ),
    "compressed-int8-static": (
        compressed("int-quantized", group_of("int", 8, symmetric=False)),
        partial(int8, symmetric=False),
    ),
    "compressed-mxfp4": (
        compressed("mxfp4-pack-quantized", group_of("float", 4, 32)),
        partial(mxfp4, codes="weight_packed"),
    ),
    "compressed-nvfp4": (compressed("nvfp4-pack-quantized", group_of("float", 4, 16)), nvfp4),
    "compressed-mxfp8": (compressed("mxfp8-quantized", group_of("float", 8, 32)), mxfp8),
    "compressed-mixed": (
        compressed(
            "mixed-precision",
            group_of("int", 4, 128),
            group_of("float", 8, targets=["re:.*q_proj"], strategy="tensor"),
            group_of("float", 8, None, ["k_proj"], strategy="block", block_structure=[128, 128]),
            group_of("float", 4, 16, targets=["re:.*(v|down)_proj"]),
        ),
        {"q_proj": fp8, "k_proj": partial(fp8, blocks=True), "(v|down)_proj": nvfp4, "": packed},
    ),
    "quark": (QUARK, mxfp4),
    "quark-mixed": (
        QUARK
        | {"global_quant_config": {"weight": _QUARK_FP4, "input_tensors": _QUARK_FP8}}
        | {"layer_quant_config": {"*self_attn*": {"weight": _QUARK_FP8, "input_tensors": None}}},
        {"self_attn": fp8, "": mxfp4},
    ),
    "quark-mxfp8": (
        QUARK | {"global_quant_config": {"weight": _QUARK_FP4 | {"dtype": "fp8_e4m3"}}},
        mxfp8,
    ),
    "mxfp8": (
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        partial(mxfp8, scale="weight_scale_inv"),
    ),
    "modelopt-fp8": (MODELOPT | {"quant_algo": "FP8"}, fp8),
    "modelopt-nvfp4": (MODELOPT | {"quant_algo": "NVFP4"}, partial(nvfp4, divides=False)),
    "modelopt-mixed": (
        MODELOPT
        | {"quant_algo": "MIXED_PRECISION"}
        | {
            "quantized_layers": {
                "model.layers.0.self_attn": {"quant_algo": "FP8"},
                "model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "model.layers.1.mlp": {"quant_algo": "MXFP8", "group_size": 32},
            }
        },
        {r"0\.self": fp8, r"0\.mlp": partial(nvfp4, divides=False), r"1\.mlp": mxfp8},
    ),
}


def write_packed(folder, config, packers, model_type="llama", layers=PROJECTIONS, **sizes):
    """Returns its folder, and that of a float32 model of the same numbers."""
    packers = packers if isinstance(packers, dict) else {"": packers}
    sizes = SIZES | (EXPERTS if model_type == "qwen3_moe" else {}) | sizes
    pack = partial(pack_tensors, packers=packers, layers=layers)
    return rewrite(write_model(folder / "wide", model_type, **sizes), config, pack)


def pack_tensors(tensors, packers, layers):
    numbers = {}
    for name in filter(re.compile(layers).search, sorted(tensors)):
        if packer := next((p for key, p in packers.items() if re.search(key, name)), None):
            ORDERS.manual_seed(zlib.crc32(re.sub(r"(gate|up|[qkv])_proj", "", name).encode()))
            stored, numbers[name] = packer(tensors.pop(name))
            tensors.update({name.removesuffix("weight") + key: stored[key] for key in stored})
    return numbers


def rewrite(wide, config, pack):
    """`pack` changes the tensors of a copy, and returns those that the original must then have."""
    narrow, numbers = shutil.copytree(wide, wide.with_name("packed")), {}

    def change(tensors):
        numbers.update(pack(tensors))
        tensors.update({name: tensor.contiguous() for name, tensor in tensors.items()})

    edit_weights(narrow, change)
    edit_weights(wide, lambda t: t.update({name: x.contiguous() for name, x in numbers.items()}))
    edit_json(narrow / "config.json", quantization_config=config)
    return narrow, wide


def write_gpt_oss(folder, layout="openai", **sizes):
    """With MXFP4 experts: OpenAI's, or Quark's `fused` or `apart`."""

    def pack(tensors):
        numbers = {}
        for name in filter(re.compile(r"experts\.\w+_proj$").search, sorted(tensors)):
            stored, values = mxfp4(tensors.pop(name).mT)
            numbers[name] = values.mT
            if layout == "openai":
                tensors[f"{name}_blocks"] = stored["weight"].unflatten(-1, (-1, 16))
                tensors[f"{name}_scales"] = stored["weight_scale"]
                continue
            stored |= {"bias": tensors.pop(f"{name}_bias"), "input_scale": torch.ones(len(values))}
            for ending, stack in stored.items():
                own = [name.replace("experts.", f"experts.{e}.") for e in range(len(stack))]
                pieces = {name: stack} if layout == "fused" else dict(zip(own, stack, strict=True))
                tensors.update({f"{at}.{ending}": piece.clone() for at, piece in pieces.items()})
        return numbers

    usual = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    wide = write_model(folder / "wide", "gpt_oss", **usual | sizes)
    config = (
        {"quant_method": "mxfp4"}
        if layout == "openai"
        else QUARK | {"exclude": ["*attn*", "lm_head"]}
    )
    return rewrite(wide, config, pack)
