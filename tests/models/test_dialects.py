"""What a `quantization_config` declares, and how tensors are joined and unpacked."""

from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import fp8_models
from tests.support import packed_models as formats
from tests.support.packed_models import AUTO_ROUND, AWQ, FORMATS, GPTQ, MODELOPT, QUARK, group_of
from vllm_rocm import EngineArgs, envs
from vllm_rocm.platforms import rocm
from vllm_rocm.weights.dialects.base import Destination
from vllm_rocm.weights.dialects.registry import dialect_of
from vllm_rocm.weights.tensor_files import _TYPE_NAMES, Stored

PACKED = partial(formats.compressed, "pack-quantized")


def read(config, asked=None):
    to = Destination("float32", rocm.for_arch("gfx942"), envs.read())
    return dialect_of(SimpleNamespace(quantization_config=config), asked, to)


def upload(x):
    """As on the way to a GPU, it loses its strides."""
    return torch.empty(x.shape, dtype=x.dtype).copy_(x)


def quark(**weight):
    return QUARK | {"global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ | {"version": "gemv"}, "awq in the packing gemv"),
        (AWQ | {"backend": "llm-awq"}, "awq in the packing llm-awq"),
        (AWQ | {"bits": 8}, "awq in 8-bit int"),
        (GPTQ | {"bits": 3}, "gptq in 3-bit int"),
        (GPTQ | {"group_size": 16}, "gptq in groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq in the packing marlin"),
        (GPTQ | {"is_marlin_format": True}, "gptq in the packing marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "gptq in 2-bit int"),
        (GPTQ | {"rotation": "hadamard"}, "gptq with rotation"),
        (AUTO_ROUND | {"packing_format": "auto_round:fp8"}, "packing auto_round:fp8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "auto-round in 4-bit mx_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "auto-round with rotation_config"),
        (PACKED(group_of("int", 2, 128)), "compressed-tensors in 2-bit int"),
        (PACKED(group_of("int", 4, 48)), "compressed-tensors in groups of 48"),
        (PACKED(group_of("float", 6, 32)), "compressed-tensors in 6-bit float in groups of 32"),
        (PACKED(group_of("float", 8, symmetric=False)), "asymmetric 8-bit float"),
        (formats.compressed("marlin-24", group_of("int", 4)), "the format marlin-24"),
        (quark(dtype="uint4"), "quark in uint4"),
        (quark(dtype="fp4", group_size=16, scale_format="float32"), "groups of 16"),
        (QUARK | {"algo_config": [{"name": "rotation", "r4": True}]}, "rotations at run time"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "modelopt in NVFP4_AWQ"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
    ],
)
def test_anything_else_is_refused_by_name(config, named):
    with pytest.raises(ValueError, match=f"{named}, which is not supported"):
        read(config)


@pytest.mark.parametrize(
    ("name", "agree", "differ"),
    [
        ("awq", "awq awq_marlin moe_wna16 int4", "gptq fp8 mxfp4"),
        ("gptq-8-asymmetric", "gptq gptq_marlin", "awq_marlin int4"),
        ("auto-round", "auto-round inc", "modelopt"),
        ("quark-mixed", "quark mxfp4 fp8", "int4 compressed-tensors"),
        ("modelopt-nvfp4", "modelopt modelopt_fp4", "mxfp4 fp8"),
    ],
)
def test_the_option_must_agree_with_the_checkpoint(name, agree, differ):
    config = FORMATS[name][0]
    for asked in agree.split():
        assert str(read(config, EngineArgs("m", quantization=asked).quantization)) == str(
            read(config)
        )
    for asked in differ.split():
        with pytest.raises(ValueError, match=f"{asked}, but the checkpoint's is"):
            read(config, asked)


def test_dialects_that_compute_differently_have_different_texts():
    second = GPTQ | {"checkpoint_format": "gptq_v2"}
    dialects = [read(None), read(None, "int4"), read(None, "fp8"), read(GPTQ), read(second)]
    assert len({str(dialect) for dialect in dialects}) == len(dialects)
    assert str(read(fp8_models.DIALECTS["quark-block"][0])) == (
        "Fp8Dialect {'fp8': {'format': 'e4m3fnuz', 'blockwise': True, 'activations': True, "
        "'power_of_two': False}}"
    )


@pytest.mark.parametrize(
    ("config", "layer", "label"),
    [
        (GPTQ | {"lm_head": True}, "lm_head", "int4"),
        (GPTQ, "model.decoder.project_in", None),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, "m.0.mlp.down_proj", None),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "lm_head", "int8"),
        (PACKED(group_of("int", 4), ignore=()), "lm_head", "int4"),
        (QUARK | {"exclude": ["model.language_model.layers.0.*"]}, "model.layers.0.mlp.w1", None),
        (QUARK | {"exclude": ["language_model.lm_head"]}, "lm_head", None),
        (QUARK | {"exclude": ["*.experts.gate_up_proj"]}, "m.0.mlp.experts.3.up_proj", None),
        (AWQ | {"modules_to_not_convert": ["mlp.gate"]}, "m.0.mlp.gate_proj", "int4"),
        ({"quant_method": "mxfp4"}, "model.layers.0.self_attn.q_proj", None),
        ({"quant_method": "mxfp4"}, "model.layers.0.mlp.experts.0.up_proj", "MXFP4"),
    ],
)
def test_the_config_alone_names_a_layers_encoding(config, layer, label):
    assert getattr(read(config).encoding_of(layer), "label", None) == label


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.floats() | st.text("ae*:(.", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a(", max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=400)
@given(st.sampled_from(sorted(FORMATS)), JSON, st.data())
def test_a_damaged_config_is_refused_or_declares_what_kernels_can_hold(name, value, data):
    place = config = deepcopy(FORMATS[name][0])
    key = data.draw(st.sampled_from(sorted(place)))
    while isinstance(place[key], dict) and place[key] and data.draw(st.integers(0, 3)):
        place, key = place[key], data.draw(st.sampled_from(sorted(place[key])))
    place[key] = value
    try:
        dialect = read(config)
    except ValueError:
        return
    encoding = dialect.encoding_of("model.layers.0.mlp.up_proj")
    assert encoding in (None, *dialect.encodings)
    for each in dialect.encodings:
        assert each.empty((8, 64), torch.device("meta")).shape == (8, 64)


@settings(max_examples=200)
@given(
    st.sampled_from(sorted(n for n in FORMATS if callable(FORMATS[n][1]) and "-fp8" not in n)),
    st.integers(1, 6),
    st.integers(1, 12),
    st.data(),
)
def test_any_rows_and_any_share_of_the_columns_unpack_to_their_numbers(name, n, k, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    config, pack = FORMATS[name]
    tensors, numbers = pack(torch.randn(8 * n, 32 * k))
    stored = {
        f"layer.{ending}": Stored(tuple(x.shape), _TYPE_NAMES[x.dtype], x.contiguous)
        for ending, x in tensors.items()
    }
    entry = read(config).entries(stored)["layer.weight"]
    close = partial(torch.testing.assert_close, atol=0, rtol=2**-22)  # NVFP4 rounds its division
    close(entry.read().widened(), numbers)
    rows = data.draw(st.lists(st.integers(0, 8 * n - 1), min_size=1, max_size=9))
    first = data.draw(st.integers(0, k - 1))
    columns = slice(32 * first, 32 * data.draw(st.integers(first + 1, k)))
    source = entry.read().viewed(lambda x: x[rows]).sorted()
    encoding = entry.encoding.with_shares_of(columns.start)
    share = encoding.share_of(source, (slice(0, len(rows)), columns), upload)
    in_order = numbers if entry.order is None else numbers[:, entry.order]
    close(share.widened(), in_order[rows, columns])
