"""A table with a row for each token, split over ranks: the embedding, the head, or both."""

from typing import cast

from torch import Tensor
from torch.nn import functional

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.ops.cap_logits import CapLogits
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.weights.table import Target

_ROW_UNIT = 16  # of a share, so that its GEMM stays aligned


class Embedding:
    def __init__(self, ctx: LayerContext, name: str, vocab_size: int, hidden_size: int) -> None:
        self._group, self._vocab_size = ctx.group, vocab_size
        unit = 1 if ctx.group.size == 1 else _ROW_UNIT
        rows = -(-vocab_size // (ctx.group.size * unit)) * unit
        self._first = ctx.group.rank * rows
        end = max(self._first, min(self._first + rows, vocab_size))
        table = ctx.weights.allocate(ctx.plain, rows, hidden_size)
        self.weight, held = cast(Tensor, table.value), end - self._first
        if held < rows:
            self.weight[held:] = 0
        ctx.weights.targets[f"{name}.weight"] = Target(
            table, (vocab_size, hidden_size), (slice(self._first, end),), slice(held)
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return functional.embedding(token_ids, self.weight)
        row = token_ids - self._first
        held = row.clamp(0, len(self.weight) - 1)
        vectors = functional.embedding(held, self.weight)
        return self._group.all_reduce(vectors.masked_fill_((held != row)[:, None], 0))


class VocabularyTable(Embedding):
    def __init__(
        self, ctx: LayerContext, name: str, vocab_size: int, hidden_size: int, cap: float | None
    ) -> None:
        """`cap` bounds its logits."""
        super().__init__(ctx, name, vocab_size, hidden_size)
        self.gemm = gemm_for(ctx.plain, (len(self.weight), hidden_size))
        self._linear, self._cap = ctx.kernel(self.gemm), cap
        if cap:
            self._cap_logits = ctx.kernel(CapLogits(ctx.shape.dtype, len(self.weight)))

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self._linear(hidden, self.weight, None)
        if self._cap:
            shard = self._cap_logits(shard, float(self._cap))
        return self._group.all_gather(shard)[:, : self._vocab_size]
