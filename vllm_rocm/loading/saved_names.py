"""transformers names some weights otherwise in memory, where trainers see them, than in files."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.models.fallback import borrowed


class SavedNames:
    def __init__(self, hf: Any) -> None:
        self._hf = hf

    def as_saved(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Empty if transformers has no such model, for then no trainer has those names."""
        from transformers.core_model_loading import revert_weight_conversion

        if self._blank is None:
            return {}
        return dict(revert_weight_conversion(self._blank, {name: tensor}))

    @cached_property
    def _blank(self) -> Any:
        with suppress(Exception):
            return borrowed.build(self._hf, torch.float32)
        return None
