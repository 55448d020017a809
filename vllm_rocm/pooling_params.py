"""What callers may say of pooling: for one request, and for the whole engine."""

import copy
from dataclasses import dataclass
from typing import Any

from vllm_rocm import checks
from vllm_rocm.options import takes_vllm_options

TASKS = ("embed", "classify")
POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}  # to sentence-transformers'
_OF_TOKENS: dict[str, tuple[Any, ...]] = dict.fromkeys(("step_tag_id", "returned_token_ids"), ())
_LACKING_PARAMS = _OF_TOKENS | dict.fromkeys(
    ("late_interaction_params", "late_chunking_params", "extra_kwargs"), ()
)
_LACKING_KEYS = _OF_TOKENS | {
    **dict.fromkeys(("tok_pooling_type", "max_embed_len", "logit_mean", "logit_sigma"), ()),
    "enable_chunked_processing": (False,),
}
_OTHER_NAMES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}


@takes_vllm_options(("requires_token_ids",), _LACKING_PARAMS)
@dataclass
class PoolingParams:
    """None means what the model's files or `pooler_config` say."""

    use_activation: bool | None = None  # an embedding's is to normalize it
    dimensions: int | None = None
    task: str | None = None
    skip_reading_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        for name in ("use_activation", "skip_reading_prefix_cache"):
            if getattr(self, name) is not None:
                checks.boolean(name, getattr(self, name))
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1)
        if self.task is not None:
            checks.one_of("task", self.task, TASKS)

    def clone(self) -> "PoolingParams":
        return copy.copy(self)


class PoolerConfig(dict[str, Any]):
    """The option `pooler_config`, checked, and with only the keys that are set."""

    def __init__(self, /, **options: Any) -> None:
        known = ("pooling_type", "use_activation", "dimensions", "task", *_OTHER_NAMES)
        ignored = ("enable_flash_late_interaction",)
        for name, value in checks.known_options(options, known, ignored, _LACKING_KEYS).items():
            usual = _OTHER_NAMES.get(name, name)
            if value is not None and self.setdefault(usual, value) != value:
                raise ValueError(f"pooler_config gives {usual} twice, under two names")
        checks.one_of("pooling_type", self.get("pooling_type", "CLS"), POOLING_TYPES)
        PoolingParams(**{name: self[name] for name in self.keys() - {"pooling_type"}})
