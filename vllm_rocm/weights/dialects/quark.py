"""The config that AMD's Quark writes."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.weights.dialects.base import MX_GROUP, Destination, unsupported
from vllm_rocm.weights.dialects.declared import Declared, Rule
from vllm_rocm.weights.dialects.floats import has_blocks
from vllm_rocm.weights.dialects.layer_names import listed

_FP8 = "fp8_e4m3"
_ROTATIONS_OF_INPUTS = ("online_r1_rotation", "r3", "r4")  # the others are part of the weights


def read(config: Mapping[str, Any], to: Destination) -> Declared:
    steps = config.get("algo_config") or []
    for step in [steps] if isinstance(steps, Mapping) else steps:
        if any(map(step.get, _ROTATIONS_OF_INPUTS)):
            raise unsupported("quark with rotations at run time")
    by_type = (config.get("layer_type_quant_config") or {}).values()
    groups = [
        *(config.get("layer_quant_config") or {}).items(),
        *(("*", group) for group in (*by_type, config["global_quant_config"])),
    ]
    in_fp8 = (group for _, group in groups if _dtype(group["weight"]) == _FP8)
    activations = all(_dtype(group.get("input_tensors")) == _FP8 for group in in_fp8)
    rules: list[Rule] = [([name], _encoding(g["weight"], activations, to)) for name, g in groups]
    return Declared("quark", to, [(listed(config, "exclude"), None), *rules])


def _dtype(part: Any) -> str | None:
    return None if part is None else part["dtype"] if isinstance(part, Mapping) else "stages"


def _encoding(weight: Any, activations: bool, to: Destination) -> Encoding | None:
    if (dtype := _dtype(weight)) is None:
        return None
    if dtype not in (_FP8, "fp4"):
        raise unsupported(f"quark in {dtype}")
    if dtype == _FP8 and weight["qscheme"] != "per_group":
        checks.one_of("The qscheme", weight["qscheme"], ("per_tensor", "per_channel", "per_block"))
        return to.fp8(blockwise=has_blocks(weight.get("block_size")), activations=activations)
    group, scales = weight.get("group_size"), weight.get("scale_format", "e8m0")
    if (group, scales) != (MX_GROUP, "e8m0"):
        raise unsupported(f"quark in {dtype} with {scales} scales for groups of {group}")
    return to.grouped("fp4" if dtype == "fp4" else "fp8", MX_GROUP)
