"""The angles of rotary position embeddings. They are computed once a step, for all like layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.layers.step_input import StepInput


class Rotary:
    def __init__(
        self, hf: Any, size: int, device: torch.device, layer_type: str | None = None
    ) -> None:
        """`size` counts the dimensions that turn. `layer_type` is for a config that has several."""
        rope = self._rope = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
        exponents = torch.arange(0, size, 2).float() / size
        frequencies, self._scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
        if rope["rope_type"] not in ("default", "dynamic"):
            compute = partial(ROPE_INIT_FUNCTIONS[rope["rope_type"]], hf, layer_type=layer_type)
            frequencies, self._scale = compute()
        self._frequencies: Tensor = frequencies.to(device)
        if rope["rope_type"] == "longrope":
            self._trained_len = rope["original_max_position_embeddings"]
            self._long_frequencies = compute(seq_len=self._trained_len + 1)[0].to(device)
        elif rope["rope_type"] == "dynamic":
            self._trained_len = hf.max_position_embeddings
            self._stretch_exponents = (exponents * (-size / (size - 2))).to(device)

    def __call__(self, step: StepInput) -> Angles:
        own = step.rotary_positions
        angles = (step.positions[:, None] if own is None else own) * self._frequencies_for(step)
        if self._scale == 1.0:
            return Angles(angles.cos(), angles.sin())
        return Angles(angles.cos() * self._scale, angles.sin() * self._scale)

    def _frequencies_for(self, step: StepInput) -> Tensor:
        if self._rope["rope_type"] == "longrope":
            is_long = step.rotary_lens[:, None] > self._trained_len
            return torch.where(is_long, self._long_frequencies, self._frequencies)
        if self._rope["rope_type"] == "dynamic":
            # transformers stretches by the length at the time: a prompt's, then each new token's.
            length = torch.maximum(step.rotary_lens, step.positions + 1)
            excess = (length - self._trained_len).clamp(min=0).float()
            stretch: Tensor = 1 + self._rope["factor"] * excess / self._trained_len
            return self._frequencies * stretch[:, None] ** self._stretch_exponents
        return self._frequencies
