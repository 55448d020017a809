"""A plain GEMM that applies the gated activation to its sums, and so never writes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import Gate
from vllm_rocm.kernels.encodings.base import Matrix, times, widened
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.ops.common.gemm import copies_of, in_short_runs
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import APART, OTHER_BLAS, TRITON, Site
from vllm_rocm.ops.gated import activated
from vllm_rocm.ops.linear import MIDDLE_ROWS, PlainLinear

_LARGE_STEPS = (1025, 0)


@dataclass(frozen=True)
class GatedLinear(Operation):
    """Layers use it only where Triton's kernel won. The rivals time what they do otherwise."""

    gemm: PlainLinear
    gate: Gate

    NAME = "gated_linear"
    OPTIONAL = True

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        return widened(activated(self.gate, times(x.float(), weight), None)).to(x.dtype)

    def sites(self, setup: Setup) -> Iterator[Site]:
        env, (n, k) = setup.env, self.gemm.weight
        fits = setup.runs_triton(self.dtype) and self.dtype != "float32" and n % 16 == k % 8 == 0
        gives_way = env.triton_activation is False or env.other_blas
        vendors = Rival(APART, fits=True), self.gemm.other_blas(setup)
        for rows in (*MIDDLE_ROWS, _LARGE_STEPS):
            # The flag forces only the small steps, for the vendor's GEMM is often faster above.
            leads = rows in MIDDLE_ROWS
            flag = env.triton_gemm if leads or not env.triton_gemm else None
            if setup.rank(own := Rival(TRITON, fits and not gives_way, flag)):
                rivals = setup.rank(own, *vendors) if leads else setup.rank(*vendors, own)
                yield Site(self.name, rivals, rows, (n, k), yields_to_pins=True)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.activation import activate
        from vllm_rocm.kernels.triton.gemm import gated_linear

        if name == TRITON:
            return partial(gated_linear, gate=self.gate)
        gemm = self.gemm.kernel(name, setup) if name == OTHER_BLAS else self.gemm.reference
        return lambda x, weight: activate(self.gate, gemm(x, weight, None), None)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[GemmTiles]:
        return self.gemm.launch_shapes(site, device, search=search)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        weight = self.gemm.encoding.for_probes(self.gemm.weight, inputs.device)
        x = inputs.random(site.typical_rows, weight.shape[1], seed=1)

        def outputs(kernel: Kernel) -> list[Matrix]:
            return [*in_short_runs([kernel(x[: site.rows[0]], weight)])]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            copies = copies_of(weight, min(64, 2**14 // len(x)))
            return [partial(kernel, x, each) for each in copies], weight.nbytes

        return Probe(outputs, timed, inputs.tolerance)
