"""What a chat's reply holds besides its answer, as far as the engine must know."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_rocm.text.reasoning import THINK, Thought, ThoughtTags
from vllm_rocm.text.syntaxes.calls import CallParser


class Calls(NamedTuple):
    """Those that a grammar admits: in place of the constrained answer, or with none at all."""

    syntax: type[CallParser]
    schemas: dict[str, Any]  # of the arguments, by tool
    only_one: bool
    strict: bool = True  # if not, any object will do where the arguments are JSON


@dataclass(frozen=True)
class ReplyForm:
    thought: Thought | None = "over"  # None: only if the prompt has opened one
    calls: Calls | None = None
    markers: tuple[str, ...] = ()  # that parsers look for, and so are not skipped as special
    tags: ThoughtTags = THINK
