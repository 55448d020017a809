"""The angles of rotary position embeddings. They are computed once a step, for all layers."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_rocm.kernels.arguments import Angles
from vllm_rocm.layers.step_input import StepInput


class Rotary:
    def __init__(self, hf_config: Any, head_size: int, device: torch.device) -> None:
        rope = hf_config.rope_parameters
        exponents = torch.arange(0, head_size, 2).float() / head_size
        frequencies, self._scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
        if rope["rope_type"] not in ("default", "dynamic"):
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config)
        self._frequencies = frequencies.to(device)
        self._dynamic_factor = rope["factor"] if rope["rope_type"] == "dynamic" else None
        self._trained_len = hf_config.max_position_embeddings
        self._stretch_exponents = (exponents * (-head_size / (head_size - 2))).to(device)

    def __call__(self, step: StepInput) -> Angles:
        frequencies = self._frequencies
        if (factor := self._dynamic_factor) is not None:
            # transformers stretches by the length at the time: a prompt's, then each new token's.
            length = torch.maximum(step.prompt_lens, step.positions + 1)
            excess = (length - self._trained_len).clamp(min=0).float()
            stretch = 1 + factor * excess / self._trained_len
            frequencies = frequencies * stretch[:, None] ** self._stretch_exponents
        angles = step.positions[:, None] * frequencies
        if self._scale == 1.0:
            return angles.cos(), angles.sin()
        return angles.cos() * self._scale, angles.sin() * self._scale
