"""A block's score is the largest product of an index head's query with any of its index keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.cases import AttentionCase
from vllm_rocm.kernels.chosen_blocks import BlockScoreArguments, Sparsity
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.latents import read_latents
from vllm_rocm.kernels.tiles import Tiles, is_hopper_class, padded, searched_tiles
from vllm_rocm.kernels.token_rows import slots_and_lens
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.scores import Scores
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site

LEAST_DENSE_CHUNK = 32  # shorter chunks choose their blocks even if they see all
_MOST_PRODUCTS = 2**24  # of the reference, at once


@dataclass(frozen=True, kw_only=True)
class BlockScores(Scores):
    sparsity: Sparsity

    NAME = "block_scores"
    CHANGES = (6,)
    MOST_HEADS = 16

    @staticmethod
    def reference(*arguments: Any) -> None:
        """NaN counts as infinite, so that attention finds it and the request fails."""
        query, cache, table, rows, sparsity, first, out = given = BlockScoreArguments(*arguments)
        (_, heads, size), needed = query.shape, _needed(given)
        (scored,) = needed[:, 0].nonzero(as_tuple=True)
        owners, counts = rows.slots[first + scored].unique_consecutive(return_counts=True)
        for slot, own in zip(owners, scored.split(counts.tolist()), strict=True):
            blocks = int(rows.candidates[first + own].max())
            at = torch.arange(blocks * sparsity.block, device=out.device)
            keys, _ = read_latents(cache, table[slot], at, size, (1, 1))
            for some in own.split(max(1, _MOST_PRODUCTS // len(at))):
                products = query[(first + some) // heads, (first + some) % heads].float() @ keys.T
                scores = products.view(len(some), blocks, -1).amax(dim=2)
                scores = scores.where(~scores.isnan(), math.inf)
                out[some, :blocks] = scores.where(needed[some, :blocks], out[some, :blocks])

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        given = BlockScoreArguments(*arguments)
        return [given.out.where(_needed(given), 0)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.chosen_blocks import block_scores

        return partial(block_scores, of_prompts=self.of_prompts)

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        rows = 64 if self.of_prompts else padded(self.heads)
        tiles = Tiles(rows, 64, warps=8 if self.of_prompts else 4, stages=1)
        if self.dtype == "float32":
            tiles = Tiles(16, 16, warps=8, stages=1)
        elif is_hopper_class(device):
            tiles = Tiles(rows, 128, warps=4, stages=3)
        elif device.wave_width == 64:
            tiles = Tiles(rows, 128, warps=4, stages=1, matrix_size=16)
        return [tiles, *(searched_tiles(device, [(rows, 4), (rows, 8)]) if search else [])]

    def warm_up_prompts(self) -> list[int]:
        return [LEAST_DENSE_CHUNK - 1, LEAST_DENSE_CHUNK]

    def arguments(self, inputs: Inputs, case: AttentionCase, first: int) -> BlockScoreArguments:
        """For the tokens from `first` on. Ones stand where nothing is to be written."""
        tokens, heads, table = len(case.query), self.heads, case.batch.block_table
        query = inputs.random(tokens, heads + 1, 2 * self.cache.head_size)[:, :heads]
        rows = self.sparsity.rows(*slots_and_lens(case.batch, tokens), heads)
        size = (tokens - first) * heads, -(-int(rows.candidates.max()) // 16) * 16
        rest = self.sparsity, first * heads, query.new_ones(size, dtype=torch.float32)
        return BlockScoreArguments(query, case.cache, table, rows, *rest)

    def fits_prompt_graphs(self, kernel: str) -> bool:
        return False

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        block, most = self.sparsity.block, self.sparsity.most_seen
        lens = [most + more for more in (9, 20 * block + 1, 0, 1, block, 2 * block + 1)]
        new = [1, min(70, lens[1]), 2, 2, min(30, lens[4]), 3] if self.of_prompts else None
        return self.probe_of(inputs, self.case(inputs, lens, new))


def _needed(given: BlockScoreArguments) -> Tensor:
    count, width = given.out.shape
    candidates = given.rows.candidates[given.first : given.first + count, None]
    blocks = torch.arange(width, device=candidates.device)
    return (blocks < candidates) & (candidates > given.sparsity.best)
