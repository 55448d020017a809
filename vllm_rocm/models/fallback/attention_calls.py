"""What a call to transformers' attention interface asks for, if our attention can do it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

from vllm_rocm.models.fallback.borrowed import next_attention

WITH_MASKS = "vllm_rocm_trial"  # an attention that gets masks, each with the rule that made it
_UNDERSTOOD = ("scaling", "sliding_window", "softcap", "s_aux", "is_causal")
_PASSED_ALONG = ("position_ids", "cache_position", "logits_to_keep", "return_dict")
_TOLERANCE = 1e-3  # of the largest number, in float32


class Unfit(ValueError):
    """Why a model cannot run this way."""


class AttentionCall(NamedTuple):
    """In the words of `PagedAttention`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    cap: float | None
    sinks: bool


def _mask_with_its_rule(*, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    options |= {"allow_is_bidirectional_skip": False}
    mask: Any = eager_mask(mask_function=mask_function, **options)
    mask.rule = mask_function
    return mask  # type: ignore[no-any-return]


transformers.AttentionInterface.register(WITH_MASKS, next_attention)
transformers.AttentionMaskInterface.register(WITH_MASKS, _mask_with_its_rule)


def understand(
    max_len: int,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[AttentionCall, Tensor]:
    """And its result. The call must be for one whole sequence."""
    (_, heads, tokens, size), sinks = query.shape, options.get("s_aux")
    if value.shape[-1] != size:
        raise Unfit(f"its value heads have the size {value.shape[-1]}, and its keys {size}")
    for name, given in options.items():
        is_off = given is None or (isinstance(given, int | float) and not given)
        if not is_off and name not in (*_UNDERSTOOD, *_PASSED_ALONG):
            raise Unfit(f"its attention takes `{name}`, which ours lacks")
    if sinks is not None and sinks is not getattr(module, "sinks", None):
        raise Unfit("its attention computes its sinks")
    if key.shape[2] != tokens or options.get("is_causal") is False:
        raise Unfit("its attention is not causal self-attention")
    window, passed = _window_of(attention_mask, max_len), options.get("sliding_window")
    if passed and passed < max_len and passed != window:
        raise Unfit(f"its attention is given a window of {passed} tokens, but its mask is not")
    scale = size**-0.5 if options.get("scaling") is None else float(options["scaling"])
    call = AttentionCall(
        heads, key.shape[1], size, scale, window, options.get("softcap"), sinks is not None
    )
    eager = sys.modules[type(module).__module__].eager_attention_forward
    result = eager(module, query, key, value, attention_mask, **options)[0]
    if not agree(_as_ours(call, query, key, value, sinks), result):
        raise Unfit("its attention computes something that ours does not")
    return call, result


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Never if either has a NaN."""
    if ours.shape != theirs.shape:
        return False
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())


def _window_of(mask: Any, max_len: int) -> int | None:
    """From the rule, since a trial is too short to reach a window's end."""
    if not hasattr(mask, "rule"):
        raise Unfit("its attention has a mask or a position bias of its own")
    rows = torch.tensor([0, max_len // 3, max_len // 2, max_len - 2, max_len - 1])[:, None]
    columns, first = torch.arange(max_len), torch.tensor(0)
    visible = mask.rule(first, first, rows, columns).expand(len(rows), max_len)
    window = int(visible[-1].sum())
    if not torch.equal(visible, (columns <= rows) & (columns > rows - window)):
        raise Unfit("its attention mask is neither causal nor a sliding window")
    return window if window < max_len else None


def _as_ours(
    call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    key, value = (x.repeat_interleave(call.heads // call.kv_heads, dim=1) for x in (key, value))
    scores, tokens = query @ key.mT * call.scale, query.shape[2]
    if call.cap:
        scores = (scores / call.cap).tanh() * call.cap
    visible = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - (call.window or tokens))
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None, None])
    return ((scores - total).exp() @ value).transpose(1, 2)
