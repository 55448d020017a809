"""The door of a pooling model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_rocm import checks
from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine.request_builder import RequestBuilder, Settings
from vllm_rocm.pooling import CANNOT_GENERATE, VectorParams
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text.image_prompts import PromptImage


class PoolingBuilder(RequestBuilder):
    """Its prompts come from `PooledPrompts`, and so fit the context."""

    def __init__(self, config: EngineConfig, tokenizer: Any, pool: PoolShape) -> None:
        super().__init__(config, tokenizer, pool)
        assert config.model.pooling is not None
        self._token_types = config.model.pooling.token_types
        # The vector stands for one token of output, which takes no room.
        self._model = replace(config.model, max_model_len=config.model.max_model_len + 1)

    def settings(self, params: SamplingParams, *more: Any, **options: Any) -> Settings:
        if not isinstance(params, VectorParams):
            raise ValueError(CANNOT_GENERATE)
        return super().settings(params, *more, **options)

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int], str, list[PromptImage]]:
        assert isinstance(prompt, Mapping)
        types = (others := dict(prompt)).pop("token_type_ids", None)
        text, tokens, salt, images = super()._read_prompt(others)
        if types is not None:
            if len(types) != len(tokens):
                raise ValueError(f"There are {len(tokens)} tokens, but {len(types)} token_type_ids")
            types, size = self._in_vocabulary("token_type_ids", types), self._vocab_size
            checks.integer("A token's type", max(types), 0, self._token_types - 1)
            # An encoder finds each token's type within its id.
            tokens = [token + size * kind for token, kind in zip(tokens, types, strict=True)]
        return text, tokens, salt, images
