"""The gated delta rule over the tokens of prompts, with its convolution and its gated norm."""

import itertools
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_rocm.config import DTYPE_BYTES
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.states import DeltaGates, DeltaParams, DeltaTiles, StateBatch
from vllm_rocm.ops.common.delta import DeltaOperation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.common.torch_delta import walk

_TIMED_PROMPTS = (4096, 2048, 1024, 512, 512)


@dataclass(frozen=True)
class DeltaChunks(DeltaOperation):
    NAME = "delta_chunks"

    @staticmethod
    def reference(
        x: Tensor, gates: DeltaGates, batch: StateBatch, params: DeltaParams, out: Tensor
    ) -> None:
        """Like `DeltaStep`, for the rows after the decodes. It also writes their snapshots."""
        for pieces in batch.prompts():
            walk(x, gates, batch, params, out, pieces)

    def flag(self, setup: Setup) -> bool | None:
        return setup.env.triton_delta_chunks

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.delta_chunks import delta_chunks

        return delta_chunks

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[DeltaTiles]:
        if self.dtype == "float32":
            return [DeltaTiles(16, 16, warps=4, stages=1)]
        stages, size = [1], 0  # with more, Triton 3.6 fails on CDNA, and RDNA spills
        if device.platform != "rocm":
            stages, shapes = [1, 2], [DeltaTiles(32, 64, warps=4, stages=3)]
        elif device.wave_width == 64:
            size = 16
            shapes = [DeltaTiles(16, 64, 4, 1, size), DeltaTiles(32, 128, 8, 1, size)]
        else:  # a longer chunk spills
            shapes = [DeltaTiles(16, 64, 4, 1), DeltaTiles(16, 128, 8, 1)]
            shapes = shapes[self.shape.by_channel :]  # and so does the first, with those decays
        others = itertools.product((16, 32, 64), ((32, 2), (64, 4), (128, 8)), stages)
        searched = [DeltaTiles(chunk, *each, depth, size) for chunk, each, depth in others]
        return shapes + searched if search else shapes

    def fits_prompt_graphs(self, kernel: str) -> bool:
        return False

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        def outputs(kernel: Kernel) -> list[Tensor]:
            """After a decode: a new prompt, a long chunk with two snapshots, and a short one."""
            stops = [(2, 21), (2, 90)]
            case = self.case(inputs, [5, 0, 47, 1], [0], [19, 150, 2], stops, layers=2, spread=True)
            out, *states = case.outputs(kernel, {1: 19, 2: 197, 3: 3, 4: 48, 5: 117})
            # The norm enlarges the rounding of a token whose terms happen to cancel.
            return [out.view(4, -1), *states]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            case = self.case(inputs, [0] * len(_TIMED_PROMPTS), (), _TIMED_PROMPTS)
            return [partial(kernel, *case)], case.x.nbytes + 2 * case.out.nbytes

        return Probe(outputs, timed, inputs.tolerance, in_graphs=False)

    def scratch_bytes(self, tokens: int) -> int:
        mixes = 2 * 64 * self.shape.value_heads
        faded = 2 * self.shape.sizes[1] * self.shape.by_channel  # those keys, and the time steps
        return tokens * (sum(self.shape.sizes[:3]) + mixes + faded) * DTYPE_BYTES[self.dtype]
