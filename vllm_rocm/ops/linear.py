"""A GEMM with a plain weight."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels import onednn, other_blas
from vllm_rocm.kernels.cases import exact_linear
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.native import skinny_gemm
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import (
    MATRIX,
    ONEDNN,
    OTHER_BLAS,
    STREAM,
    TORCH,
    TRITON,
    RowRange,
    Site,
)

_SKINNY_ROWS = ((1, 1), (2, 2), (3, 4), (5, 8), (9, 16))
MIDDLE_ROWS = ((17, 32), (33, 64))
_LARGE_ROWS = ((65, 128), (129, 512), (513, 0))  # here the vendor's libraries have only each other
_VENDOR = Rival(TORCH, fits=True)


@dataclass(frozen=True)
class PlainLinear(Gemm):
    reference_warning = None

    @staticmethod
    def reference(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
        """On a GPU this is the vendor's library."""
        return functional.linear(x, weight, bias)  # type: ignore[arg-type]

    def sites(self, setup: Setup) -> Iterator[Site]:
        """One for all weights and sizes, and then one wherever the vendor's library has a rival."""
        device, env, dtype = setup.device, setup.env, self.dtype
        takes_dtype = dtype == "float32" or (dtype == "bfloat16" and device.has_bfloat16)
        on_cpu = Rival(ONEDNN, device.runs_onednn and takes_dtype, env.onednn_linear)
        yield Site(self.name, setup.rank(on_cpu))
        if self.weight[1] % 8:
            return
        other = self.other_blas(setup)
        for rows in (*_SKINNY_ROWS, *MIDDLE_ROWS, *_LARGE_ROWS):
            if setup.rank(*(own := self.rivals(setup, rows)), other):
                rivals = setup.rank(*own, _VENDOR, other)
                yields = rows not in _SKINNY_ROWS or not setup.rank(*own)
                yield Site(self.name, rivals, rows, self.weight, yields_to_pins=yields)

    @staticmethod
    def other_blas(setup: Setup) -> Rival:
        device, flag = setup.device, setup.env.other_blas
        is_open = device.times_both_blas and setup.env.blas_preference is None
        return Rival(OTHER_BLAS, is_open or (device.is_gpu and bool(flag)), flag)

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        """Besides the vendor's libraries."""
        env, dtype = setup.env, self.dtype
        if rows in _SKINNY_ROWS:
            return [
                Rival(STREAM, setup.runs_native(dtype) and rows[1] <= 4, env.skinny_gemm),
                Rival(MATRIX, setup.runs_native_matrices(dtype), env.skinny_gemm),
            ]
        fits = rows in MIDDLE_ROWS and setup.runs_triton(dtype) and dtype != "float32"
        return [Rival(TRITON, fits, env.triton_gemm)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        if name == ONEDNN:
            return onednn.linear
        if name == OTHER_BLAS:
            return partial(other_blas.linear, library=other_blas.name())
        if name == TRITON:
            from vllm_rocm.kernels.triton.gemm import linear

            return linear
        entry_point = "skinny_stream" if name == STREAM else "skinny_matrix"
        return partial(skinny_gemm.linear, library=setup.library(), entry_point=entry_point)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[GemmTiles]:
        """Each takes seconds to compile, and a first start has a good rival already."""
        return super().launch_shapes(site, device, search=search)[: None if search else 1]

    def packer(self, kernels: Collection[str]) -> Callable[[Tensor], Tensor] | None:
        return onednn.pack if set(kernels) == {ONEDNN} else None

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        x, fewest = inputs.random(site.typical_rows, self.weight[1], seed=1), site.rows[0]
        return self.probe_on(
            inputs, (x[:fewest], x[: fewest + 31], x), inputs.tolerance, exact_linear
        )

    def warm_up_tokens(self, site: Site) -> Sequence[int]:
        """A library takes its workspace at first use."""
        return [site.rows[0]] if {TRITON, OTHER_BLAS} & {*site.rivals} else []
