"""The config that AMD's Quark writes."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.weights.dialects.base import Destination, Dialect, unsupported
from vllm_rocm.weights.dialects.fp8 import Fp8Dialect, has_blocks
from vllm_rocm.weights.dialects.layer_names import listed


def read(config: Mapping[str, Any], to: Destination) -> Dialect:
    by_layer = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    groups = [config["global_quant_config"], *(g for each in by_layer for g in each.values())]
    for group in groups:
        for part in filter(None, (group["weight"], group.get("input_tensors"))):
            if (dtype := part["dtype"] if isinstance(part, Mapping) else "stages") != "fp8_e4m3":
                raise unsupported(f"quark in {dtype}")
        schemes = ("per_tensor", "per_channel", "per_block")
        checks.one_of("The qscheme", group["weight"]["qscheme"], schemes)
    return Fp8Dialect(
        to,
        blockwise=has_blocks([group["weight"].get("block_size") for group in groups]),
        activations=all(group.get("input_tensors") for group in groups),
        skipped=listed(config, "exclude"),
    )
