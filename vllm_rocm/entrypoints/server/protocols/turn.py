"""One turn of a conversation, in any protocol: its prompt, and how its reply is read."""

import inspect
import secrets
import string

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.tools import read_tool_use
from vllm_rocm.entrypoints.server.protocols.truncation import longest_prompt
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.sampling_params import StructuredOutputsParams
from vllm_rocm.text import chat, reasoning
from vllm_rocm.text.encoding import too_long
from vllm_rocm.text.messages import text_of
from vllm_rocm.text.reasoning import ReasoningParser, Thought
from vllm_rocm.text.reply_form import ReplyForm
from vllm_rocm.text.reply_reader import ReplyReader


def chat_prompt(service: Service, body: Json, tools: list[Json] | None, token_limit: int) -> Json:
    variables = without_nulls("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    variables = (service.options.default_chat_template_kwargs or {}) | variables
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


class Turn:
    def __init__(
        self, service: Service, body: Json, constraint: StructuredOutputsParams | None
    ) -> None:
        """`body` is in the form of a chat completion's. `constraint` is the request's own."""
        self._service = service
        self._tool_use = use = read_tool_use(body, service.options.tool_parser, constraint)
        self.constraint, self.calls_a_named_tool = use.constraint, use.finish_reason == "stop"
        self.prompt = chat_prompt(service, body, use.tools, longest_prompt(service, body))
        thought = self._thought_after(self.prompt["prompt"], body)
        markers = use.parser.MARKERS if use.parser else ()
        if thought != "over":
            markers += (reasoning.OPEN, reasoning.CLOSE)
        self.form = ReplyForm(thought, use.calls, markers)
        self._hides_markers = flag(body, "skip_special_tokens", default=True)

    def _thought_after(self, prompt: str, body: Json) -> Thought:
        if (parser := self._service.options.reasoning_parser) is None:
            return "over"
        continues = flag(body, "continue_final_message")
        begun = text_of(body["messages"][-1]) if continues else None
        thought = reasoning.thought_after(prompt, begun)
        # R1 thinks even where no tag opens. Under a grammar, it must write the tag if it wants to.
        always_thinks = parser == "deepseek_r1" and not self._tool_use.has_grammar
        return "opened" if thought == "possible" and always_thinks else thought

    def new_reader(self) -> ReplyReader:
        """For one choice."""
        calls, vocabulary = self._tool_use.new_parser(), self._service.vocabulary
        assert vocabulary is not None
        openers, thought = calls.OPENERS if calls else (), self.form.thought or "over"
        thinking = None if thought == "over" else ReasoningParser(thought, openers)
        # Under a grammar, what looks like a stray marker is text of the answer.
        hides = self._hides_markers and not self._tool_use.has_grammar
        hidden = vocabulary.special_among(self.form.markers) if hides else ()
        return ReplyReader(thinking, calls, tuple(hidden), only_one=self._tool_use.only_one)


def new_call_id() -> str:
    """Nine letters and digits are the only ids that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
