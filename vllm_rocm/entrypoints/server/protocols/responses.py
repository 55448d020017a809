"""/v1/responses, without stored state."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols import responses_body, wire
from vllm_rocm.entrypoints.server.protocols.blocks import SCORE_FIELDS, Block, BlockJob
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.entrypoints.server.service import Service

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "user")
# By an item's type: the prefix of its id, the stem of its text's events, and its text's field.
_WORDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseJob(BlockJob):
    PATH = wire.RESPONSES
    LACKING_FIELDS = (
        *("previous_response_id", "conversation", "background", "prompt"),
        *("context_management", "moderation", *SCORE_FIELDS),
    )

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        if (limit := body.get("max_output_tokens")) is not None:
            checks.integer("max_output_tokens", limit, 1)
        offered = responses_body.offered_tools(body)
        self._tools = responses_body.tools_by_name(offered)
        self._take_turn(service, responses_body.as_chat(body, self._tools), limit)
        self._fields = {name: body.get(name) for name in _ECHOED} | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(self._arrival),
            "model": self._model,
            "store": False,
            "tools": offered,
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": wire.flag(body, "parallel_tool_calls", default=True),
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
        }
        self._size += len(wire.dumps(self._fields))  # a NaN among them is refused here
        self._numbers = itertools.count()
        self._items: list[Json] = []  # those that are done

    def _whole(self) -> Json:
        whole = self._fields | {"status": "in_progress", "output": self._items}
        whole |= dict.fromkeys(("error", "incomplete_details", "usage"))
        if self._ending is None:
            return whole
        whole["usage"] = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._made_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": self._prompt_tokens + self._made_tokens,
        }
        if self._ending.finish_reason != "length":
            return whole | {"status": "completed"}
        return whole | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
        }

    def _frame(self, event: Json) -> str:
        head = {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
        return wire.named_event(event | head)

    def last_events(self, error: ApiError | None) -> str:
        if error is None:
            return ""
        code = "invalid_prompt" if error.status == 400 else "server_error"
        cause = {"code": code, "message": error.body["error"]["message"]}
        failed = self._fields | {"status": "failed", "output": self._items, "error": cause}
        first = error.event(self.PATH, next(self._numbers))
        return first + self._frame({"type": "failed", "response": failed})

    def _begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": kind, "response": self._whole()}

    def _end(self) -> Iterator[Json]:
        whole = self._whole()
        yield {"type": whole["status"], "response": whole}

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json = {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "call":
            tool = self._tools.get(block.name)  # a model may make one up
            kind = "custom_tool_call" if tool and tool.is_custom else "function_call"
            item = {"type": kind, "call_id": block.id, _WORDS[kind][2]: ""}
            item |= tool.naming if tool else {"name": block.name}
        prefix, self._stem, self._text_field = _WORDS[item["type"]]
        self._item = item | {
            "id": f"{prefix}_{self._unique_id}{block.index}",
            "status": "in_progress",
        }
        self._place = {"item_id": self._item["id"], "output_index": block.index}
        self._no_scores: Json = {"logprobs": []} if block.kind == "content" else {}
        yield {"type": "output_item.added", "output_index": block.index, "item": self._item}
        if block.kind != "call":
            self._place["content_index"] = 0
            yield {"type": "content_part.added", **self._place, "part": self._part(block)}

    def _part(self, block: Block) -> Json:
        notes: Json = {"annotations": []} if block.kind == "content" else {}
        return {"type": self._stem, "text": block.text, **notes, **self._no_scores}

    def _text_event(self, moment: str, fields: Json) -> Json:
        return {"type": f"{self._stem}.{moment}", **self._place, **fields, **self._no_scores}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if self._text_field != "input":  # that is known only once its JSON is whole
            yield self._text_event("delta", {"delta": text})

    def _close(self, block: Block) -> Iterator[Json]:
        fields: Json = {self._text_field: block.text}
        if self._text_field == "input":
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                fields["input"] = checks.text("input", json.loads(block.text)["input"])
            yield self._text_event("delta", {"delta": fields["input"]})
        yield self._text_event("done", fields)
        if block.kind != "call":
            fields = {"content": [part := self._part(block)]}
            yield {"type": "content_part.done", **self._place, "part": part}
        item = self._item | fields | {"status": "incomplete" if block.is_cut else "completed"}
        self._items.append(item)
        yield {"type": "output_item.done", "output_index": block.index, "item": item}
