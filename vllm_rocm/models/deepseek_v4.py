"""DeepSeek V4: compressed attention and experts, between hyper-connections."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.kernels.arguments import Gate, Routing
from vllm_rocm.kernels.encodings.plain import Indices
from vllm_rocm.kernels.token_rows import slots_and_lens
from vllm_rocm.layers.compressed_attention import CompressedSelfAttention, IndexShape, Positions
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.hyper_connection import HyperConnection, Streams
from vllm_rocm.layers.linear import Linear
from vllm_rocm.layers.moe import ExactRouter, MixtureOfExperts
from vllm_rocm.layers.norm import RMSNorm
from vllm_rocm.layers.rotary import Rotary
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.family import Model, check_fixed
from vllm_rocm.models.mixtures import LEAST_SIGMOID_TOTAL, NUMBERED_NAMES
from vllm_rocm.weights.checkpoint import Checkpoint
from vllm_rocm.weights.projection import Projection

_WINDOWED, _SPARSE = "sliding_attention", "compressed_sparse_attention"
# transformers ignores these keys, but other values would mean other arithmetic.
_FIXED = {"n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc"}
_FIXED |= {"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False}
# From the published names, and from those that transformers saves.
_RENAMES = {
    r"^(model\.)?head\.": "lm_head.",
    r"^model\.embed\.": "model.embed_tokens.",
    r"\.hc_head\.hc_": ".hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


class _Layer(NamedTuple):
    every: int
    before_attention: HyperConnection
    attention: CompressedSelfAttention
    before_experts: HyperConnection
    experts: MixtureOfExperts


class DeepseekV4(Model):
    EMBEDDING = "model.embed_tokens"
    # For images. With a tower, the layers that route by token have a bias too.
    SPARE = r"^model\.(vision\.|aligner\.|image_)|\.gate\.bias(_vl)?$"
    DRAFT_HEAD = r"^model\.mtp\."
    LAYER_TYPES = (_WINDOWED, _SPARSE, "heavily_compressed_attention")
    ROTATES_PARTLY = True
    BLOCK_SIZE = 64  # every block has room for an entry of 128 tokens

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        super().__init__(ctx, hf, tied)
        if ctx.wants_draft_head and getattr(hf, "dspark_block_size", None):
            raise ValueError('Its draft layers are for DSpark, and not for mtp. Try "ngram".')
        size, self._streams = hf.hidden_size, hf.hc_mult
        rotary = partial(Rotary, hf, hf.qk_rope_head_dim, ctx.device)
        self._plain_rotary, self._rotary = rotary("main"), rotary("compress")
        kinds = zip(hf.layer_types, hf.mlp_layer_types, strict=True)
        self.layers = [_layer(ctx, f"model.layers.{n}", hf, *kind) for n, kind in enumerate(kinds)]
        self._end = _connection(ctx, hf, "model.hc_head", "model.norm", is_last=True)
        self._size, self._drafts = size, ctx.wants_draft_head
        if self._drafts:  # which reads the streams, and not their normalized sum
            ctx, name = replace(ctx, in_draft_head=True), "model.mtp.0"
            self.hidden_width += hf.hc_mult * size
            self._draft_inputs = [
                (
                    RMSNorm(ctx, f"{name}.{each}norm", hf.rms_norm_eps),
                    Linear(ctx, Projection(f"{name}.{each}_proj", size, size)),
                )
                for each in "eh"
            ]
            self._draft_layer = _layer(ctx, name, hf, _WINDOWED, "moe")
            self._draft_end = _connection(ctx, hf, f"{name}.hc_head", f"{name}.norm", is_last=True)

    @staticmethod
    def respell(values: dict[str, Any]) -> None:
        for ratio in values.get("compress_ratios") or ():
            checks.one_of("Each of compress_ratios", ratio, (0, 4, 128))
        if (stored := values.get("quantization_config")) and stored.get("quant_method") == "fp8":
            values["quantization_config"] = {"expert_dtype": values.get("expert_dtype")} | stored

    @staticmethod
    def check(hf: Any) -> None:
        check_fixed(hf, _FIXED)
        checks.one_of("hidden_act", hf.hidden_act, ("silu", "swish"))
        checks.one_of("scoring_func", hf.scoring_func, ("sqrtsoftplus", "sigmoid"))
        for name in (
            "hc_mult",
            "hc_sinkhorn_iters",
            "q_lora_rank",
            "o_lora_rank",
            "sliding_window",
        ):
            checks.integer(name, getattr(hf, name), 1)
        for name in ("swiglu_limit", "routed_scaling_factor", "hc_eps"):
            checks.positive(name, getattr(hf, name))
        if hf.num_attention_heads % checks.integer("o_groups", hf.o_groups, 1):
            raise ValueError(f"Its {hf.num_attention_heads} heads do not make {hf.o_groups} groups")
        for name in ("head_dim", "index_head_dim", "qk_rope_head_dim"):
            checks.even(name, getattr(hf, name), max(2, hf.qk_rope_head_dim))
        for kind in {*hf.layer_types} - {_WINDOWED}:
            checks.one_of("compress_rates", hf.compress_rates[kind], [2**n for n in range(1, 9)])

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        for pattern, replacement in _RENAMES.items():
            checkpoint.rename(pattern, replacement)

    def forward(self, step: StepInput) -> Tensor:
        streams = self.embedding.embed(step.token_ids)[:, None].repeat(1, self._streams, 1)
        return self._decode(streams, self.layers, self._end, step)

    def draft(self, step: StepInput, hidden: Tensor) -> Tensor:
        halves = self.embedding.embed(step.token_ids), hidden[:, self._size :]
        token, streams = (
            project(norm(x.reshape(-1, self._size).contiguous())).view(len(x), -1, self._size)
            for (norm, project), x in zip(self._draft_inputs, halves, strict=True)
        )
        return self._decode(streams + token, [self._draft_layer], self._draft_end, step)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden[:, : self._size].contiguous())

    def _decode(
        self, streams: Tensor, layers: list[_Layer], end: HyperConnection, step: StepInput
    ) -> Tensor:
        rows = slots_and_lens(step.layers[0].batch, len(streams))
        positions = self._positions({layer.every for layer in layers}, step, *rows)
        state = Streams(streams)
        for layer in layers:
            wanted = step.wanted if layer is layers[-1] else None
            x, streams, mixture = layer.before_attention(state)
            x = layer.attention(x, positions[layer.every], step, wanted)
            assert mixture is not None
            state = Streams(only(wanted, streams), x, only(wanted, mixture))
            x, streams, mixture = layer.before_experts(state)
            state = Streams(streams, layer.experts(x, None, only(wanted, step.token_ids)), mixture)
        x, streams, _ = end(state)
        return torch.cat([x, streams.flatten(1)], 1) if self._drafts else x

    def _positions(
        self, rates: set[int], step: StepInput, slots: Tensor, lens: Tensor
    ) -> dict[int, Positions]:
        found = {}
        if 0 in rates:
            found[0] = Positions(angles := self._plain_rotary(step), angles, slots, lens, lens)
        if rates - {0}:
            angles = self._rotary(step)
        for every in rates - {0}:
            firsts = self._rotary(replace(step, positions=step.positions + (1 - every)))
            found[every] = Positions(angles, firsts, slots, lens, (lens // every).clamp_(min=1))
        return found


def _connection(ctx: LayerContext, hf: Any, *names: str, is_last: bool = False) -> HyperConnection:
    terms = {"norm_eps": hf.rms_norm_eps, "eps": hf.hc_eps, "rounds": hf.hc_sinkhorn_iters}
    return HyperConnection(ctx, *names, count=hf.hc_mult, **terms, is_last=is_last)


def _layer(ctx: LayerContext, name: str, hf: Any, kind: str, experts_kind: str) -> _Layer:
    index = IndexShape(hf.index_n_heads, hf.index_head_dim, hf.index_topk)
    attention = CompressedSelfAttention(
        ctx,
        f"{name}.attn",
        heads=hf.num_attention_heads,
        size=hf.head_dim,
        rope_size=hf.qk_rope_head_dim,
        query_rank=hf.q_lora_rank,
        groups=hf.o_groups,
        group_rank=hf.o_lora_rank,
        window=hf.sliding_window,
        eps=hf.rms_norm_eps,
        every=(every := 0 if kind == _WINDOWED else hf.compress_rates[kind]),
        index=index if kind == _SPARSE else None,
    )
    first, second = (
        _connection(ctx, hf, f"{name}.hc_{each}", f"{name}.{each}_norm") for each in ("attn", "ffn")
    )
    return _Layer(every, first, attention, second, _experts(ctx, f"{name}.ffn", hf, experts_kind))


def _experts(ctx: LayerContext, name: str, hf: Any, kind: str) -> MixtureOfExperts:
    count, top_k, bias, table = hf.n_routed_experts, hf.num_experts_per_tok, None, None
    if kind == "hash_moe":
        ids = Indices("int32", count)
        table = ctx.replicated_in(ids, f"{name}.gate.tid2eid", hf.vocab_size, top_k)
    else:
        bias = ctx.replicated(f"{name}.gate.bias", count, dtype="float32")
    shares, factor = hf.scoring_func, float(hf.routed_scaling_factor)
    return MixtureOfExperts(
        ctx,
        f"{name}.experts",
        count,
        hf.moe_intermediate_size,
        Gate("clamped", float(hf.swiglu_limit)),
        ExactRouter(ctx, f"{name}.gate", count),
        Routing(top_k, LEAST_SIGMOID_TOTAL, bias, shares=shares, factor=factor, table=table),
        names=NUMBERED_NAMES,
        shared=f"{name}.shared_experts",
    )
