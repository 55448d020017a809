"""What a chat's reply holds besides its answer, as far as the engine must know."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_rocm.text.reasoning import Thought


class CallFrame(NamedTuple):
    """How a model writes a call as a JSON object."""

    openers: tuple[str, ...]  # any one of them
    closer: str
    arguments_key: str
    listed: bool = False  # all calls stand in one JSON list, after one opener


class Calls(NamedTuple):
    """Those that a grammar admits: in place of the constrained answer, or with none at all."""

    frame: CallFrame
    schemas: dict[str, Any]  # of the arguments, by tool. With None, any object will do.
    only_one: bool


@dataclass(frozen=True)
class ReplyForm:
    thought: Thought | None = "over"  # None: only if the prompt has opened one
    calls: Calls | None = None
    markers: tuple[str, ...] = ()  # that parsers look for, and so are not skipped as special
