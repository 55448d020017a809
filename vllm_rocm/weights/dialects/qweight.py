"""The integers of GPTQ and AWQ. Their tensors have the inputs first, and the outputs last."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from vllm_rocm.kernels.encodings.base import View
from vllm_rocm.kernels.encodings.coded import BITS, Code, Coded, fields_of, middle_of
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.weights.dialects.base import Entry
from vllm_rocm.weights.dialects.parts import Joined, Parts
from vllm_rocm.weights.tensor_files import FLOAT_TYPES

Packing = Literal["awq", "gptq", "gptq_v2"]
_ONE_IN_EACH_FIELD = {"int4": 0x11111111, "int8": 0x01010101}


@dataclass(frozen=True, slots=True)
class AcrossRows(Coded):
    """AWQ's words have codes of eight rows, so `words` holds only each row's number."""

    stored: Callable[[], Tensor] = field(kw_only=True)  # int32 [columns, rows / 8]

    def stored_codes(self, columns: slice, to_device: View) -> Tensor:
        rows = self.words[:, 0]
        first, last = int(rows.min()) // 8, int(rows.max()) // 8
        fields = fields_of(to_device(self.stored()[columns, first : last + 1]), 4)
        return fields.index_select(1, to_device(_awq_places(rows - 8 * first))).T.contiguous()


def join(packing: Packing, parts: Parts, name: str) -> Joined | None:
    layer, _, ending = name.rpartition(".")
    if ending != "qweight":
        return None
    words = parts.matrix(name, ["I32"], axes=[2])
    count, rows = parts.matrix(f"{layer}.scales", FLOAT_TYPES, axes=[2]).shape
    scales, zeros = parts.take(f"{layer}.scales"), parts.take(f"{layer}.qzeros", ["I32"])
    # Zeros are as wide as codes, and only their tensor shows how wide that is.
    is_wide = packing != "awq" and zeros.shape == (count, rows // 4)
    code: Code = "int8" if is_wide else "int4"
    per_word = 32 // BITS[code]
    parts.checked(f"{layer}.qzeros", ["I32"], (count, -(-rows // per_word)))
    if packing == "awq":
        columns = parts.checked(name, ["I32"], (words.shape[0], zeros.shape[1])).shape[0]
    else:
        columns = parts.checked(name, ["I32"], (words.shape[0], rows)).shape[0] * per_word
    group = parts.group_of(f"{layer}.scales", columns, count)
    order = parts.order_of(f"{layer}.g_idx", columns, group)
    asymmetric = any(isinstance(each, Grouped) and each.asymmetric for each in parts.declared)
    encoding = parts.to.grouped(code, group, asymmetric=asymmetric)

    def read() -> Coded:
        points = _zero_points(zeros.read(), packing, code, rows)
        if not asymmetric and (points != middle_of(code)).any():
            raise ValueError(
                f"{layer}.qzeros has zeros other than {middle_of(code)} when read as {packing}, "
                "but its config says that it is symmetric"
            )
        if packing == "awq":
            make = partial(AcrossRows, torch.arange(rows)[:, None], stored=words.read)
        else:
            make = partial(Coded, words.read().T)
        given = points if asymmetric else None
        dtype = encoding.torch_dtype
        return make(scales.read().T, code, columns, group, given, order=order, dtype=dtype)

    return f"{layer}.weight", Entry((rows, columns), words.dtype, read, encoding, order)


def _zero_points(words: Tensor, packing: Packing, code: Code, rows: int) -> Tensor:
    """uint8 [rows, groups]"""
    if packing == "gptq":  # each is one less, and a zero of 0 has borrowed from its neighbour
        words = words + _ONE_IN_EACH_FIELD[code]
    fields = fields_of(words, BITS[code])
    return fields[:, _awq_places(torch.arange(rows)) if packing == "awq" else slice(rows)].T


def _awq_places(rows: Tensor) -> Tensor:
    """Among all fields. A word has its four even rows first."""
    return rows // 8 * 8 + rows % 2 * 4 + rows % 8 // 2
