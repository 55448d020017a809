"""Puts our kernels into transformers' model, and gives its other modules their weights."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from vllm_rocm.kernels.arguments import GELU, SILU, Gate
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.experts import StackedExperts
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GATED_NAMES, gated_projections
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.layers.vocabulary import VocabularyTable
from vllm_rocm.models.fallback import borrowed
from vllm_rocm.models.fallback.trial import Findings
from vllm_rocm.weights.projection import Projection
from vllm_rocm.weights.table import Target

_GATES = {
    type(ACT2FN[name]): gate
    for name, gate in (("silu", SILU), ("swish", SILU), ("gelu_pytorch_tanh", GELU))
}


def substitute(ctx: LayerContext, lm: Any, found: Findings, table: VocabularyTable) -> None:
    """`table` is the head's. The embedding and the sinks must have been declared."""
    dtype, head = getattr(torch, ctx.shape.dtype), lm.get_output_embeddings()
    wide = [*(lm._keep_in_fp32_modules_strict or ())]
    wide += lm._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for name, module, key, blank in borrowed.tensors_of(lm):
        is_wide = any(re.search(pattern.replace("*", ".*"), name) for pattern in wide)
        if is_wide and not borrowed.is_computed(module, key):
            borrowed.put(module, key, blank.float())
    # A router must not be quantized.
    beside_experts = {
        child
        for module in lm.modules()
        if any(map(borrowed.is_experts, module.children()))
        for child in module.children()
    }
    stacked = set()
    for name, module in lm.named_modules():
        if module is head or any(each.dtype != dtype for each in module.parameters(recurse=False)):
            continue
        if name in found.linears and module not in beside_experts:
            part = Projection(name, module.out_features, module.in_features)
            ctx.declared.note_mlp(part.inputs)
            linear = Linear(ctx, part, bias=module.bias is not None)
            _take_over(module, partial(_by_token, linear, dtype))
        elif _is_rms_norm(module) and module.weight.shape == (ctx.shape.hidden_size,):
            norm = RMSNorm(ctx, name, module.variance_epsilon)
            vars(module)["forward"] = partial(_by_token, norm, dtype)
        elif has_usual_layout(module):
            _experts(ctx, name, module, found.top_k[name])
            stacked.add(module)
    for name, module, key, tensor in borrowed.tensors_of(lm):
        if borrowed.is_computed(module, key):
            borrowed.put(module, key, tensor.to(ctx.device))
        elif module is head and key == "weight":
            borrowed.put(head, key, cast(Tensor, table.weight))
        elif module not in stacked:
            borrowed.put(module, key, _weight(ctx, name, tensor))
    vars(head)["forward"] = partial(_by_token, partial(_logits, table, head.bias), dtype)


def has_usual_layout(module: Any) -> bool:
    """Experts as [expert, gate and then up, input] and [expert, output, input], and no more."""
    if not borrowed.is_experts(module) or module.is_transposed or not module.is_concatenated:
        return False
    return set(module.state_dict()) == {"gate_up_proj", "down_proj"}


def gate_of(module: Any) -> Gate | None:
    """None for experts that our kernels cannot compute."""
    if not has_usual_layout(module) or getattr(module, "has_post_expert_norm", False):
        return None
    is_plain = type(module)._apply_gate is _default_apply_gate
    return _GATES.get(type(module.act_fn)) if is_plain else None


def _experts(ctx: LayerContext, name: str, module: Any, top_k: int) -> None:
    (count, hidden, inner), gate = module.down_proj.shape, gate_of(module)
    if gate is None:  # its own code runs, on weights that are stored apart all the same
        stacks = {
            "gate_up_proj": (GATED_NAMES[:2], inner, hidden),
            "down_proj": (GATED_NAMES[2:], hidden, inner),
        }
        for key, (kinds, n, k) in stacks.items():
            matrices = [
                [Projection(f"{name}.{e}.{kind}", n, k) for kind in kinds] for e in range(count)
            ]
            stack = ctx.stack(matrices, Plain(ctx.shape.dtype))
            borrowed.put(module, key, cast(Tensor, stack.value))
        return
    parts = [gated_projections(ctx, f"{name}.{e}", inner, hidden=hidden) for e in range(count)]
    experts = StackedExperts(ctx, parts, slice(count), top_k, gate)

    def forward(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        routes = top_k_index.int().contiguous(), top_k_weights.float().contiguous()
        return experts(x.contiguous(), routes)

    _take_over(module, forward)


def _is_rms_norm(module: nn.Module) -> bool:
    """transformers repeats these two in most models, under names that others have too."""

    def code_of(kind: Any) -> Any:
        code = kind.forward.__code__
        return code.co_code, code.co_names, code.co_consts

    return code_of(type(module)) in (code_of(LlamaRMSNorm), code_of(Olmo2RMSNorm))


def _take_over(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    module._parameters = dict.fromkeys(module._parameters)
    vars(module)["forward"] = forward


def _by_token(layer: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    out = layer(x.reshape(-1, x.shape[-1]).to(dtype).contiguous())
    return out.view(*x.shape[:-1], out.shape[-1])


def _logits(table: VocabularyTable, bias: Tensor | None, x: Tensor) -> Tensor:
    return table.logits(x) if bias is None else table.logits(x).add_(bias)


def _weight(ctx: LayerContext, name: str, blank: Tensor) -> Tensor:
    targets, shape = ctx.weights.targets, tuple(blank.shape)
    if name not in targets:
        plain = Plain(str(blank.dtype).removeprefix("torch."))
        parameter = ctx.weights.allocate(plain, *shape or (1,))
        parameter.value = cast(Tensor, parameter.value).view(shape)  # it may have no dimensions
        targets[name] = Target(parameter, shape, index=())
    return cast(Tensor, targets[name].view())
