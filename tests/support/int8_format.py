"""A weight format that the engine lacks, written as docs/extending.md says: int8 by row."""

from dataclasses import dataclass

import torch

from vllm_rocm.kernels.encodings.base import DUMMY_RANGE, Encoded, Encoding
from vllm_rocm.weights.dialects.base import Dialect, Entry


@dataclass(frozen=True)
class Int8Rows(Encoded):
    values: torch.Tensor
    scales: torch.Tensor

    @property
    def shape(self):
        return self.values.shape

    def widened(self):
        return self.values * self.scales


class Int8(Encoding):
    PREFIX, label = "int8_", "int8"

    def empty(self, shape, device):
        values = torch.empty(shape, dtype=torch.int8, device=device)
        return Int8Rows(values, torch.empty(*shape[:-1], 1, device=device), dtype=self.torch_dtype)

    def share_of(self, source, index, to_device):
        return Int8Rows(source.values[index], source.scales[index[0]], dtype=source.dtype)

    def randomize(self, weight, generator):
        weight.values.random_(-127, 128, generator=generator)
        weight.scales.fill_(DUMMY_RANGE / 127)


class Int8Dialect(Dialect):
    def __init__(self, config, to):
        self._encoding = Int8(to.dtype)

    def encoding_of(self, projection):
        return self._encoding

    def entries(self, tensors):
        entries = super().entries(tensors)
        for name in (name for name, stored in tensors.items() if stored.dtype == "I8"):
            values, scales = entries[name], entries.pop(f"{name}_scale")

            def read(values=values, scales=scales):
                return Int8Rows(values.read(), scales.read(), dtype=self._encoding.torch_dtype)

            entries[name] = Entry(values.shape, values.dtype, read, self._encoding)
        return entries
