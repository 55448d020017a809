"""FP8 values beside a tensor of scales. Other dialects store FP8 this way too."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from vllm_rocm import checks
from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.fp8 import BLOCK, Fp8, Scaled
from vllm_rocm.platforms import traits
from vllm_rocm.weights.dialects.base import Destination, Dialect, Entry
from vllm_rocm.weights.dialects.layer_names import LayerNames, listed
from vllm_rocm.weights.tensor_files import Stored

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # despite its name, the first multiplies too


def read(config: Mapping[str, Any], to: Destination) -> Dialect:
    checks.one_of("The FP8 format", config.get("fmt") or "e4m3", ("e4m3",))
    checks.one_of("scale_fmt", config.get("scale_fmt"), (None, "float", "ue8m0"))
    return Fp8Dialect(
        to,
        blockwise=has_blocks([config.get("weight_block_size")]),
        power_of_two=config.get("scale_fmt") == "ue8m0",
        skipped=[*listed(config, "modules_to_not_convert"), *listed(config, "ignored_layers")],
    )


class Fp8Dialect(Dialect):
    def __init__(
        self,
        to: Destination,
        *,
        blockwise: bool,
        activations: bool = True,
        power_of_two: bool = False,
        targets: Sequence[str] = ("*",),
        skipped: Sequence[str] = (),
        is_stored: bool = True,
    ) -> None:
        """`activations`: whether the checkpoint was made for FP8 inputs."""
        device, env = to.device, to.env
        activations = activations and device.fp8_format is not None
        if env.fp8_activations is not None:
            activations = env.fp8_activations
        config = Fp8Config(device.stored_fp8, blockwise, activations, power_of_two)
        self._encoding = Fp8(to.dtype, config, padded=traits.pads_rows(device, env.fp8_padding))
        self._targets, self._skipped = LayerNames(targets), LayerNames(skipped)
        self.is_stored = is_stored

    def encoding_of(self, projection: str) -> Encoding | None:
        is_narrow = projection in self._targets and projection not in self._skipped
        return self._encoding if is_narrow else None

    def entries(self, tensors: Mapping[str, Stored]) -> dict[str, Entry]:
        entries = super().entries(tensors)
        for name, values in tensors.items() if self.is_stored else ():
            if values.dtype != "F8_E4M3" or name.endswith("_zero_point"):
                continue
            found = next((name + s for s in _SCALE_SUFFIXES if name + s in tensors), None)
            if found is None:
                raise ValueError(f"{name} is FP8, but has no {name}_scale or {name}_scale_inv")
            del entries[found]
            entries[name] = self._joined(values, tensors[found], found)
        return entries

    def facts(self) -> dict[str, Any]:
        return {"fp8": asdict(self._encoding.config)}

    def _joined(self, values: Stored, scales: Stored, scales_name: str) -> Entry:
        (*stack, rows, columns), blockwise = values.shape, self._encoding.config.blockwise
        per_tensor = [(*stack, *ones) for ones in ((), (1,), (1, 1))]
        blocks = (*stack, -(-rows // BLOCK), -(-columns // BLOCK))
        allowed = [blocks] if blockwise else [(*stack, rows, 1), (*stack, rows), *per_tensor]
        if scales.shape not in allowed:
            shapes = f"{list(scales.shape)}, not {list(allowed[0])}"
            raise ValueError(f"{scales_name} has the shape {shapes}")

        def read_both() -> Scaled:
            stored = scales.read()
            # Bare bytes are exponents.
            wide = (stored.view(torch.float8_e8m0fnu) if stored.itemsize == 1 else stored).float()
            if not (wide.isfinite() & (wide >= 0)).all():
                raise ValueError(f"{scales_name} holds a scale that is negative or not finite")
            if blockwise:
                by_row = wide.repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
            else:
                by_row = wide.view(*stack, -1, 1).expand(*stack, rows, 1)
            return Scaled(values.read(), by_row, dtype=self._encoding.torch_dtype)

        return Entry(values.shape, values.dtype, read_both, self._encoding)


def has_blocks(sizes: Sequence[Sequence[int] | None]) -> bool:
    """From the block size of each group of layers."""
    for size in filter(None, sizes):
        checks.one_of("The size of an FP8 block", list(size), ([BLOCK, BLOCK],))
    if any(sizes) and not all(sizes):
        raise ValueError("FP8 with block scales in some layers but not in all is not supported")
    return all(sizes)
