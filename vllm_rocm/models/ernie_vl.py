"""The text model of ERNIE 4.5 VL, in which the tokens of images have experts of their own."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import checks
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.layers.moe import MixtureOfExperts
from vllm_rocm.layers.step_input import StepInput, only
from vllm_rocm.models.ernie import Ernie, mixture
from vllm_rocm.models.llama import FeedForward
from vllm_rocm.weights.checkpoint import Checkpoint, split_experts

_KINDS, _BIAS = ("text_moe", "vision_moe"), "moe_statics.e_score_correction_bias"


class ErnieVl(Ernie):
    SPARE = r"\.vision_moe\.|^model\.mtp_"  # the first, if it takes no images

    def __init__(self, ctx: LayerContext, hf: Any, tied: bool) -> None:
        self._for_images: dict[int, MixtureOfExperts] = {}  # by layer
        super().__init__(ctx, hf, tied)

    @staticmethod
    def check(hf: Any) -> None:
        checks.one_of("rope_type", hf.rope_parameters["rope_type"], ("default",))
        checks.one_of("The length of moe_intermediate_size", len(hf.moe_intermediate_size), (2,))
        checks.integer(
            "The length of mlp_layer_types", len(hf.mlp_layer_types), hf.num_hidden_layers
        )

    @staticmethod
    def rearrange(checkpoint: Checkpoint, hf: Any) -> None:
        """Baidu numbers the experts for images after the others, and transposes the routers."""
        for name in checkpoint.matching(r"\.mlp\.experts\.\d+\."):
            start, _, end = name.partition(".experts.")
            index, _, end = end.partition(".")
            is_image = int(index) >= hf.moe_num_experts
            new = f"{_KINDS[is_image]}.experts.{int(index) - is_image * hf.moe_num_experts}"
            checkpoint.entries[f"{start}.{new}.{end}"] = checkpoint.entries.pop(name)
        for name in checkpoint.matching(r"\.mlp\.gate\.weight(_1)?$"):
            checkpoint.transpose(name)
        checkpoint.rename(r"\.mlp\.gate\.weight$", ".mlp.text_moe.gate.weight")
        checkpoint.rename(r"\.mlp\.gate\.weight_1$", ".mlp.vision_moe.gate.weight")
        for name in checkpoint.matching(rf"\.mlp\.{_BIAS}$"):
            text, images = (name.replace(".mlp.", f".mlp.{kind}.") for kind in _KINDS)
            checkpoint.replace(name, {text: lambda x: x[:1], images: lambda x: x[1:]})
        split_experts(checkpoint)
        checkpoint.rename(r"\.gate\.moe_statics\.", ".moe_statics.")

    def feed_forward(self, ctx: LayerContext, name: str, hf: Any, layer: int) -> FeedForward:
        if hf.mlp_layer_types[layer] != "sparse":
            return super().feed_forward(ctx, name, hf, layer)
        for_text, for_images = hf.moe_intermediate_size
        if ctx.vision:
            self._for_images[layer] = mixture(ctx, f"{name}.mlp.vision_moe", hf, for_images)
        return mixture(ctx, f"{name}.mlp.text_moe", hf, for_text, f"{name}.mlp.shared_experts")

    def forward(self, step: StepInput) -> Tensor:
        if step.images is None:
            return super().forward(step)
        covered, layers = step.images.covered, list(self.layers)
        # The host knows how many the others are, so a sort finds them with no wait for the device.
        is_covered = torch.zeros_like(step.token_ids).index_fill_(0, covered, 1)
        others = is_covered.argsort(stable=True)[: len(is_covered) - len(covered)]
        for at, for_images in self._for_images.items():
            mlp: Any = layers[at].mlp
            mlp = partial(mlp.beside, for_images, others, covered)
            layers[at] = layers[at]._replace(mlp=mlp)
        x = step.with_images(self.embed(step.token_ids))
        return only(step.wanted, self._decode(x, layers, self.norm, replace(step, wanted=None)))
