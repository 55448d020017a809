"""One turn of a conversation, in any protocol: its prompt, and how its reply is read."""

import functools
import secrets
import string

from vllm_rocm import checks
from vllm_rocm.entrypoints.server.protocols.tools import read_tool_use
from vllm_rocm.entrypoints.server.protocols.truncation import longest_prompt
from vllm_rocm.entrypoints.server.protocols.wire import Json, flag, without_nulls
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.logger import logger
from vllm_rocm.sampling_params import StructuredOutputsParams
from vllm_rocm.text import chat
from vllm_rocm.text.encoding import too_long
from vllm_rocm.text.messages import text_of
from vllm_rocm.text.reasoning import THINK, ReasoningParser, Thought, ThoughtTags
from vllm_rocm.text.reply_form import ReplyForm
from vllm_rocm.text.reply_reader import ReplyReader
from vllm_rocm.text.syntaxes import (
    REASONING_PARSERS,
    TOOL_PARSERS,
    fitting_reasoning_parser,
    fitting_tool_parser,
    harmony,
    named,
)
from vllm_rocm.text.syntaxes.calls import CallParser
from vllm_rocm.text.template_traits import TemplateTraits, traits_of

_HARMONY = "openai_gptoss"
# A request that sets one of them has said whether to think, whatever the server's defaults say.
_THINKING_SWITCHES = {"enable_thinking", "thinking", "thinking_mode"}
_THINKING_VARIABLES = {"reasoning_effort", *_THINKING_SWITCHES}


def chat_prompt(service: Service, body: Json, tools: list[Json] | None, token_limit: int) -> Json:
    variables = without_nulls("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    defaults = service.options.default_chat_template_kwargs or {}
    given = _THINKING_VARIABLES & (variables.keys() | (body.keys() & {"reasoning_effort"}))
    overruled = given and given | _THINKING_SWITCHES
    variables = {name: each for name, each in defaults.items() if name not in overruled} | variables
    # A template is a program, so a request may not bring one.
    reserved = chat.reserved_among(variables, service.tokenizer)
    if refused := reserved | (body.keys() & {"chat_template"}):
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
    template, image_prompts = service.options.chat_template, service.engine.image_prompts
    rendered = chat.render(
        service.tokenizer, messages, template, options | variables, image_prompts
    )
    special = flag(body, "add_special_tokens")
    if not rendered.images:
        return service.tokenized(rendered.text, special=special, limit=token_limit)
    if "truncate_prompt_tokens" in body:
        raise ValueError("truncate_prompt_tokens cannot be used with images")
    pictures = service.pictures(rendered.images, body)
    return dict(
        rendered.expanded(image_prompts, pictures, body.get("mm_processor_kwargs"), special)
    )


class Turn:
    def __init__(
        self, service: Service, body: Json, constraint: StructuredOutputsParams | None
    ) -> None:
        """`body` is in the form of a chat completion's. `constraint` is the request's own."""
        self._service = service
        self._tool_use = use = read_tool_use(body, self._models_syntax, constraint)
        self.constraint, self.calls_a_named_tool = use.constraint, use.is_named
        self.prompt = chat_prompt(service, body, use.tools, longest_prompt(service, body))
        tags = self._thought_tags()
        self._syntax = harmony.Harmony if tags is harmony.THOUGHT else use.syntax
        thought = self._thought_after(tags, body) if tags else "over"
        markers = self._syntax.MARKERS if self._syntax else ()
        if tags and thought != "over":
            markers += tags.markers
        self.form = ReplyForm(thought, use.calls, markers, tags or THINK)
        self._hides_markers = flag(body, "skip_special_tokens", default=True)

    def _template(self, has_tools: bool) -> str:
        service = self._service
        return chat.template_source(service.tokenizer, service.options.chat_template, has_tools)

    def _models_syntax(self) -> type[CallParser] | None:
        template, options = self._template(True), self._service.options
        if _HARMONY in (fitting_reasoning_parser(template), options.reasoning_parser):
            return harmony.Harmony  # it could not answer in any other
        name = options.tool_parser
        name = name or _picked_tool_parser(traits_of(self._service.tokenizer, template, True))
        return named(TOOL_PARSERS, name, self._service.tokenizer)

    def _thought_tags(self) -> ThoughtTags | None:
        use, options = self._tool_use, self._service.options
        fitting = fitting_reasoning_parser(self._template(bool(use.tools)))
        if fitting == _HARMONY or use.syntax is harmony.Harmony:
            return REASONING_PARSERS[_announced("--reasoning-parser", _HARMONY)]
        # A call that is only drafted in a thought must not run. A grammar leaves no room for one.
        is_picked = use.syntax and not (options.tool_parser or use.has_grammar)
        name = options.reasoning_parser
        # Nor can an answer that stands within markup be read without the parser.
        if not name and fitting and (is_picked or REASONING_PARSERS[fitting].answered):
            name = _announced("--reasoning-parser", fitting)
        return named(REASONING_PARSERS, name, self._service.tokenizer)

    def _thought_after(self, tags: ThoughtTags, body: Json) -> Thought:
        continues = flag(body, "continue_final_message")
        begun = text_of(body["messages"][-1]) if continues else None
        thought = tags.after(self.prompt["prompt"], begun)
        if self._tool_use.has_grammar or continues:  # it must write the tag if it wants to think
            return thought
        if thought == "over":
            return "possible"  # a model may open a thought even after the prompt has closed one
        return "opened" if tags.always else thought

    def new_reader(self) -> ReplyReader:
        """For one choice."""
        use, form = self._tool_use, self.form
        calls = self._syntax(use.schemas, amid_prose=use.calls is None) if self._syntax else None
        thinking = None
        if form.thought and form.thought != "over" and self._syntax is not harmony.Harmony:
            # Under a grammar, only its closing tag ends a thought.
            tags = form.tags._replace(answer="") if use.has_grammar else form.tags
            thinking = ReasoningParser(form.thought, calls.OPENERS if calls else (), tags)
        return ReplyReader(thinking, calls, self._hidden_markers(), only_one=use.only_one)

    def _hidden_markers(self) -> tuple[str, ...]:
        tags, vocabulary = self.form.tags, self._service.vocabulary
        assert vocabulary is not None
        if self._tool_use.has_grammar:  # what looks like a stray marker is then text of the answer
            return tags.around_answer if tags.answered else ()
        special = vocabulary.special_among(self.form.markers) if self._hides_markers else {}
        shown = tags.markers if tags.as_content else ()
        return (*tags.around_answer, *(marker for marker in special if marker not in shown))


@functools.lru_cache(maxsize=8)
def _picked_tool_parser(traits: TemplateTraits) -> str | None:
    name = fitting_tool_parser(traits)
    return name and _announced("--tool-call-parser", name)


@functools.cache
def _announced(option: str, name: str) -> str:
    logger.info("Using %s %s, which fits the chat template", option, name)
    return name


def new_call_id() -> str:
    """Nine letters and digits are the only ids that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
