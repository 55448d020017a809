"""The config that NVIDIA's ModelOpt writes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.weights.dialects.base import MX_GROUP, NVFP4_GROUP, Destination, unsupported
from vllm_rocm.weights.dialects.declared import Declared
from vllm_rocm.weights.dialects.layer_names import listed


def read(config: Mapping[str, Any], to: Destination) -> Declared | None:
    config = config.get("quantization") or config  # hf_quant_config.json nests it
    if config["quant_algo"] is None:
        return None  # only the cache is quantized
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    layers = defaultdict[Encoding, list[str]](list)
    for name, layer in config["quantized_layers"].items() if is_mixed else [("*", config)]:
        layers[_encoding(layer, to)].append(name)
    skipped = [*listed(config, "ignore"), *listed(config, "exclude_modules")]
    return Declared("modelopt", to, [(skipped, None), *((v, k) for k, v in layers.items())])


def _encoding(layer: Mapping[str, Any], to: Destination) -> Encoding:
    algorithm, group = layer["quant_algo"], layer.get("group_size")
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return to.fp8(blockwise=False)
    if algorithm in ("NVFP4", "W4A16_NVFP4") and group in (None, NVFP4_GROUP):
        return to.grouped("fp4", NVFP4_GROUP)
    if algorithm == "MXFP8" and group in (None, MX_GROUP):
        return to.grouped("fp8", MX_GROUP)
    raise unsupported(f"modelopt in {algorithm}{f' in groups of {group}' if group else ''}")
