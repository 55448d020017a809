"""/v1/chat/completions"""

from collections.abc import Iterator

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.choices import ChoiceJob
from vllm_rocm.entrypoints.server.protocols.sampling import sampling_options
from vllm_rocm.entrypoints.server.protocols.turn import Turn, new_call_id
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.text.reply_reader import ReplyReader


class ChatJob(ChoiceJob):
    PATH = "/v1/chat/completions"
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    LACKING_FIELDS = ("echo", "functions", "function_call")

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        if self.is_streamed and "prompt_logprobs" in body:
            raise ValueError("A streamed chat has no place for prompt_logprobs")
        options = {"max_tokens": None} | sampling_options(body, service.engine.sampling_defaults)
        if flag(body, "logprobs"):
            options["logprobs"] = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        elif body.get("top_logprobs"):
            raise ValueError("top_logprobs needs logprobs to be true")
        self._turn = turn = Turn(service, body, options["structured_outputs"])
        options["structured_outputs"], prompt = turn.constraint, turn.prompt
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
        self._make_order([prompt], options, max_tokens, turn.form)
        self._shows_reasoning = flag(body, "include_reasoning", default=True)
        self._messages: dict[int, MessageWriter] = {}
        if self._returns_ids:
            self._first_fields["prompt_token_ids"] = prompt["prompt_token_ids"]
        if flag(body, "return_prompt_text"):
            self._first_fields["prompt_text"] = prompt["prompt"]

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        role = self._service.options.response_role
        if scores := output.prompt_logprobs:
            self._first_fields["prompt_logprobs"] = self._scores.of_a_prompt(
                output.prompt_token_ids, scores
            )
        for each in output.outputs:
            base: Json = {"index": each.index, "logprobs": None, "finish_reason": None}
            if (message := self._messages.get(each.index)) is None:
                message = MessageWriter(self._turn.new_reader(), self._shows_reasoning)
                self._messages[each.index] = message
                if self.is_streamed:
                    yield base | {"delta": {"role": role, "content": ""}}
            delta = message.delta(each.text, each.finish_reason)
            if (count := self.params.logprobs) is not None:
                entries = self._scores.for_chat(each.token_ids, each.logprobs or [], count)
                base["logprobs"] = {"content": entries}
            if self._returns_ids:
                base["token_ids"] = each.token_ids
            if each.finish_reason is not None:
                called = message.call_count and each.finish_reason == "stop"
                chose = called and not self._turn.calls_a_named_tool
                base["finish_reason"] = "tool_calls" if chose else each.finish_reason
                base["stop_reason"] = each.stop_reason
            if not self.is_streamed:
                for call in delta.get("tool_calls", []):
                    del call["index"]
                content = None if message.call_count else ""
                yield base | {"message": {"role": role, "content": content, **delta}}
            elif delta or each.finish_reason or each.logprobs or self._returns_ids:
                yield base | {"delta": delta}


class MessageWriter:
    """One choice's text, as the fields of a message."""

    def __init__(self, reply_reader: ReplyReader, shows_reasoning: bool) -> None:
        self._reply_reader = reply_reader
        self._shows_reasoning, self.call_count = shows_reasoning, 0

    def delta(self, text: str, finish_reason: str | None) -> Json:
        texts: dict[str, list[str]] = {}
        calls: list[Json] = []
        for kind, piece in self._reply_reader.feed(text, finish_reason):
            self.call_count += kind == "name"
            if kind in ("name", "arguments"):
                self._add_to_call(calls, kind, piece)
            elif kind == "content" or self._shows_reasoning:
                texts.setdefault(kind, []).append(piece)
        delta: Json = {kind: "".join(pieces) for kind, pieces in texts.items()}
        if "reasoning" in delta:
            delta["reasoning_content"] = delta["reasoning"]  # DeepSeek's name for it
        return delta | {"tool_calls": calls} if calls else delta

    def _add_to_call(self, calls: list[Json], kind: str, piece: str) -> None:
        if kind == "name" or not calls:
            calls.append({"index": self.call_count - 1, "function": {"arguments": ""}})
        if kind == "name":
            calls[-1] |= {
                "id": new_call_id(),
                "type": "function",
                "function": {"name": piece, "arguments": ""},
            }
        else:
            calls[-1]["function"]["arguments"] += piece
