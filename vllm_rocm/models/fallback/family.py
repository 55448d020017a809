"""A family for any causal LM of transformers: its own code, around our layers and weights."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.mlp import GATED_NAMES
from vllm_rocm.layers.paged_attention import PagedAttention
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.fallback import borrowed, substitutes
from vllm_rocm.models.fallback.attention_calls import Unfit
from vllm_rocm.models.fallback.trial import Findings, run_trial
from vllm_rocm.models.family import Model
from vllm_rocm.models.mixtures import NUMBERED_NAMES
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts
from vllm_rocm.weights.projection import SplitError

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_OLD_MASKS = r"\.(attn|attention)\.bias$"


@contextmanager
def _refusing(hf: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' code may raise anything
        cause = error if isinstance(error, Unfit) else f"a trial run fails with {error!r}"
        name = hf.architectures[0]
        raise ValueError(f"{name} cannot run through transformers here: {cause}") from error


def check_config(hf: Any) -> None:
    """Refuses what the config alone shows, some of which a short trial would not."""
    with _refusing(hf):
        if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(hf.model_type) != hf.architectures[0]:
            raise Unfit(f"it is not the causal LM of the model type {hf.model_type}")
        if hf.is_encoder_decoder or getattr(hf, "add_cross_attention", False):
            raise Unfit("it attends to an encoder")
        if hf.get_text_config() is not hf:
            raise Unfit("it holds its text model beside others")
        if getattr(hf, "num_kv_shared_layers", 0):
            raise Unfit("some of its layers read the keys and values of others")
        for kind in getattr(hf, "layer_types", None) or ():
            if kind not in ("full_attention", "sliding_attention"):
                raise Unfit(f"it has {kind} layers, whose state or masks our attention lacks")
        rope = getattr(hf, "rope_parameters", None) or {}
        for each in (rope, *rope.values()):
            if isinstance(each, Mapping) and each.get("rope_type") in ("dynamic", "longrope"):
                raise Unfit(f"its {each['rope_type']} RoPE would follow a step's longest sequence")
        for name in _SIZES:
            if not isinstance(size := getattr(hf, name, None), int) or size < 1:
                raise Unfit(f"it is no decoder that runs on attention: its {name} is {size}")


def fallback_family(hf: Any, max_len: int) -> type[Model]:
    """Or a refusal."""
    with _refusing(hf):
        return _family(pickle.dumps(hf), max_len)


@lru_cache(maxsize=4)  # a start asks several times
def _family(config: bytes, max_len: int) -> type[Model]:
    hf = pickle.loads(config)
    findings, lm = run_trial(hf, max_len), borrowed.build(hf, torch.float32)
    names = {module: name for name, module in lm.named_modules()}
    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    size = (hf.vocab_size, hf.hidden_size)
    if type(head) is not nn.Linear or not embedding.weight.shape == head.weight.shape == size:
        raise Unfit("its embedding or its head is not a plain table of the vocabulary")
    own_experts = any(borrowed.is_experts(each) and not substitutes.gate_of(each) for each in names)

    class Family(Fallback):
        BASE, EMBEDDING, HEAD = lm.base_model_prefix, names[embedding], names[head]
        SPARE = "|".join([_OLD_MASKS, *(lm._keys_to_ignore_on_load_unexpected or ())])
        WAITS_FOR_DEVICE = findings.waits or own_experts
        FINDINGS = findings

    return Family


class Fallback(Model):
    FINDINGS: ClassVar[Findings]
    PACKS_HEAD = False  # the model's own code may read its weight

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        start = f"{hf.architectures[0]} runs through transformers, and so"
        if ctx.group.size > 1:
            raise SplitError(f"{start} cannot be split over ranks")
        if ctx.shape.cache_format:  # its scales come from bounds that only our own layers have
            raise ValueError(f"{start} cannot have an FP8 cache. Leave kv_cache_dtype at auto.")
        super().__init__(ctx, hf, tied)
        self._dtype, found = getattr(torch, ctx.shape.dtype), self.FINDINGS
        self.attentions = [
            PagedAttention(ctx, name, rotation=None, **call._asdict())
            for name, call in found.attentions
        ]
        lm = borrowed.build(hf, self._dtype)
        substitutes.substitute(ctx, lm, found, self.head)
        self._halves = borrowed.Halves(lm)

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """To the names that transformers uses in memory, but with experts apart."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        lm, entries = borrowed.build(hf, torch.float32), {}
        rules = get_model_conversion_mapping(lm)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        held = lm.state_dict().keys()
        for stored, entry in checkpoint.entries.items():
            name = stored
            for rule in rules:
                name = name if rule in converters else rule.rename_source_key(name)[0]
            name = stored if stored in held and name not in held else name
            with _refusing(hf):
                for rule in converters:
                    if rule.rename_source_key(name)[1] and not _only_stacks(rule):
                        raise Unfit(f"its weight {stored} is stored in another form")
            entries[name] = entry
        checkpoint.entries = entries
        for numbered, usual in zip(NUMBERED_NAMES, GATED_NAMES, strict=True):
            checkpoint.rename(rf"(\.experts\.\d+)\.{numbered}\.", rf"\1.{usual}.")
        if any(map(substitutes.has_usual_layout, lm.modules())):
            split_experts(checkpoint)

    def forward(self, step: StepInput) -> Tensor:
        attentions = (partial(_attend, layer, step) for layer in self.attentions)
        return only(step.wanted, self._halves.states(step.token_ids, step.positions, attentions))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._halves.logits(hidden).to(self._dtype)


def _only_stacks(rule: Any) -> bool:
    kinds = {type(each).__name__ for each in rule.operations}
    return "MergeModulelist" in kinds and kinds <= {"MergeModulelist", "Concatenate"}


def _attend(
    layer: PagedAttention, step: StepInput, module: nn.Module, *arguments: Any, **_: Any
) -> Tensor:
    """The trial has seen the mask and the options, and the layer was made from them."""
    qkv = torch.cat([x[0].transpose(0, 1) for x in arguments[:3]], dim=1)
    qkv = qkv.to(getattr(torch, layer.need.dtype)).contiguous()
    return layer(qkv, None, step).view(1, len(qkv), -1, layer.need.head_size)
