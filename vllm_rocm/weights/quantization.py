"""Reads the three dialects of `quantization_config`, and refuses all that is not FP8."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from vllm_rocm import checks
from vllm_rocm.config import Fp8Config, Quantization
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import QUANTIZATIONS
from vllm_rocm.envs import Env
from vllm_rocm.kernels.fp8 import BLOCK

_FUSED_NAMES = {r"[qkv]_proj$": "qkv_proj", r"(gate|up)_proj$": "gate_up_proj"}


@dataclass(frozen=True)
class _Scheme:
    blockwise: bool
    activations: bool = True
    power_of_two: bool = False
    skipped: Sequence[str] = ()
    targets: Sequence[str] = ("*",)


def read_quantization(
    stored: Any, asked: str | None, device: DeviceSpec, env: Env
) -> tuple[Fp8Config | None, Quantization | None]:
    """`stored` is the config's `quantization_config`, and `asked` the option."""
    scheme = _stored_scheme(stored, asked) if stored else None
    on_load = scheme is None
    if scheme is None:
        if asked != "fp8":
            if asked and not stored:
                raise ValueError(f"quantization is {asked}, but the checkpoint is not quantized")
            return None, None
        scheme = _Scheme(blockwise=True)
    activations = env.fp8_activations
    if activations is None:
        activations = scheme.activations and device.fp8_format is not None
    covers = partial(_covers, _Matcher(scheme.targets), _Matcher(scheme.skipped))  # it must pickle
    return (
        Fp8Config(device.stored_fp8, scheme.blockwise, activations, scheme.power_of_two),
        Quantization(on_load, covers),
    )


def _stored_scheme(stored: Any, asked: str | None) -> _Scheme | None:
    method = stored.get("quant_method") if isinstance(stored, Mapping) else None
    if method not in QUANTIZATIONS:
        raise ValueError(
            f"The model is quantized with {method}, which is not supported. "
            f"These are, in FP8: {', '.join(QUANTIZATIONS)}"
        )
    if asked not in (None, "fp8", method):
        raise ValueError(f"quantization is {asked}, but the checkpoint's is {method}")
    try:
        return {"fp8": _fp8, "compressed-tensors": _compressed, "quark": _quark}[method](stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The {method} quantization_config is not valid: {error!r}") from None


def _fp8(config: Mapping[str, Any]) -> _Scheme:
    checks.one_of("The FP8 format", config.get("fmt") or "e4m3", ("e4m3",))
    checks.one_of("scale_fmt", config.get("scale_fmt"), (None, "float", "ue8m0"))
    return _Scheme(
        blockwise=_is_block(config.get("weight_block_size")),
        power_of_two=config.get("scale_fmt") == "ue8m0",
        skipped=[*_names(config, "modules_to_not_convert"), *_names(config, "ignored_layers")],
    )


def _compressed(config: Mapping[str, Any]) -> _Scheme | None:
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or config.get("transform_config"):
        raise ValueError("compressed-tensors with transforms or sparsity is not supported")
    if not (groups := [g for g in (config.get("config_groups") or {}).values() if g["weights"]]):
        return None  # only attention or its cache is quantized
    for group in groups:
        for part in filter(None, (group["weights"], group.get("input_activations"))):
            if (part["type"], part["num_bits"], part.get("symmetric", True)) != ("float", 8, True):
                raise _not_fp8("compressed-tensors", f"{part['num_bits']}-bit {part['type']}")
        checks.one_of("The strategy", group["weights"]["strategy"], ("tensor", "channel", "block"))
    targets = [name for group in groups for name in _names(group, "targets")]
    return _Scheme(
        blockwise=_agreed([_is_block(g["weights"].get("block_structure")) for g in groups]),
        activations=all(group.get("input_activations") for group in groups),
        skipped=_names(config, "ignore"),
        targets=["*" if name == "Linear" else name for name in targets],
    )


def _quark(config: Mapping[str, Any]) -> _Scheme:
    by_layer = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    groups = [config["global_quant_config"], *(g for each in by_layer for g in each.values())]
    for group in groups:
        for part in filter(None, (group["weight"], group.get("input_tensors"))):
            if not isinstance(part, Mapping) or part["dtype"] != "fp8_e4m3":
                raise _not_fp8("quark", part["dtype"] if isinstance(part, Mapping) else "stages")
        schemes = ("per_tensor", "per_channel", "per_block")
        checks.one_of("The qscheme", group["weight"]["qscheme"], schemes)
    return _Scheme(
        blockwise=_agreed([_is_block(group["weight"].get("block_size")) for group in groups]),
        activations=all(group.get("input_tensors") for group in groups),
        skipped=_names(config, "exclude"),
    )


def _not_fp8(method: str, found: str) -> ValueError:
    return ValueError(
        f"The model is quantized with {method} in {found}, which is not supported. "
        f"These are, in FP8: {', '.join(QUANTIZATIONS)}"
    )


def _is_block(size: Sequence[int] | None) -> bool:
    if size:
        checks.one_of("The size of an FP8 block", list(size), ([BLOCK, BLOCK],))
    return bool(size)


def _agreed(blockwise: list[bool]) -> bool:
    if len(set(blockwise)) > 1:
        raise ValueError("FP8 with block scales in some layers but not in all is not supported")
    return blockwise[0]


def _names(config: Mapping[str, Any], key: str) -> list[str]:
    return [checks.text(key, name) for name in checks.items(key, config.get(key) or [])]


class _Matcher:
    """An entry is any run of a name's parts, a glob, or a pattern after `re:`."""

    def __init__(self, entries: Sequence[str]) -> None:
        try:
            self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except re.error as error:
            raise ValueError(f"The layer pattern {error.pattern!r} is not valid: {error}") from None
        self._globs, self._plain = [entry for entry in entries if "*" in entry], set(entries)

    def __call__(self, name: str) -> bool:
        fused = (re.sub(own, joined, name) for own, joined in _FUSED_NAMES.items())
        return any(map(self._matches, {name, *fused}))

    def _matches(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return (
            not self._plain.isdisjoint(runs)
            or any(pattern.match(name) for pattern in self._patterns)
            or any(fnmatchcase(name, glob) for glob in self._globs)
        )


def _covers(targets: _Matcher, skipped: _Matcher, name: str) -> bool:
    return targets(name) and not skipped(name)
