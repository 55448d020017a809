"""Finds out whether a model is right in packed steps, by running it with stand-ins for weights.

The stand-ins need no memory and little arithmetic, so a model of any size runs on the CPU in
float32. It first runs one sequence in transformers' own way. Some of those tokens then run as in a
step: out of order, beside a stranger, and alone. If attention gives each the same result as before,
all else about it must be the same too. If not, tokens meet somewhere that our cache does not hold.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm_rocm.models.fallback import borrowed
from vllm_rocm.models.fallback.attention_calls import (
    WITH_MASKS,
    AttentionCall,
    Unfit,
    agree,
    understand,
)

_TOKENS = 14
_SHUFFLED = [9, 2, 13, 0, 7, 4, 12, 1, 10, 5, 11, 3]  # with the stranger, a count that is no size
_FAR = 1_000_003
_MIXES = "tokens affect each other outside attention, or it does not go by their position_ids"


@dataclass(frozen=True)
class Findings:
    attentions: list[tuple[str, AttentionCall]]  # with the module's name, in the order of a step
    linears: set[str]  # those that are only called, so that their weights may take any form
    top_k: dict[str, int]  # by the name of a module of experts
    waits: bool  # a step needs the host, if the experts do not


@torch.inference_mode()
def run_trial(hf: Any, max_len: int) -> Findings:
    lm, max_len = borrowed.build(hf, torch.float32), max(max_len, _TOKENS)
    names = {module: name for name, module in lm.named_modules()}
    called, read, top_k = _stand_in(lm)
    calls: list[tuple[str, AttentionCall]] = []
    seen: list[tuple[list[Tensor], Tensor]] = []

    def observe(module: nn.Module, *arguments: Any, **options: Any) -> Tensor:
        call, result = understand(max_len, module, *arguments, **options)
        calls.append((names[module], call))
        seen.append(([x.clone() for x in arguments[:3]], result.clone()))
        return result

    lm.config._attn_implementation = WITH_MASKS
    borrowed.Attentions(lm).waiting = repeat(observe)
    ids = torch.arange(5, 5 + _TOKENS) % hf.vocab_size
    has_decoded: list[bool] = []
    with lm.base_model.register_forward_hook(lambda *_: has_decoded.append(True)):
        logits = lm(input_ids=ids[None], use_cache=False).logits[0]
    if not calls:
        raise Unfit("it has no attention that goes through transformers' attention interface")
    if not has_decoded:
        raise Unfit("its decoder cannot be run apart from its head")
    halves = borrowed.Halves(lm)
    for picked, strangers in ((_SHUFFLED, [max_len - 1]), ([_TOKENS - 1], [])):
        rows = picked + [0] * len(strangers)
        replays = iter([partial(_replay, *each, rows, len(picked)) for each in seen])
        try:
            with _FarIndices(len(rows)):
                states = halves.states(ids[rows], torch.tensor(picked + strangers), replays)
        except IndexError as error:
            raise Unfit(f"it does not look up positions below {max_len} by position_ids") from error
        if any(replays) or not agree(halves.logits(states)[: len(picked)], logits[picked]):
            raise Unfit(_MIXES)
    if states.shape[1] != lm.get_output_embeddings().in_features:
        raise Unfit("its head does not read its decoder's output")
    return Findings(calls, called - read, top_k, _waits(lm, halves))


def _replay(
    inputs: list[Tensor],
    result: Tensor,
    rows: list[int],
    known: int,
    module: nn.Module,
    *arguments: Any,
    **_: Any,
) -> Tensor:
    for now, before in zip(arguments[:3], inputs, strict=True):
        if now.shape[2] != len(rows) or not agree(now[:, :, :known], before[:, :, rows[:known]]):
            raise Unfit(_MIXES)
    return result[:, rows]


def _stand_in(lm: nn.Module) -> tuple[set[str], set[str], dict[str, int]]:
    """As it runs, these gain the linears that are called, those that are read, and each top k."""
    called: set[str] = set()
    read: set[str] = set()
    top_k: dict[str, int] = {}
    generator = torch.Generator().manual_seed(0)
    for name, module, key, blank in borrowed.tensors_of(lm):
        if borrowed.is_computed(module, key):
            continue
        if not blank.is_floating_point():
            raise Unfit(f"its weight {name} holds integers")
        numbers = torch.rand(sum(blank.shape) + 1, generator=generator)
        numbers = numbers + 0.5 if blank.ndim < 2 else (numbers - 0.5) * 4 / blank.shape[-1] ** 0.5
        borrowed.put(module, key, numbers.as_strided(blank.shape, [1] * blank.ndim))  # rows overlap

    def linear(name: str, outputs: int, picks: Tensor, factors: Tensor, x: Tensor) -> Tensor:
        called.add(name)
        return x.new_empty(*x.shape[:-1], outputs) if x.is_meta else x[..., picks] * factors

    def experts(name: str, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        top_k[name] = top_k_index.shape[-1]
        return x.roll(1, -1) * top_k_weights.sum(dim=-1, keepdim=True)

    for name, module in lm.named_modules():
        if borrowed.is_linear(module):
            picks = torch.randint(module.in_features, [module.out_features], generator=generator)
            factors = torch.rand(module.out_features, generator=generator) * 2 - 1
            vars(module)["forward"] = partial(linear, name, module.out_features, picks, factors)
            module._parameters = _Watched(module._parameters, partial(read.add, name))
        elif borrowed.is_experts(module):
            vars(module)["forward"] = partial(experts, name)
    return called, read, top_k


class _Watched(dict[str, Any]):
    def __init__(self, values: dict[str, Any], on_read: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        self._on_read()
        return super().__getitem__(key)


class _FarIndices(TorchFunctionMode):
    """Spreads out a count of the step's tokens. Its use may otherwise show only in long prompts."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result * _FAR if func is torch.arange and len(result) == self._tokens else result


def _waits(lm: nn.Module, halves: borrowed.Halves) -> bool:
    """The meta device has no values, so code that asks for one fails there."""
    for _, module, key, tensor in borrowed.tensors_of(lm):
        borrowed.put(module, key, torch.empty_like(tensor, device="meta"))
    attentions = repeat(lambda _, query, *__, **___: query.transpose(1, 2).contiguous())
    try:
        for tokens in (1, 2):
            ids = torch.zeros(tokens, dtype=torch.long, device="meta")
            with _NoHostData():
                halves.logits(halves.states(ids, ids, attentions))
    except Exception:
        return True
    return False


class _NoHostData(TorchFunctionMode):
    """Fails at what the meta device allows, but a GPU would copy from the host or wait for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        is_upload = name in ("tensor", "new_tensor") or (
            name == "as_tensor" and not isinstance(args[0], Tensor)
        )
        on_host = any(isinstance(x, Tensor) and not x.is_meta for x in _flat((*args, result)))
        picks_by_value = name in ("__getitem__", "__setitem__") and any(
            isinstance(x, list) or getattr(x, "dtype", None) == torch.bool for x in _flat(args[1])
        )
        if is_upload or on_host or picks_by_value:
            raise RuntimeError(f"{name} needs the host")
        return result


def _flat(values: Any) -> Iterator[Any]:
    for each in values if isinstance(values, tuple) else [values]:
        yield from _flat(each) if isinstance(each, tuple) else [each]
