"""/v1/chat/completions"""

import inspect
import secrets
import string
from collections.abc import Iterator

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.job import Job
from vllm_rocm.entrypoints.server.protocols.sampling import sampling_options
from vllm_rocm.entrypoints.server.protocols.tools import read_tool_use
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.text import chat, reasoning
from vllm_rocm.text.encoding import too_long
from vllm_rocm.text.messages import text_of
from vllm_rocm.text.reasoning import ReasoningParser, Thought
from vllm_rocm.text.reply_form import ReplyForm
from vllm_rocm.text.reply_reader import ReplyReader


def chat_prompt(service: Service, body: Json, tools: list[Json] | None, token_limit: int) -> Json:
    variables = without_nulls("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    # A template is a program, and the other arguments are not the template's.
    arguments = inspect.signature(service.tokenizer.apply_chat_template).parameters
    if refused := (variables.keys() & arguments.keys()) | (body.keys() & {"chat_template"}):
        raise ValueError(f"A request cannot set {', '.join(sorted(refused))}")
    continues = flag(body, "continue_final_message")
    options = {
        "add_generation_prompt": flag(body, "add_generation_prompt", default=not continues),
        "continue_final_message": continues,
        "tools": tools,
        "documents": body.get("documents"),
        **({"reasoning_effort": body["reasoning_effort"]} if "reasoning_effort" in body else {}),
    }
    if len(messages := checks.items("messages", body.get("messages"))) > token_limit:
        raise ValueError(f"{too_long(token_limit)} {len(messages)} messages")
    text = chat.render(
        service.tokenizer, messages, service.options.chat_template, options | variables
    )
    return service.tokenized(text, special=flag(body, "add_special_tokens"), limit=token_limit)


class ChatJob(Job):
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
        tool_use = read_tool_use(body, service.options.tool_parser, options["structured_outputs"])
        options["structured_outputs"], self._tool_use = tool_use.constraint, tool_use
        prompt = chat_prompt(service, body, tool_use.tools, service.engine.max_model_len)
        self._thought = self._thought_after(prompt["prompt"], body)
        self._markers = tool_use.parser.MARKERS if tool_use.parser else ()
        if self._thought != "over":
            self._markers += (reasoning.OPEN, reasoning.CLOSE)
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
        self._make_order(
            [prompt], options, max_tokens, ReplyForm(self._thought, tool_use.calls, self._markers)
        )
        self._shows_reasoning = flag(body, "include_reasoning", default=True)
        self._messages: dict[int, MessageWriter] = {}
        if self._returns_ids:
            self._first_fields["prompt_token_ids"] = prompt["prompt_token_ids"]
        if flag(body, "return_prompt_text"):
            self._first_fields["prompt_text"] = prompt["prompt"]

    def _thought_after(self, prompt: str, body: Json) -> Thought:
        if (parser := self._service.options.reasoning_parser) is None:
            return "over"
        continues = flag(body, "continue_final_message")
        begun = text_of(body["messages"][-1]) if continues else None
        thought = reasoning.thought_after(prompt, begun)
        # R1 thinks even where no tag opens. Under a grammar, it must write the tag if it wants to.
        always_thinks = parser == "deepseek_r1" and not self._tool_use.has_grammar
        return "opened" if thought == "possible" and always_thinks else thought

    def _new_message(self) -> "MessageWriter":
        calls, vocabulary = self._tool_use.new_parser(), self._service.vocabulary
        assert vocabulary is not None
        openers = calls.OPENERS if calls else ()
        thinking = None if self._thought == "over" else ReasoningParser(self._thought, openers)
        # Under a grammar, what looks like a stray marker is text of the answer.
        hides = self.params.skip_special_tokens and not self._tool_use.has_grammar
        hidden = vocabulary.special_among(self._markers) if hides else ()
        reply_reader = ReplyReader(thinking, calls, tuple(hidden))
        return MessageWriter(reply_reader, self._tool_use.only_one, self._shows_reasoning)

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        role = self._service.options.response_role
        if scores := output.prompt_logprobs:
            self._first_fields["prompt_logprobs"] = self._scores.of_a_prompt(
                output.prompt_token_ids, scores
            )
        for each in output.outputs:
            base: Json = {"index": each.index, "logprobs": None, "finish_reason": None}
            if (message := self._messages.get(each.index)) is None:
                message = self._messages[each.index] = self._new_message()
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
                base["finish_reason"] = (
                    self._tool_use.finish_reason if called else each.finish_reason
                )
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

    def __init__(self, reply_reader: ReplyReader, only_one: bool, shows_reasoning: bool) -> None:
        self._reply_reader, self._only_one = reply_reader, only_one
        self._shows_reasoning, self.call_count = shows_reasoning, 0

    def delta(self, text: str, finish_reason: str | None) -> Json:
        texts: dict[str, list[str]] = {}
        calls: list[Json] = []
        for kind, piece in self._reply_reader.feed(text, finish_reason):
            self.call_count += kind == "name"
            if kind in ("name", "arguments"):
                if self.call_count == 1 or not self._only_one:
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
            # Nine letters and digits are the only ids that Mistral's templates take back.
            name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            calls[-1] |= {
                "id": name,
                "type": "function",
                "function": {"name": piece, "arguments": ""},
            }
        else:
            calls[-1]["function"]["arguments"] += piece
