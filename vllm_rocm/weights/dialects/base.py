"""What every dialect offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import QUANTIZATIONS
from vllm_rocm.envs import Env
from vllm_rocm.kernels.encodings.base import Encoding, Matrix
from vllm_rocm.kernels.encodings.coded import Order
from vllm_rocm.weights.tensor_files import Stored


@dataclass(frozen=True)
class Entry:
    """A weight of the checkpoint. One that is encoded has a row of each tensor for each row."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    read: Callable[[], Matrix]
    encoding: Encoding | None = None  # in which it is to be held; None: the model's plain type
    order: Order | None = None  # that of the `Coded` that it reads


@dataclass(frozen=True)
class Destination:
    """What the choice of an encoding depends on, besides the files."""

    dtype: str
    device: DeviceSpec
    env: Env


class Dialect(ABC):
    is_stored = True  # the files hold encoded weights, and so say which those are

    @abstractmethod
    def encoding_of(self, projection: str) -> Encoding | None:
        """By the config alone, for `doctor` and dummy weights. None: plain."""

    def entries(self, tensors: Mapping[str, Stored]) -> dict[str, Entry]:
        """Joins the tensors that make up one weight, under the name of a plain one."""
        return {name: Entry(each.shape, each.dtype, each.read) for name, each in tensors.items()}

    def facts(self) -> dict[str, Any]:
        """For `doctor`'s report."""
        return {}

    def __str__(self) -> str:
        """It differs between dialects that would compute with the same files differently."""
        return f"{type(self).__name__} {self.facts()}"


class PlainFiles(Dialect):
    is_stored = False

    def encoding_of(self, projection: str) -> None:
        return None


def unsupported(quantization: str) -> ValueError:
    return ValueError(
        f"The model is quantized with {quantization}, which is not supported. "
        f"These are: {', '.join(QUANTIZATIONS)}"
    )
