"""From a router's logits to each token's experts and their weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_rocm.kernels.arguments import Routes, Routing, Shares
from vllm_rocm.kernels.cases import TOLERANCE
from vllm_rocm.kernels.encodings.base import Matrix
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site

_SHARES: dict[Shares, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": Tensor.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Route(Operation):
    count: int
    top_k: int
    held: int  # how many experts a rank has
    biased: bool = False
    least_total: float | None = None
    scaled: bool = False
    shares: Shares = "softmax"  # with any other, its logits are float32
    groups: tuple[int, int] = (1, 1)
    shared: bool = False
    by_token: bool = False

    NAME = "route"
    TRITON_FLAG = "triton_moe"

    @staticmethod
    def reference(logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> Routes:
        """Ties go to the lower expert. A row of NaN gets NaN weights, but distinct experts.

        Groups rank by the sum of their two best scores.
        """
        shares = _SHARES[routing.shares](logits.float())
        scores = logits.float() if routing.bias is None else shares + routing.bias
        scores, (groups, kept) = scores.nan_to_num(0.0), routing.groups
        if kept < groups:
            by_group = scores.view(len(scores), groups, -1)
            places = _best_first(by_group.topk(2).values.sum(dim=-1)).argsort()
            by_group.masked_fill_(places[:, :, None] >= kept, -math.inf)
        ids = _best_first(scores)[:, : routing.top_k]
        if routing.table is not None:
            ids = routing.table[token_ids].long()
        weights = shares.gather(1, ids)
        if routing.least_total is not None:
            weights /= weights.sum(dim=-1, keepdim=True).clamp(min=routing.least_total)
        if routing.scales is not None:
            weights *= routing.scales[ids]
        first, end = routing.held or (0, logits.shape[1])
        away = (ids < first) | (ids >= end)
        ids = (ids.masked_fill(away, end) - first).int().contiguous()
        weights = weights.masked_fill_(away, 0) * routing.factor
        if routing.shared:
            return functional.pad(ids, (0, 1), value=end), functional.pad(weights, (0, 1), value=1)
        return ids, weights

    def kernel(self, name: str, setup: Setup) -> Kernel:
        from vllm_rocm.kernels.triton.routing import route

        return route

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        count = self.count
        bias = inputs.random(count, seed=1).float() / count if self.biased else None
        scales = inputs.random(count, seed=2) if self.scaled else None
        held, kind = (count - self.held, count), (self.shares, self.groups, 2.5, self.shared)
        table = inputs.random(9, count).argsort()[:, : self.top_k].int() if self.by_token else None
        routing = Routing(self.top_k, self.least_total, bias, held, scales, *kind, table)

        def arguments(tokens: int) -> tuple[Tensor, Routing, Tensor | None]:
            numbers = inputs.random(tokens, count)
            ids = inputs.random(tokens, 9).argmax(1).int() if self.by_token else None
            return numbers if self.shares == "softmax" else numbers.float(), routing, ids

        def outputs(kernel: Kernel) -> list[Tensor]:
            return list(kernel(*arguments(5)))

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = arguments(8192)
            return [partial(kernel, *many)], many[0].nbytes

        return Probe(outputs, timed, (0.0, TOLERANCE["float32"]))

    def results(self, returned: Any, arguments: Sequence[Any]) -> list[Matrix]:
        return [returned[1]]  # the experts could differ by rounding only where the weights tie


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)
