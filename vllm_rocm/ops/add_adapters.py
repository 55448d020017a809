"""Adds to a GEMM's result what each token's LoRA adapter makes of the input."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.adapters import AdapterStacks, AdapterTiles
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import RowRange, Site
from vllm_rocm.plan import NO_ADAPTER

_TILES = {
    (1, 32): AdapterTiles(16, 16, 16, 128),
    (33, 1024): AdapterTiles(64, 8, 32, 128),
    (1025, 0): AdapterTiles(64, 1, 32, 128),
}


@dataclass(frozen=True)
class AddAdapters(Operation):
    inputs: int
    sizes: tuple[int, ...]  # the outputs of each projection
    places: int
    rank: int

    NAME = "add_adapters"
    TRITON_FLAG = "triton_lora"
    CHANGES = (0,)

    @staticmethod
    def reference(out: Tensor, x: Tensor, places: Tensor, stacks: AdapterStacks) -> None:
        """`places` has that of each token's adapter, or NO_ADAPTER, as int32."""
        count = stacks.down.shape[1]
        low = (x @ stacks.down.flatten(0, 2).T).unflatten(1, stacks.down.shape[:3])
        is_foreign = places[:, None] != torch.arange(count, device=x.device)
        low = low.masked_fill_(is_foreign[:, None, :, None], 0).flatten(2)
        pieces = out.split(stacks.sizes, 1), low.unbind(1), stacks.up.flatten(1).split(stacks.sizes)
        for part, each, up in zip(*pieces, strict=True):
            part.addmm_(each, up.T)

    def row_ranges(self) -> list[RowRange]:
        return list(_TILES)

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.adapters import add_adapters

        return add_adapters

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[AdapterTiles]:
        return [_TILES[site.rows]]

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        outputs, held = sum(self.sizes), (self.places, self.rank)
        down = inputs.random(len(self.sizes), *held, self.inputs) * self.inputs**-0.5
        up = inputs.random(outputs, *held, seed=1) * self.rank**-0.5
        stacks = AdapterStacks.of(down, up, self.sizes)

        def arguments(tokens: int) -> tuple[Tensor, Tensor, Tensor, AdapterStacks]:
            """Few tokens each have another adapter, as decodes do. Many come as prompts."""
            turns = torch.arange(tokens, dtype=torch.int32, device=inputs.device)
            places = (turns // (1 if site.rows[1] else 200) + 1) % (self.places + 1) + NO_ADAPTER
            x = inputs.random(tokens, self.inputs, seed=2)
            return inputs.random(tokens, outputs, seed=3), x, places, stacks

        def results(kernel: Kernel) -> list[Tensor]:
            kernel(*(few := arguments(site.rows[0] + 20)))
            return [few[0]]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = arguments(min(site.rows[1], 256) or 4096)
            return [partial(kernel, *many)], 2 * many[0].nbytes + many[1].nbytes

        return Probe(results, timed, inputs.tolerance)
