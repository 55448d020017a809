"""/v1/chat/completions"""

import inspect
import secrets
import string
from collections.abc import Iterator

from vllm_rocm import checks
from vllm_rocm.entrypoints.openai.job import Job, prompt_logprobs
from vllm_rocm.entrypoints.openai.protocol import Json, finite, flag, without_nulls
from vllm_rocm.entrypoints.openai.sampling import sampling_options
from vllm_rocm.entrypoints.openai.service import Service
from vllm_rocm.entrypoints.openai.tools import ToolUse, read_tool_use
from vllm_rocm.logprobs import Logprob
from vllm_rocm.outputs import CompletionOutput, RequestOutput
from vllm_rocm.sampling_params import StructuredOutputsParams
from vllm_rocm.text import chat
from vllm_rocm.text.reply_parser import Event, ReasoningParser, ReplyParser


def chat_prompt(service: Service, body: Json, tools: list[Json] | None) -> Json:
    variables = without_nulls("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    # A template is a program, and the other arguments are not the template's.
    arguments = inspect.signature(service.tokenizer.apply_chat_template).parameters
    if refused := sorted(variables.keys() & arguments.keys() | body.keys() & {"chat_template"}):
        raise ValueError(f"A request cannot set {', '.join(refused)}")
    continues = flag(body, "continue_final_message")
    options = {
        "add_generation_prompt": flag(body, "add_generation_prompt", default=not continues),
        "continue_final_message": continues,
        "tools": tools,
        "documents": body.get("documents"),
        **({"reasoning_effort": body["reasoning_effort"]} if "reasoning_effort" in body else {}),
    }
    template, messages = service.options.chat_template, body.get("messages")
    text = chat.render(service.tokenizer, messages, template, options | variables)
    special = flag(body, "add_special_tokens")
    return chat.tokenized(service.tokenizer, service.check_length(text), special=special)


class ChatJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        if refused := [name for name in ("echo", "functions", "function_call") if body.get(name)]:
            raise ValueError(f"Chat does not support {' or '.join(refused)}")
        if self.streams and "prompt_logprobs" in body:
            raise ValueError("A streamed chat has no place for prompt_logprobs")
        self._tool_use = use = read_tool_use(body, service.options.tool_parser)
        self._replies: dict[int, _Reply] = {}
        options = {"max_tokens": None} | sampling_options(body, service.engine.sampling_defaults)
        if flag(body, "logprobs"):
            options["logprobs"] = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        elif body.get("top_logprobs"):
            raise ValueError("top_logprobs needs logprobs to be true")
        if use.schema is not None:
            options["structured_outputs"] = StructuredOutputsParams(json=use.schema)
        # A grammar holds from the first token on, so there is no thinking to find.
        self._reasoning = (
            None if options["structured_outputs"] else service.options.reasoning_parser
        )
        if self._reasoning or (use.parser and use.schema is None):
            options["skip_special_tokens"] = False  # the markers may be special tokens
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
        self._settle([chat_prompt(service, body, use.tools)], options, max_tokens)
        self._begun = None  # the text of the message that the reply continues
        if flag(body, "continue_final_message"):
            self._begun = chat.text_of(body["messages"][-1])

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        role = self._service.options.response_role
        for each in output.outputs:
            base: Json = {"index": each.index, "logprobs": None, "finish_reason": None}
            if (reply := self._replies.get(each.index)) is None:
                thinking = (
                    ReasoningParser(self._reasoning, output.prompt or "", self._begun)
                    if self._reasoning
                    else None
                )
                reply = self._replies[each.index] = _Reply(thinking, self._tool_use)
                if self.streams:
                    yield base | {"delta": {"role": role, "content": ""}}
            delta = reply.delta(each.text, last=each.finish_reason is not None)
            if each.logprobs is not None:
                base["logprobs"] = {"content": self._logprobs(each)}
            if each.finish_reason is not None:
                called = reply.calls and each.finish_reason == "stop"
                base["finish_reason"] = (
                    self._tool_use.finish_reason if called else each.finish_reason
                )
                base["stop_reason"] = each.stop_reason
            if not self.streams:
                for call in delta.get("tool_calls", []):
                    del call["index"]
                content = None if reply.calls else ""
                self._head |= prompt_logprobs(output)
                yield base | {"message": {"role": role, "content": content, **delta}}
            elif delta or each.finish_reason or each.logprobs:
                yield base | {"delta": delta}

    def _logprobs(self, output: CompletionOutput) -> list[Json]:
        vocabulary, count = self._service.vocabulary, self.params.logprobs
        assert vocabulary is not None

        def entry(token: int, score: Logprob) -> Json:
            text, data = vocabulary.unique_text_of(token), list(vocabulary.bytes_of(token))
            return {"token": text, "logprob": finite(score.logprob), "bytes": data}

        def likeliest(place: dict[int, Logprob]) -> list[Json]:
            ranked = sorted(place.items(), key=lambda item: -item[1].logprob)
            return [entry(*item) for item in ranked[:count]]

        return [
            entry(token, place[token]) | {"top_logprobs": likeliest(place)}
            for token, place in zip(output.token_ids, output.logprobs or [], strict=True)
        ]


class _Reply:
    """One choice's text, as the fields of a message."""

    def __init__(self, thinking: ReplyParser | None, use: ToolUse) -> None:
        self._thinking, self._tools = thinking, use.parser() if use.parser else None
        self._only_one, self.calls = use.only_one, 0

    def delta(self, text: str, *, last: bool) -> Json:
        events: list[Event] = [("content", text)] if text else []
        if self._thinking is not None:
            events = self._thinking.feed(text, last=last)
        if self._tools is not None:
            content = "".join(piece for kind, piece in events if kind == "content")
            events = [e for e in events if e[0] != "content"] + self._tools.feed(content, last=last)
        delta: Json = {}
        for kind, piece in events:
            self.calls += kind == "name"
            if kind in ("content", "reasoning"):
                delta[kind] = delta.get(kind, "") + piece
            elif self.calls == 1 or not self._only_one:
                self._add_to_call(delta.setdefault("tool_calls", []), kind, piece)
        if "reasoning" in delta:
            delta["reasoning_content"] = delta["reasoning"]  # the older name
        return delta

    def _add_to_call(self, calls: list[Json], kind: str, piece: str) -> None:
        if kind == "name" or not calls:
            calls.append({"index": self.calls - 1, "function": {"arguments": ""}})
        if kind == "name":
            # Nine letters and digits are the only ids that Mistral's templates take back.
            name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            calls[-1] |= {
                "id": name,
                "type": "function",
                "function": {"name": piece, "arguments": ""},
            }
        else:
            calls[-1]["function"]["arguments"] += piece
