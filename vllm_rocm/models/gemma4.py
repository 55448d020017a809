"""Gemma 4: wider heads in full layers. It may have experts, shared KV and per-layer embeddings."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Routing, Sandwich
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.mlp import GatedMLP
from vllm_rocm.layers.moe import MixtureOfExperts, linear_router
from vllm_rocm.layers.norm import RMSNorm, SandwichNorms
from vllm_rocm.layers.rotary import Rotary
from vllm_rocm.layers.step_input import StepInput
from vllm_rocm.layers.vocabulary import Embedding
from vllm_rocm.models.gemma import Branch, FeedForward, Gemma2, common_attention, gated_mlp, rounded
from vllm_rocm.ops.rms_norm import RmsNorm
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts
from vllm_rocm.weights.projection import Projection


class Gemma4(Gemma2):
    NORM_OFFSET, CAUSAL = 0.0, ("full_attention",)

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        has_inputs = getattr(hf, "hidden_size_per_layer_input", 0)
        self._layer_inputs = _LayerInputs(ctx, hf) if has_inputs else None
        super().__init__(ctx, hf, tied)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        split_experts(checkpoint)
        for layer, kind in enumerate(hf.layer_types):
            attention = rf"^model\.layers\.{layer}\.self_attn\."
            if layer >= _num_with_kv(hf):
                for dead in checkpoint.matching(rf"{attention}[kv]_(proj|norm)\."):
                    del checkpoint.entries[dead]
            elif hf.attention_k_eq_v and kind == "full_attention":  # values are the raw keys
                for key in checkpoint.matching(rf"{attention}k_proj\.(weight|bias)$"):
                    checkpoint.entries[key.replace("k_proj", "v_proj")] = checkpoint.entries[key]

    def attention_options(self, hf: Any, layer: int) -> dict[str, Any]:
        options = common_attention(hf.per_layer_config[layer], layer)
        options |= {"scale": 1.0, "head_norm_eps": hf.rms_norm_eps, "value_norm": True}
        if layer >= (count := _num_with_kv(hf)):
            alike = [at for at in range(count) if hf.layer_types[at] == hf.layer_types[layer]]
            if not alike:
                raise ValueError(f"num_kv_shared_layers leaves layer {layer} no KV to share")
            options["kv_of"] = self.attentions[alike[-1]]
        return options

    def rotary(self, ctx: LayerContext, hf: Any, layer_type: str) -> Rotary:
        own = hf.per_layer_config[hf.layer_types.index(layer_type)]
        return Rotary(own, own.head_dim, ctx.device, layer_type)

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        is_wide = hf.use_double_wide_mlp and layer >= _num_with_kv(hf)
        dense = gated_mlp(ctx, name, hf, hf.intermediate_size * (2 if is_wide else 1))
        last_norm = f"{name}.post_feedforward_layernorm"
        mlp = FeedForward(lambda x, *_: dense(x), dense.first_gemm, last_norm)
        if getattr(hf, "enable_moe_block", False):
            mlp = mlp._replace(run=_beside_experts(ctx, name, hf, dense))
        return _with_layer_input(ctx, name, hf, mlp) if self._layer_inputs else mlp

    def layer_scalar(self, ctx: LayerContext, name: str, one: Tensor) -> Tensor:
        return ctx.replicated(f"{name}.layer_scalar", 1)

    def layer_inputs(self, step: StepInput, embedded: Tensor) -> Tensor | None:
        return self._layer_inputs(step, embedded) if self._layer_inputs else None


def _num_with_kv(hf: Any) -> int:
    checks.integer("num_kv_shared_layers", hf.num_kv_shared_layers, 0, hf.num_hidden_layers)
    return int(hf.num_hidden_layers - hf.num_kv_shared_layers)


def _beside_experts(ctx: LayerContext, name: str, hf: Any, dense: GatedMLP) -> Branch:
    """The router and the experts each read the stream through a norm of their own."""
    count, size, eps = hf.num_experts, hf.hidden_size, hf.rms_norm_eps
    checks.integer("num_experts", count, 1)
    router = linear_router(ctx, f"{name}.router.proj", count)
    normalize = ctx.kernel(RmsNorm(ctx.shape.dtype, size))
    router_scale = ctx.replicated(f"{name}.router.scale", size)
    scales = ctx.replicated(f"{name}.router.per_expert_scale", count)
    experts = MixtureOfExperts(
        ctx,
        f"{name}.experts",
        count,
        hf.moe_intermediate_size,
        hf.hidden_activation,
        lambda x: router(normalize(x, router_scale, eps, 0.0, None, None)).mul_(size**-0.5),
        Routing(hf.top_k_experts, least_total=0.0, scales=scales),
    )
    norm = partial(RMSNorm, ctx, eps=eps)
    before = norm(f"{name}.pre_feedforward_layernorm_2")
    after_dense, after_experts = (norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))

    def run(x: Tensor, stream: Tensor, _: Tensor | None) -> Tensor:
        return after_dense(dense(x)).add_(after_experts(experts(before(stream), stream)))

    return run


def _with_layer_input(ctx: LayerContext, name: str, hf: Any, mlp: FeedForward) -> FeedForward:
    """A third branch, in which the stream gates the layer's own embedding of the token."""
    checks.one_of("hidden_activation", hf.hidden_activation, ("gelu_pytorch_tanh",))
    size, width = hf.hidden_size, hf.hidden_size_per_layer_input
    gate = Linear(ctx, Projection(f"{name}.per_layer_input_gate", width, size))
    up = Linear(ctx, Projection(f"{name}.per_layer_projection", size, width))
    weight = ctx.replicated(f"{mlp.last_norm}.weight", size)
    add = SandwichNorms(ctx, Sandwich(weight, weight, weight.new_ones(1), hf.rms_norm_eps))

    def run(x: Tensor, stream: Tensor, own: Tensor | None) -> Tensor:
        assert own is not None
        add(mlp.run(x, stream, None), stream)
        return up(functional.gelu(gate(stream), approximate="tanh").mul_(own))

    return FeedForward(run, mlp.first_gemm, f"{name}.post_per_layer_input_norm")


class _LayerInputs:
    """A small embedding for each layer, mixed with a projection of the main one."""

    def __init__(self, ctx: LayerContext, hf: Any) -> None:
        self._width, self._eps = hf.hidden_size_per_layer_input, hf.rms_norm_eps
        rows, total = hf.vocab_size_per_layer_input, hf.num_hidden_layers * self._width
        checks.integer("vocab_size_per_layer_input", rows, hf.vocab_size)
        self._table = Embedding(ctx, "model.embed_tokens_per_layer", rows, total)
        self._table_factor, self._pad = rounded(self._width**0.5, ctx), hf.pad_token_id or 0
        self._project = Linear(
            ctx, Projection("model.per_layer_model_projection", total, hf.hidden_size)
        )
        self._weight = ctx.replicated("model.per_layer_projection_norm.weight", self._width)
        self._normalize = ctx.kernel(RmsNorm(ctx.shape.dtype, self._width))

    def __call__(self, step: StepInput, embedded: Tensor) -> Tensor:
        token_ids = step.token_ids
        if step.images:
            token_ids = token_ids.index_fill(0, step.images.tokens, self._pad)
        projected = self._project(embedded).mul_(embedded.shape[1] ** -0.5).view(-1, self._width)
        mixed: Tensor = self._normalize(projected, self._weight, self._eps, 0.0, None, None)
        mixed.add_(self._table.embed(token_ids).view(-1, self._width), alpha=self._table_factor)
        return mixed.mul_(0.5**0.5).view(len(token_ids), -1, self._width)
