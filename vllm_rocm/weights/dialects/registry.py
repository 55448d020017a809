"""The dialects, by the `quant_method` that config.json names."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm_rocm.weights.dialects import compressed_tensors, fp8, quark
from vllm_rocm.weights.dialects.base import Destination, Dialect, PlainFiles, unsupported

# Each reads a `quantization_config`. None means that it leaves the weights plain.
DIALECTS: dict[str, Callable[[Mapping[str, Any], Destination], Dialect | None]] = {
    "fp8": fp8.read,
    "compressed-tensors": compressed_tensors.read,
    "quark": quark.read,
}


def dialect_of(hf: Any, asked: str | None, to: Destination) -> Dialect:
    """`asked` is the option `quantization`."""
    stored = getattr(hf, "quantization_config", None) or getattr(hf, "compression_config", None)
    if stored and (dialect := _stored_dialect(stored, asked, to)):
        return dialect
    if asked == "fp8":
        return fp8.Fp8Dialect(to, blockwise=True, is_stored=False)
    if asked and not stored:
        raise ValueError(f"quantization is {asked}, but the checkpoint is not quantized")
    return PlainFiles()


def _stored_dialect(stored: Any, asked: str | None, to: Destination) -> Dialect | None:
    method = stored.get("quant_method") if isinstance(stored, Mapping) else None
    if not (isinstance(method, str) and method in DIALECTS):
        raise unsupported(str(method))
    if asked not in (None, "fp8", method):
        raise ValueError(f"quantization is {asked}, but the checkpoint's is {method}")
    try:
        return DIALECTS[method](stored, to)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The {method} quantization_config is not valid: {error!r}") from None
