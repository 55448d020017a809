"""An indexer's score of each key that a token sees: over its heads, a weighted sum of ReLU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.cases import AttentionCase
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.kernels.latents import ScoreArguments, read_latents
from vllm_rocm.kernels.tiles import Tiles, is_hopper_class, searched_tiles
from vllm_rocm.kernels.token_rows import slots_and_lens
from vllm_rocm.ops.common.attention import Lengths
from vllm_rocm.ops.common.probe import Inputs, Kernel, Probe
from vllm_rocm.ops.common.scores import Scores
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site

_MOST_PRODUCTS = 2**24  # of the reference, at once


@dataclass(frozen=True, kw_only=True)
class IndexScores(Scores):
    top_k: int

    NAME = "index_scores"
    CHANGES = (8,)
    MOST_HEADS = 64

    @staticmethod
    def reference(*arguments: Any) -> None:
        given = ScoreArguments(*arguments)
        query, weights, cache, batch, slots, lens, _, first, out, every = given
        owners, counts = slots[first : first + len(out)].unique_consecutive(return_counts=True)
        rows = torch.arange(len(out), device=out.device).split(counts.tolist())
        for slot, own in zip(owners, rows, strict=True):
            length = max(1, int(lens[first + own].max()) // every)
            at = torch.arange(length, device=out.device)
            keys, _ = read_latents(cache, batch.block_table[slot], at, query.shape[2], (1, 1))
            for some in own.split(max(1, _MOST_PRODUCTS // (query.shape[1] * length))):
                products = (query[first + some].float() @ keys.T).relu_()
                scores = (weights[first + some, None].float() @ products)[:, 0]
                out[some, :length] = scores.where(given.needed(some, length), out[some, :length])

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        out = (given := ScoreArguments(*arguments)).out
        return [out.where(given.needed(torch.arange(len(out), device=out.device), out.shape[1]), 0)]

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.index_scores import index_scores

        return index_scores

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[Tiles]:
        """Their `queries` are tokens."""
        tokens, keys = (64, 128) if self.of_prompts else (1, 64)
        shapes = [Tiles(tokens, 64, warps=8, stages=1)]
        if self.dtype == "float32":
            shapes = [Tiles(tokens, 16, 32 if device.matrix_instructions == "wmma" else 8, 1)]
        elif is_hopper_class(device):
            shapes = [Tiles(tokens, keys, 4, stages) for stages in (3, 2 if self.of_prompts else 5)]
        elif device.wave_width == 64:
            shapes = [Tiles(tokens, keys, warps=4, stages=1, matrix_size=16)]
        return shapes + (searched_tiles(device, [(tokens, 4), (tokens, 8)]) if search else [])

    def arguments(self, inputs: Inputs, case: AttentionCase, first: int) -> ScoreArguments:
        """For the tokens from `first` on. Ones stand where nothing is to be written."""
        tokens, size = len(case.query), 2 * self.cache.head_size
        query = inputs.random(tokens, self.heads, size)
        weights = inputs.random(tokens, size + self.heads, seed=1)[:, size:]
        slots, lens = slots_and_lens(case.batch, tokens)
        width = -(-int(lens.max()) // (16 * self.cache.every)) * 16
        out = query.new_ones(tokens - first, width, dtype=torch.float32)
        rest = slots, lens, self.top_k, first, out, self.cache.every
        return ScoreArguments(query, weights, case.cache, case.batch, *rest)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        lens = [self.top_k * self.cache.every + more for more in (9, 300, 0, 1, 17, 130)]
        new = [1, 70, 2, 2, min(30, lens[4]), 3] if self.of_prompts else None
        return self.probe_of(inputs, self.case(inputs, lens, new))

    def written_bytes(self, lens: Lengths, new: int) -> int:
        return 4 * new * sum(lens)
