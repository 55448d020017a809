"""The configs of AWQ, GPTQ and AutoRound."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.weights.dialects import qweight
from vllm_rocm.weights.dialects.base import Destination, unsupported
from vllm_rocm.weights.dialects.declared import HEAD, Declared, Rule
from vllm_rocm.weights.dialects.layer_names import listed

_IN_BLOCKS = r"re:.*\.\d+\."
# These change what a layer computes, and need no tensor that would give them away.
_ADDITIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "adapter")
_OF_AUTO_ROUND: dict[str, qweight.Packing] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read_awq(config: Mapping[str, Any], to: Destination) -> Declared:
    version = config.get("version") or config.get("checkpoint_format") or config.get("format")
    packing = "llm-awq" if config.get("backend") == "llm-awq" else (version or "gemm").lower()
    if packing != "gemm":
        raise unsupported(f"awq in the packing {packing}")
    older = {"bits": config.get("w_bit", 4), "group_size": config.get("q_group_size", 128)}
    settings = {**older, **config, "sym": not config.get("zero_point", True)}
    return _dialect(settings, "awq", _dynamic(config), [_IN_BLOCKS], to)


def read_gptq(config: Mapping[str, Any], to: Destination) -> Declared:
    packing: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    packing = "marlin" if config.get("is_marlin_format") else packing.lower()
    if packing not in ("gptq", "gptq_v2"):
        raise unsupported(f"gptq in the packing {packing}")
    layers = [name for step in config.get("modules_in_block_to_quantize") or () for name in step]
    return _dialect(config, packing, _dynamic(config), layers or [_IN_BLOCKS], to)


def read_auto_round(config: Mapping[str, Any], to: Destination) -> Declared:
    named = config.get("packing_format") or config.get("backend") or "auto"
    if (packing := "gptq" if named == "auto" else _OF_AUTO_ROUND.get(named)) is None:
        raise unsupported(f"auto-round in the packing {named}")
    extra = (config.get("extra_config") or {}).items()
    overrides = {
        name if re.fullmatch(r"[\w.]+", name) else f"re:.*(?:{name.removeprefix('.*')})": settings
        for name, settings in sorted(extra, key=lambda item: str(item[1]))  # like ones together
    }
    blocks = config.get("block_name_to_quantize") or [_IN_BLOCKS]
    names = blocks.split(",") if isinstance(blocks, str) else blocks
    layers = [name for each in names for name in ([each] if isinstance(each, str) else each)]
    return _dialect(config, packing, overrides, layers, to)


def _dynamic(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """GPTQModel's settings for layers, by a pattern that may begin with `+:`, or `-:` to skip."""
    return {
        "re:" + re.sub("^[+-]:", "", key): {"bits": 16} if key.startswith("-:") else settings
        for key, settings in (config.get("dynamic") or {}).items()
    }


def _dialect(
    config: Mapping[str, Any],
    packing: qweight.Packing,
    overrides: Mapping[str, Mapping[str, Any]],
    layers: list[str],
    to: Destination,
) -> Declared:
    method = config["quant_method"]
    if addition := next(filter(config.get, _ADDITIONS), None):
        raise unsupported(f"{method} with {addition}")

    def encoding_of(settings: Mapping[str, Any]) -> Encoding | None:
        if (bits := settings["bits"]) in (16, 32):
            return None
        kind = settings.get("data_type") or "int"
        if not kind.startswith("int") or (packing == "awq" and bits != 4):
            raise unsupported(f"{method} in {bits}-bit {kind}")
        group = settings.get("group_size", -1)
        return to.integers(method, bits, 0 if group == -1 else group, not settings.get("sym", True))

    rules: list[Rule] = [
        (listed(config, "modules_to_not_convert"), None),
        *(([name], encoding_of({**config, **own})) for name, own in overrides.items()),
        ([*layers, HEAD] if config.get("lm_head") else layers, encoding_of(config)),
    ]
    name = packing if packing.startswith(method) else f"{method} as {packing}"
    has_orders = packing != "awq" and config.get("desc_act") and not config.get("static_groups")
    return Declared(name, to, rules, partial(qweight.join, packing), has_orders=bool(has_orders))
