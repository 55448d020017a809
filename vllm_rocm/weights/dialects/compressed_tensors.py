"""The config that llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

from vllm_rocm import checks
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.weights.dialects.base import MX_GROUP, NVFP4_GROUP, Destination, unsupported
from vllm_rocm.weights.dialects.declared import Declared, Rule
from vllm_rocm.weights.dialects.floats import has_blocks
from vllm_rocm.weights.dialects.layer_names import listed

_ONE_IN_A_BYTE = ("int-quantized", "naive-quantized")
_FORMATS = (
    *(None, "dense", "mixed-precision", "float-quantized", "mxfp8-quantized", *_ONE_IN_A_BYTE),
    *("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)


def read(config: Mapping[str, Any], to: Destination) -> Declared | None:
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or config.get("transform_config"):
        raise ValueError("compressed-tensors with transforms or sparsity is not supported")
    if not (groups := [g for g in (config.get("config_groups") or {}).values() if g["weights"]]):
        return None  # only attention or its cache is quantized
    activations = all(_is_fp8(g.get("input_activations")) for g in groups if _is_fp8(g["weights"]))
    rules: list[Rule] = [(listed(config, "ignore"), None)]
    for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):  # names go first
        if (packing := group.get("format") or config.get("format")) not in _FORMATS:
            raise unsupported(f"compressed-tensors in the format {packing}")
        targets = ["*" if name == "Linear" else name for name in listed(group, "targets")]
        rules.append((targets, _encoding(group["weights"], packing, activations, to)))
    has_orders = all(group["weights"].get("actorder") == "group" for group in groups)
    return Declared("compressed-tensors", to, rules, has_orders=has_orders)


def _is_fp8(part: Mapping[str, Any] | None) -> bool:
    return part is not None and (part["type"], part["num_bits"]) == ("float", 8)


def _encoding(
    weights: Mapping[str, Any], packing: str | None, activations: bool, to: Destination
) -> Encoding:
    kind, bits, strategy = weights["type"], weights["num_bits"], weights["strategy"]
    group = weights["group_size"] if strategy in ("group", "tensor_group") else 0
    symmetric = weights.get("symmetric", True)
    if kind == "int":
        checks.one_of("The strategy", strategy, ("tensor", "channel", "group"))
        is_in_bytes = packing in _ONE_IN_A_BYTE and bits == 4
        return to.integers("compressed-tensors", 8 if is_in_bytes else bits, group, not symmetric)
    if _is_fp8(weights) and symmetric and not group:
        checks.one_of("The strategy", strategy, ("tensor", "channel", "block"))
        blockwise = has_blocks(weights.get("block_structure"))
        return to.fp8(blockwise=blockwise, activations=activations)
    floats = ((4, NVFP4_GROUP), (4, MX_GROUP), (8, MX_GROUP))
    if kind == "float" and symmetric and (bits, group) in floats:
        return to.grouped("fp4" if bits == 4 else "fp8", group)
    how = f"{'' if symmetric else 'asymmetric '}{bits}-bit {kind}"
    raise unsupported(f"compressed-tensors in {how}{f' in groups of {group}' if group else ''}")
