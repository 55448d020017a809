"""What an output must conform to, in vLLM's new spelling and its old one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_rocm import checks
from vllm_rocm.options import takes_vllm_options

_KINDS = ("json", "regex", "choice", "grammar", "json_object")


@takes_vllm_options(("backend", "disable_fallback"), {"structural_tag": ()})
@dataclass
class StructuredOutputsParams:
    """Exactly one of the first five."""

    json: Any = None  # a schema: a dict, its JSON text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # has no effect: they always are
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.json_object = checks.boolean("json_object", self.json_object or False) or None
        if len(given := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"Structured output takes one of {', '.join(_KINDS)}; got {found}")
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        if self.json is not None and not isinstance(self.json, str | Mapping):
            raise checks.invalid("json", "a schema, as a dict or as text", self.json)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name))
        if self.choice is not None:
            self.choice = [
                checks.text("each choice", c) for c in checks.items("choice", self.choice)
            ]
            if not self.choice:
                raise ValueError("choice must not be empty")
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            checks.boolean(name, getattr(self, name))


class GuidedDecodingParams(StructuredOutputsParams):
    """The older name."""


def checked(name: str, value: Any) -> StructuredOutputsParams:
    """A copy that has been checked anew. A dict of the fields will do."""
    if not isinstance(value, StructuredOutputsParams | Mapping):
        raise checks.invalid(name, "a StructuredOutputsParams", value)
    return StructuredOutputsParams(**(value if isinstance(value, Mapping) else vars(value)))
