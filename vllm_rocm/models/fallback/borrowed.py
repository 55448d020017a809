"""transformers' model without its weights, driven a packed step at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, TypeGuard

import torch
import transformers
from torch import Tensor, nn

# transformers builds no mask for an attention that has no mask function.
_ATTENTION = "vllm_rocm"
# From a module, its queries, keys and values as [1, heads, tokens, size], a mask and options, to
# [1, tokens, heads, size].
Attend = Callable[..., Tensor]


def build(hf: Any, dtype: torch.dtype) -> Any:
    """On the meta device, but for the buffers that follow from the config: those are computed."""
    hf = deepcopy(hf)
    hf.output_attentions = hf.output_hidden_states = hf.output_router_logits = False
    hf.return_dict, hf.use_cache = True, False
    own_code = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        lm = getattr(transformers, hf.architectures[0])._from_config(hf, dtype=dtype, **own_code)
    for _, module, key, blank in tensors_of(lm):
        if is_computed(module, key):
            unset = math.nan if blank.is_floating_point() else 0
            put(module, key, torch.full_like(blank, unset, device="cpu"))
    lm.initialize_weights()
    return lm.eval()


def tensors_of(lm: nn.Module) -> list[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter and buffer: its full name, its module, its name there, and itself."""
    return [
        (f"{name}.{key}".lstrip("."), module, key, tensor)
        for name, module in lm.named_modules()
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    ]


def is_computed(module: nn.Module, key: str) -> bool:
    return key in module._non_persistent_buffers_set


def put(module: nn.Module, key: str, tensor: Tensor) -> None:
    is_parameter = key in module._parameters
    setattr(module, key, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def is_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Other subclasses compute more, as some routers do."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def is_experts(module: nn.Module) -> bool:
    """By the mark of transformers' interface for fused experts, which take each token alone."""
    return hasattr(module, "_apply_gate")


class Attentions:
    """Serves a model's calls for attention in turn. Not every model passes keywords down."""

    def __init__(self, lm: Any) -> None:
        self.waiting: Iterator[Attend] = iter(())
        for module in lm.modules():
            module.vllm_rocm_attentions = self


def next_attention(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return next(module.vllm_rocm_attentions.waiting)(module, *arguments, **options), None


transformers.AttentionInterface.register(_ATTENTION, next_attention)


class Halves:
    """The model cut behind its decoder, so that only the wanted tokens get logits."""

    def __init__(self, lm: Any) -> None:
        lm.config._attn_implementation = _ATTENTION
        self._lm, self._attentions, self._decode = lm, Attentions(lm), lm.base_model.forward
        lm.base_model.forward = lambda *_, inputs_embeds, **__: _Decoded([inputs_embeds])

    def states(self, token_ids: Tensor, positions: Tensor, attentions: Iterable[Attend]) -> Tensor:
        self._attentions.waiting = iter(attentions)
        try:
            inputs = {"input_ids": token_ids[None], "position_ids": positions[None]}
            states: Tensor = self._decode(**inputs, use_cache=False)[0][0]
        finally:
            self._attentions.waiting = iter(())  # they hold the step, and so the cache
        return states

    def logits(self, states: Tensor) -> Tensor:
        """With all that the model does around its head, such as scaling or capping."""
        logits: Tensor = self._lm(inputs_embeds=states[None]).logits[0]
        return logits


class _Decoded(tuple[Tensor]):
    """A decoder's output with nothing but the final states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
