"""Turns a conversation into a prompt, through its chat template."""

import inspect
import json
import reprlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm_rocm import checks
from vllm_rocm.logger import warn_once
from vllm_rocm.text.encoding import Segmented, encode
from vllm_rocm.text.image_prompts import ImagePrompts
from vllm_rocm.text.json_schemas import members
from vllm_rocm.text.message_fitting import fitted_to_template
from vllm_rocm.text.template_traits import Message, TemplateTraits, mark, marks_in, traits_of
from vllm_rocm.text_files import read_text

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def read_template(template: str | None) -> str | None:
    """`template` is Jinja source, or the path of a file of it."""
    if template is None:
        return None
    if "{" not in checks.text("chat_template", template):
        if not Path(template).is_file():
            raise ValueError(f"chat_template is neither Jinja nor an existing file: {template!r}")
        template = read_text(template)
    _check_syntax(template)
    return template


def _check_syntax(template: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # compiles, and renders nothing
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template, line {error.lineno}: {error.message}") from None


def reserved_among(variables: dict[str, Any], tokenizer: Any) -> set[str]:
    """The names that transformers would take for its own arguments, and not for the template's."""
    return variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys()


class Rendered(NamedTuple):
    text: str
    images: list[Any]  # for `ImageSources.pictures`

    def tokenized(self, tokenizer: Any) -> Any:
        """A prompt. The template writes the special tokens, so the tokenizer adds none."""
        ids = encode(tokenizer, self.text, add_special_tokens=False)
        return {"prompt": str(self.text), "prompt_token_ids": ids}

    def expanded(
        self, image_prompts: ImagePrompts, pictures: list[Any], options: Any, special: bool = False
    ) -> Any:
        """A prompt with images. `options` are the processor's."""
        prompt = {"prompt": self.text, "multi_modal_data": {"image": pictures}}
        prompt["mm_processor_kwargs"] = options
        return image_prompts.expanded(prompt, add_special_tokens=special)


def to_prompt(tokenizer: Any, messages: Any, template: str | None, options: dict[str, Any]) -> Any:
    """Of a chat without images."""
    return render(tokenizer, messages, template, options).tokenized(tokenizer)


def template_source(tokenizer: Any, template: str | None, has_tools: bool) -> str:
    if not (template or tokenizer.chat_template):
        raise ValueError(
            "This model has no chat template. Start it with --chat-template FILE, or pass "
            "chat_template=FILE in Python, where FILE holds one in Jinja. Completions need none."
        )
    # A byte order mark also arrives inside tokenizer_config.json, and in text that a caller read.
    source = tokenizer.get_chat_template(template, [] if has_tools else None)
    return str(source).removeprefix("\ufeff")


def render(
    tokenizer: Any,
    messages: Any,
    template: str | None,
    options: dict[str, Any],
    image_prompts: ImagePrompts | None = None,
) -> Rendered:
    source = template_source(tokenizer, template, bool(options.get("tools")))
    traits = traits_of(tokenizer, source, bool(options.get("tools")))
    conversation, images = fitted_to_template(messages, traits, image_prompts)
    options, edge = _in_the_templates_words(options, source, traits), None
    if "markup_edge" in traits.words:
        edge = f"\0{secrets.token_hex(16)}"  # no text can hold it
        options = options | {"markup_edge": edge}

    def apply(conversation: list[Message]) -> Any:
        try:
            return tokenizer.apply_chat_template(
                conversation, chat_template=source, **options | {"tokenize": False}
            )
        except Exception as error:  # templates are programs, and raise what they like
            raise ValueError(f"The chat template refused the messages: {error}") from error

    prompt = checks.text("messages", apply(conversation))
    _refuse_lost_roles(conversation, traits, apply)
    _warn_of_lost_tools(conversation, traits, options)
    return Rendered(Segmented.cut_at(edge, prompt) if edge else prompt, images)


def _in_the_templates_words(
    options: dict[str, Any], source: str, traits: TemplateTraits
) -> dict[str, Any]:
    """Families differ in how they are told whether to think, and in what a tool must have."""
    effort = options.get("reasoning_effort")
    if effort is not None and options.get("enable_thinking") is None:
        options = options | {"enable_thinking": effort != "none"}
    if options.get("enable_thinking") is not None and "enable_thinking" not in traits.words:
        options = {"thinking": options["enable_thinking"]} | options  # DeepSeek's and Kimi's name
    if options.get("enable_thinking") is not None and "<mm:think>" in source:  # MiniMax-M3's
        mode = "enabled" if options["enable_thinking"] else "disabled"
        options = {"thinking_mode": mode} | options
    if traits.needs_descriptions:
        options = options | {"tools": list(map(_for_harmony, options["tools"]))}
    if "<|channel|>" in source and (nearest := _HARMONY_EFFORTS.get(str(effort))):
        options = options | {"reasoning_effort": nearest}
    return options


def _for_harmony(tool: Any) -> Any:
    """Its template adds a description, and the default of a choice, to a text."""
    if not isinstance(function := isinstance(tool, dict) and tool.get("function"), dict):
        return tool
    function = function | {"description": function.get("description") or ""}
    if isinstance(schema := function.get("parameters"), dict) and members(schema, "properties"):
        properties = {key: _with_text_default(each) for key, each in schema["properties"].items()}
        function["parameters"] = schema | {"properties": properties}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return schema | {"default": json.dumps(default)}
    return schema


def _refuse_lost_roles(
    conversation: list[Message], traits: TemplateTraits, apply: Callable[[list[Message]], str]
) -> None:
    """A role that no probe showed may yet show in this conversation, so it is tried with marks."""
    doubted = {
        at: message["role"]
        for at, message in enumerate(conversation)
        if isinstance(content := message.get("content"), str)
        and content
        and not traits.forms(message["role"]).string
    }
    # A template that ignores the user's text too makes its prompt of something else.
    if not doubted or not (traits.forms("user").string or traits.forms("user").first_part):
        return
    marked = [
        message | {"content": mark(at)} if at in doubted else message
        for at, message in enumerate(conversation)
    ]
    shown = marks_in(apply(marked))
    if lost := {*doubted.values()} - {role for at, role in doubted.items() if at in shown}:
        role = reprlib.repr(min(lost))
        raise ValueError(f"The chat template would leave out the messages of the role {role}")


def _warn_of_lost_tools(
    conversation: list[Message], traits: TemplateTraits, options: dict[str, Any]
) -> None:
    """These are not refused, since a grammar can force calls out of any model."""
    lost = [
        name for name in ("tools", "documents") if options.get(name) and name not in traits.words
    ]
    if not traits.shows_calls and any("tool_calls" in message for message in conversation):
        lost.append("tool_calls")
    for name in lost:
        warn_once(f"The chat template has no place for {name}, so the model does not see them")
