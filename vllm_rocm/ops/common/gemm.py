"""What the operations that multiply by one weight share."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import copy_of
from vllm_rocm.kernels.encodings.base import Encoding, Matrix, times, widened
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.gemm_tiles import GemmSize, GemmTiles, proposals, variations
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site


@dataclass(frozen=True)
class Gemm(Operation):
    """As it stands, it serves an encoding that has no kernels yet."""

    weight: tuple[int, int]  # outputs, inputs
    encoding: Encoding

    @property
    def name(self) -> str:
        return f"{self.encoding.PREFIX}linear"

    @staticmethod
    def reference(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
        """x may be quantized or not."""
        out = times(widened(x), weight)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    @property
    def reference_warning(self) -> str | None:
        return (
            f"Some {self.encoding.label} GEMMs have no kernel here, and slowly widen whole weights"
        )

    def sites(self, setup: Setup) -> Iterator[Site]:
        for rows in self.row_ranges():
            yield Site(self.name, setup.rank(*self.rivals(setup, rows)), rows, self.weight)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[GemmTiles]:
        size = gemm_size(self.encoding, site.typical_rows, self.weight, may_split=True)
        return gemm_shapes(size, device, search=search)

    def packer(self, kernels: Collection[str]) -> Callable[[Tensor], Tensor] | None:
        """What puts the weight in the layout that these kernels like best, if they have one."""
        return None

    def probe_on(
        self,
        inputs: Inputs,
        xs: tuple[Matrix, Matrix, Matrix],
        tolerance: float,
        exact: Kernel | None = None,
    ) -> Probe:
        """The first two of `xs` are checked, and the third is timed."""
        (few, more, typical), weight = xs, self.encoding.for_probes(self.weight, inputs.device)

        def outputs(kernel: Kernel) -> list[Tensor]:
            bias = inputs.random(weight.shape[0], seed=2)
            return in_short_runs([kernel(few, weight, bias), kernel(more, weight, None)])

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            # With many tokens, arithmetic decides.
            limit = max(1, min(64, 2**14 // typical.shape[0]))
            calls: Calls = [partial(kernel, typical, w, None) for w in copies_of(weight, limit)]
            return calls, weight.nbytes

        return Probe(outputs, timed, tolerance, exact)


def gemm_size(
    encoding: Encoding, tokens: int, weight: tuple[int, int], *, may_split: bool
) -> GemmSize:
    assert encoding.triton_bytes is not None
    x_bytes = 1 if encoding.input_form else DTYPE_BYTES[encoding.dtype]
    is_packed = isinstance(encoding, Grouped)
    return GemmSize(tokens, weight, x_bytes, encoding.triton_bytes, may_split, is_packed=is_packed)


def gemm_shapes(size: GemmSize, device: DeviceSpec, *, search: bool) -> list[GemmTiles]:
    proposed = proposals(device, size)[: None if device.is_gpu else 1]
    return [*proposed, *(variations(device, size) if search else [])]


def in_short_runs(results: Sequence[Tensor]) -> list[Tensor]:
    """So that one wrong number among many shows."""
    runs = (torch.cat([y, y[:, : -y.shape[1] % 64]], dim=1) for y in results)
    return [y.view(-1, 64) if y.shape[1] >= 64 else y for y in runs]


def copies_of(weight: Matrix, limit: int) -> list[Matrix]:
    """Enough that none stays in the card's cache while they are cycled through."""
    more = copies_to_outlast_caches(weight.nbytes, limit) - 1
    return [weight, *(copy_of(weight) for _ in range(more))]
