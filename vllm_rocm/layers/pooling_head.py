"""From the final states of prompts to a float32 vector for each. Every rank holds all of it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.pooling import Pooling

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


class PoolingHead:
    def __init__(self, ctx: LayerContext, pooling: Pooling) -> None:
        self._modes, self.reads_every_token = pooling.modes, pooling.needs_whole_prompts
        self._dense = [
            (
                ctx.replicated(f"{name}.weight", outputs, inputs, dtype="float32"),
                ctx.replicated(f"{name}.bias", outputs, dtype="float32") if has_bias else None,
                ACTIVATIONS[activation],
            )
            for name, inputs, outputs, activation, has_bias, _ in pooling.dense
        ]

    def __call__(self, hidden: Tensor, starts: Tensor) -> Tensor:
        """Prompt i has the states from `starts[i]` up to `starts[i + 1]`."""
        x = torch.cat([_pooled(mode, hidden, starts) for mode in self._modes], 1)
        for weight, bias, activation in self._dense:
            x = activation(functional.linear(x, weight, bias))
        return x


def _pooled(mode: str, hidden: Tensor, starts: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return hidden[starts[:-1] if mode == "cls" else starts[1:] - 1].float()
    x, counts = hidden.float(), starts.diff()[:, None].float()
    if mode == "weightedmean":  # by position
        token = torch.arange(len(x), device=x.device)
        x = x * (token + 1 - starts[torch.searchsorted(starts, token, right=True) - 1])[:, None]
        counts = counts * (counts + 1) / 2
    # A product with a mask would spread one prompt's NaN to all. Its checks would wait for the GPU.
    x = torch.segment_reduce(x, "max" if mode == "max" else "sum", offsets=starts, unsafe=True)
    return x if mode == "max" else x / (counts.sqrt() if mode == "mean_sqrt_len_tokens" else counts)
