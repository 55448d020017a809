"""What a chat template can show, found by rendering small conversations with it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import Any

Message = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
# Digits, since a template may change the case of what it shows.
MARK, _SECOND_MARK, _UNREAD = "7305918264", "8416029375", "9527130486"
_ARGUMENTS = f'{{"key":"{MARK}"}}'  # spaced as no template would write it
CALL_ID, _FUNCTION = "call12345", "probe_function"
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "c"}}}
_TOOL = {"name": _FUNCTION, "description": "d", "parameters": _SCHEMA}
PROBE_TOOLS = {_FUNCTION: _SCHEMA}
_OTHER_ROLE = "probe_role"


@dataclass(frozen=True)
class ContentForms:
    """Those whose text the template shows, for one role."""

    string: bool
    first_part: bool
    all_parts: bool
    thinking_parts: bool
    image_part: str | None  # its type
    data: bool  # an object, as a tool may return
    data_list: bool


class TemplateTraits:
    def __init__(self, tokenizer: Any, source: str, has_tools: bool) -> None:
        tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        self._apply = partial(tokenizer.apply_chat_template, chat_template=source, tools=tools)
        self.words = frozenset(re.findall(r"\w+", source))
        self._literals = frozenset(re.findall(r"""(?<=["'])[\w-]+(?=["'])""", source))
        self._forms: dict[str, ContentForms] = {}
        self.knows_developer = "developer" in self._literals
        first = _said("system", MARK)
        # The roles that may follow a system message: at once, and after an exchange.
        self.second_instructions, self.later_instructions = (
            {
                role
                for role in INSTRUCTION_ROLES
                if _shows_both(self._prompt(first, *between, _said(role, _SECOND_MARK), _USER))
            }
            for between in ((), (_USER, _ASSISTANT))
        )
        self.shows_calls, self.content_beside_calls = self._probe_calls(_calling)
        self.shows_legacy_call, self.content_beside_legacy_call = self._probe_calls(_legacy_calling)
        prompt = self._prompt(_USER, self._call(_ARGUMENTS))
        self.takes_argument_text = MARK in prompt  # perhaps as a quoted string
        call = self._call({"key": MARK})
        as_object = self._after_a_question(call)
        # Some put text in the place of a form of their own, which the model would then imitate.
        has_own_form = MARK in as_object and not re.search(rf"""["']: ?["']{MARK}""", as_object)
        self.keeps_argument_text = _ARGUMENTS in prompt and not has_own_form
        self._probe_histories(self._call(_ARGUMENTS) if self.keeps_argument_text else call)
        self.instructions = self._prompt(_USER)
        bare_tool = {"type": "function", "function": {"name": _FUNCTION, "parameters": _SCHEMA}}
        self.needs_descriptions = has_tools and not self._prompt(_USER, tools=[bare_tool])

    def _probe_histories(self, message: Message) -> None:
        (call,) = message["tool_calls"]
        self.written_call = written = self._after_a_question(message)
        self.shows_ids = CALL_ID in written
        self.names_calls_by_id = self.shows_ids and _FUNCTION not in written
        with_long_id = message | {"tool_calls": [call | {"id": CALL_ID * 2}]}
        self.needs_short_ids = self.shows_ids and not self._after_a_question(with_long_id)
        twice = self._after_a_question(message | {"tool_calls": [call, call]})
        self.shows_several_calls = twice.count(MARK) > 1
        thinking = message | {"thinking": _UNREAD}
        self.reads_thinking = _UNREAD in self._after_a_question(thinking)
        self.refuses_thinking_with_text = not self._after_a_question(thinking | {"content": "b"})

    def _after_a_question(self, message: Message) -> str:
        return self._prompt(_said("user", _SECOND_MARK), message).rpartition(_SECOND_MARK)[2]

    def _probe_calls(self, calling: Callable[[Any], Message]) -> tuple[bool, Message]:
        """Whether it shows a call, and how it needs to be told that there is no content."""
        blanks: list[Message] = [{}, {"content": ""}, {"content": None}]
        for blank, arguments in product(blanks, ({"key": MARK}, _ARGUMENTS)):
            if MARK in self._prompt(_USER, calling(arguments) | blank):
                return True, blank
        return False, {"content": ""}

    def _call(self, arguments: Any) -> Message:
        return _calling(arguments) | self.content_beside_calls

    def forms(self, role: str) -> ContentForms:
        # Roles that it never names are all alike to it, so requests cannot grow this cache.
        if role not in self._literals and role not in ("system", "user", "assistant", "tool"):
            role = _OTHER_ROLE
        if role not in self._forms:
            self._forms[role] = self._probe_forms(role)
        return self._forms[role]

    def _probe_forms(self, role: str) -> ContentForms:
        def shown(content: Any) -> str:
            """Nothing, if the template only prints the list."""
            prompt = self._prompt(*self._around(_said(role, content)))
            return "" if _UNREAD in prompt else prompt

        first, second = ({"type": "text", "text": m, "_": _UNREAD} for m in (MARK, _SECOND_MARK))
        around = {k: shown([first, {"type": k}, second]) for k in ("image", "image_url", "probe")}
        images = (k for k, text in around.items() if _shows_both(text) and text != around["probe"])
        return ContentForms(
            string=MARK in shown(MARK),
            first_part=MARK in shown([first]),
            all_parts=_shows_both(shown([first, second])),
            thinking_parts=_shows_both(shown([{"type": "thinking", "thinking": MARK}, second])),
            image_part=next(images, None),
            data=MARK in shown({"key": MARK}),
            data_list=_shows_both(shown([MARK, {"key": _SECOND_MARK}])),
        )

    def marks_shown(self, conversation: list[Message]) -> set[int]:
        return marks_in(self._prompt(*conversation))

    def _around(self, message: Message) -> list[Message]:
        """Many templates insist on the usual order of roles."""
        role = message["role"]
        if role in INSTRUCTION_ROLES:
            return [message, _USER]
        if role in ("tool", "ipython", "function"):
            call = self._call("{}" if self.keeps_argument_text else {})
            return [_USER, call, message | {"tool_call_id": CALL_ID, "name": _FUNCTION}]
        return [message] if role == "user" else [_USER, message]

    def _prompt(self, *messages: Message, **options: Any) -> str:
        with suppress(Exception):  # templates are programs, and raise what they like
            return str(self._apply(list(messages), tokenize=False, **options))
        return ""


@lru_cache(maxsize=8)
def traits_of(tokenizer: Any, source: str, has_tools: bool) -> TemplateTraits:
    return TemplateTraits(tokenizer, source, has_tools)


def mark(number: int) -> str:
    return f"{MARK}{number}."


def marks_in(prompt: str) -> set[int]:
    return set(map(int, re.findall(rf"{MARK}(\d{{1,9}})\.", prompt)))


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _calling(arguments: Any) -> Message:
    function = {"name": _FUNCTION, "arguments": arguments}
    calls = [{"id": CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "tool_calls": calls}


def _legacy_calling(arguments: Any) -> Message:
    return {"role": "assistant", "function_call": {"name": _FUNCTION, "arguments": arguments}}


def _shows_both(prompt: str) -> bool:
    return MARK in prompt and _SECOND_MARK in prompt
