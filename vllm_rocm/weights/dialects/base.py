"""What every dialect offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_rocm.config import Fp8Config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env
from vllm_rocm.kernels.encodings.base import Encoding, Matrix
from vllm_rocm.kernels.encodings.coded import Code, Order
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import STEP, Grouped
from vllm_rocm.platforms import traits
from vllm_rocm.quantizations import QUANTIZATIONS
from vllm_rocm.weights.tensor_files import Stored

MX_GROUP, NVFP4_GROUP = 32, 16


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

    def fp8(self, *, blockwise: bool, activations: bool = True, power_of_two: bool = False) -> Fp8:
        """`activations`: whether the checkpoint was made for FP8 inputs."""
        activations = activations and self.device.fp8_format is not None
        if self.env.fp8_activations is not None:
            activations = self.env.fp8_activations
        config = Fp8Config(self.device.stored_fp8, blockwise, activations, power_of_two)
        return Fp8(self.dtype, config, padded=traits.pads_rows(self.device, self.env.fp8_padding))

    def grouped(self, code: Code, group: int, *, asymmetric: bool = False) -> Grouped:
        fnuz = code == "fp8" and self.device.stored_fp8 == "e4m3fnuz"
        return Grouped(self.dtype, code, group, asymmetric, fnuz)

    def integers(self, method: str, bits: Any, group: Any, asymmetric: bool) -> Grouped:
        """From a config's values, or a refusal."""
        if bits not in (4, 8):
            raise unsupported(f"{method} in {bits}-bit int")
        if not isinstance(group, int) or group < 0 or group % STEP:
            raise unsupported(f"{method} in groups of {group}")
        return self.grouped("int4" if bits == 4 else "int8", group, asymmetric=asymmetric)


class Dialect(ABC):
    is_stored = True  # the files hold encoded weights, and so say which those are
    encodings: Sequence[Encoding] = ()  # that the config declares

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
        f"These are, as docs/models.md describes them: {', '.join(QUANTIZATIONS)}"
    )
