"""Turns a conversation into a prompt, through its chat template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.text.tokenizer import encode


def read_template(template: str | None) -> str | None:
    """`template` is Jinja source, or the path of a file of it."""
    if template is None:
        return None
    if "{" not in checks.text("chat_template", template):
        if not Path(template).is_file():
            raise ValueError(f"chat_template is neither Jinja nor an existing file: {template!r}")
        template = Path(template).read_text(encoding="utf-8-sig")
    _check_syntax(template)
    return template


def _check_syntax(template: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # compiles, and renders nothing
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template, line {error.lineno}: {error.message}") from None


def to_prompt(tokenizer: Any, messages: Any, template: str | None, options: dict[str, Any]) -> Any:
    return tokenized(tokenizer, render(tokenizer, messages, template, options))


def tokenized(tokenizer: Any, text: str, *, special: bool = False) -> dict[str, Any]:
    """The template has written the special tokens, so by default the tokenizer adds none."""
    return {"prompt": text, "prompt_token_ids": encode(tokenizer, text, add_special_tokens=special)}


def render(tokenizer: Any, messages: Any, template: str | None, options: dict[str, Any]) -> str:
    conversation = [normalized(message) for message in checks.items("messages", messages)]
    if not conversation:
        raise ValueError("messages must not be empty")
    if not (template or tokenizer.chat_template):
        raise ValueError("This model has no chat template. Pass one as chat_template.")
    try:
        prompt = tokenizer.apply_chat_template(
            conversation, chat_template=template, **{**options, "tokenize": False}
        )
    except Exception as error:  # templates are programs, and raise what they like
        raise ValueError(f"The chat template refused the messages: {error}") from error
    return checks.text("messages", prompt)


def normalized(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.invalid("A message", "a dict with a role and content", message)
    if "content" not in message and message["role"] != "assistant":
        raise checks.invalid("A message", "a dict with a role and content", message)
    result = {key: value for key, value in message.items() if value is not None}
    content = result.get("content", "")
    if not isinstance(content, str):
        content = "\n".join(_text_of(part) for part in checks.items("content", content))
    if "tool_calls" in result:
        result["tool_calls"] = [_call(c) for c in checks.items("tool_calls", result["tool_calls"])]
    return result | {"content": content}


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping):
        checks.one_of("The type of a content part", part.get("type", "text"), ("text",))
        part = part.get("text")
    return checks.text("The text of a content part", part)


def _call(call: Any) -> Any:
    """OpenAI's arguments are a JSON string, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("arguments"), str)):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}") or {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The arguments of a tool call are not valid JSON: {error}") from None
    return {**call, "function": {**function, "arguments": arguments}}
