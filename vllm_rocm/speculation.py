"""The option `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from vllm_rocm import checks

MAX_DRAFTS = 16
# Up to about this many rows a step is bound by reading the weights, so drafts ride along.
_CHEAP_ROWS = 128
IGNORED_KEYS = (
    *("draft_tensor_parallel_size", "enforce_eager", "disable_padded_drafter_batch"),
    *("attention_backend", "moe_backend", "max_model_len", "draft_sample_method"),
)


@dataclass(frozen=True)
class Speculation:
    method: str
    num_speculative_tokens: int
    disable_by_batch_size: int  # no drafts while more sequences run
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5

    @staticmethod
    def read(given: Mapping[str, Any]) -> "Speculation":
        known = [field.name for field in fields(Speculation)]
        found = checks.known_options(given, known, IGNORED_KEYS, {})
        found = {name: value for name, value in found.items() if value is not None}
        if isinstance(model := found.get("model"), os.PathLike):
            model = found["model"] = os.fspath(model)
        if model == "ngram":
            found = {"method": "ngram"} | found | {"model": None}
        method = checks.text("method", found.get("method", "draft_model" if model else ""))
        if method == "ngram_gpu":  # vLLM's name for a search on the device, which ours always is
            method = "ngram"
        elif method.endswith("_mtp"):  # such as qwen3_next_mtp. In vLLM too, the model decides
            method = "mtp"
        checks.one_of("speculative_config's method", method, ("ngram", "draft_model", "mtp"))
        if (method == "draft_model") != (found.get("model") is not None):
            raise ValueError("speculative_config takes a model with draft_model, and only then")
        for name in ("model", "revision"):
            checks.text(f"speculative_config's {name}", found.get(name) or "")
        name = "num_speculative_tokens"
        count = checks.integer(name, found.get(name, 1 if method == "mtp" else None), 1, MAX_DRAFTS)
        max_batch_size = found.get("disable_by_batch_size", _CHEAP_ROWS // (count + 1))
        shortest = checks.integer("prompt_lookup_min", found.get("prompt_lookup_min", 1), 1, 64)
        longest = found.get("prompt_lookup_max", max(shortest, Speculation.prompt_lookup_max))
        longest = checks.integer("prompt_lookup_max", longest, shortest, 64)
        return Speculation(
            method,
            count,
            checks.integer("disable_by_batch_size", max_batch_size, 1),
            found.get("model"),
            found.get("revision"),
            found.get("prompt_lookup_min", min(longest, Speculation.prompt_lookup_min)),
            longest,
        )
