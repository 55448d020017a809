"""A table with a row for each token, split over ranks: the embedding, the head, or both."""

from typing import cast

from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.ops.cap_logits import CapLogits
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.weights.projection import ROW_UNIT, Projection


class Embedding:
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        vocab_size: int,
        hidden_size: int,
        encoding: Encoding | None = None,
    ) -> None:
        """Only a plain one can embed."""
        self._group, self._vocab_size = ctx.group, vocab_size
        unit = 1 if ctx.group.size == 1 else ROW_UNIT
        rows = -(-vocab_size // (ctx.group.size * unit)) * unit
        self._first = ctx.group.rank * rows
        share = Projection(name, vocab_size, hidden_size, slice(self._first, self._first + rows))
        self.weight = ctx.matrix([share], encoding or ctx.plain).value

    def embed(self, token_ids: Tensor) -> Tensor:
        table = cast(Tensor, self.weight)
        if self._group.size == 1:
            return functional.embedding(token_ids, table)
        row = token_ids - self._first
        held = row.clamp(0, len(table) - 1)
        vectors = functional.embedding(held, table)
        return self._group.all_reduce(vectors.masked_fill_((held != row)[:, None], 0))


class VocabularyTable(Embedding):
    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        vocab_size: int,
        hidden_size: int,
        cap: float | None,
        *,
        may_pack: bool = False,
    ) -> None:
        """`cap` bounds its logits."""
        stored = ctx.encoding_of(name) if may_pack and ctx.order_of(name) is None else None
        encoding = stored if isinstance(stored, Grouped) else ctx.plain
        super().__init__(ctx, name, vocab_size, hidden_size, encoding)
        self.gemm = gemm_for(encoding, (rows := self.weight.shape[0], hidden_size))
        self._linear, self._cap = ctx.kernel(self.gemm), cap
        if cap:
            self._cap_logits = ctx.kernel(CapLogits(ctx.shape.dtype, rows))

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self._linear(hidden, self.weight, None)
        if self._cap:
            shard = self._cap_logits(shard, float(self._cap))
        return self._group.all_gather(shard)[:, : self._vocab_size]
