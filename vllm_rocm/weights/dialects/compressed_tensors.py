"""The config that llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.weights.dialects.base import Destination, Dialect, unsupported
from vllm_rocm.weights.dialects.fp8 import Fp8Dialect, has_blocks
from vllm_rocm.weights.dialects.layer_names import listed


def read(config: Mapping[str, Any], to: Destination) -> Dialect | None:
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or config.get("transform_config"):
        raise ValueError("compressed-tensors with transforms or sparsity is not supported")
    if not (groups := [g for g in (config.get("config_groups") or {}).values() if g["weights"]]):
        return None  # only attention or its cache is quantized
    for group in groups:
        for part in filter(None, (group["weights"], group.get("input_activations"))):
            if (part["type"], part["num_bits"], part.get("symmetric", True)) != ("float", 8, True):
                raise unsupported(f"compressed-tensors in {part['num_bits']}-bit {part['type']}")
        checks.one_of("The strategy", group["weights"]["strategy"], ("tensor", "channel", "block"))
    targets = [name for group in groups for name in listed(group, "targets")]
    return Fp8Dialect(
        to,
        blockwise=has_blocks([group["weights"].get("block_structure") for group in groups]),
        activations=all(group.get("input_activations") for group in groups),
        targets=["*" if name == "Linear" else name for name in targets],
        skipped=listed(config, "ignore"),
    )
