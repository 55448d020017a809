"""Anthropic's /v1/messages, and its count_tokens."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols import wire
from vllm_rocm.entrypoints.server.protocols.blocks import SCORE_FIELDS, Block, BlockJob
from vllm_rocm.entrypoints.server.protocols.messages_body import as_chat
from vllm_rocm.entrypoints.server.protocols.tokenization import tokenize
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.entrypoints.server.service import Service

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, body: Json) -> Json:
    chat = as_chat(body, service.options.default_chat_template_kwargs)
    return {"input_tokens": tokenize(service, chat)["count"]}


class MessageJob(BlockJob):
    PATH = wire.MESSAGES
    LACKING_FIELDS = ("container", "mcp_servers", *SCORE_FIELDS)

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        limit = checks.integer("max_tokens", body.get("max_tokens"), 1)
        self._take_turn(service, as_chat(body, service.options.default_chat_template_kwargs), limit)

    def _whole(self) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        content = list(map(_content, self._blocks))
        return head | {"model": self._model, "content": content, **self._stop(), **self._usage()}

    def _stop(self) -> Json:
        reason = sequence = None
        if (ending := self._ending) and ending.finish_reason == "length":
            reason = "model_context_window_exceeded" if self.is_cut_by_context else "max_tokens"
        elif ending and isinstance(ending.stop_reason, str):
            reason, sequence = "stop_sequence", ending.stop_reason
        elif ending:
            reason = "tool_use" if any(each.kind == "call" for each in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of the input add up to the prompt."""
        usage = {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._made_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens()},
        }
        return {"usage": usage}

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole()}

    def _open(self, block: Block) -> Iterator[Json]:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, name: text})

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), **self._usage()}
        yield {"type": "message_stop"}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # clients drop a thought that has no signature
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": _input(block)}


def _input(block: Block) -> Json:
    """Of a call that was cut short, Anthropic's client keeps the values that are whole."""
    with suppress(ValueError):
        parsed = from_json(block.text.strip() or "{}", allow_partial=block.is_cut)
        wire.dumps(parsed)  # refuses NaN
        if isinstance(parsed, dict):
            return parsed
    return {"INVALID_JSON": block.text}
