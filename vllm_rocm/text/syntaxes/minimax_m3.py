"""Every value is an element, and so are the members of objects and the items of arrays."""

from typing import Any

from vllm_rocm.text import json_schemas
from vllm_rocm.text.argument_types import STRING, dumps, typed, types_of
from vllm_rocm.text.grammar_rules import NeedsJson, Rules, spaced
from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.reply_parser import Reading
from vllm_rocm.text.syntaxes.section import Section

_TOKEN = "]<]minimax[>["  # before every tag
_OPENING, _CLOSING = f"{_TOKEN}<", f"{_TOKEN}</"
_INVOKE, _END = f'{_OPENING}invoke name="', f"{_CLOSING}invoke>"
_THINK = ("<mm:think>", "</mm:think>")
THOUGHT = ThoughtTags(*_THINK, _THINK, around_answer=_THINK[1:])


class MiniMaxM3(Section):
    OPEN, CLOSE = f"{_OPENING}tool_call>", f"{_CLOSING}tool_call>"
    STARTS = OPENERS = (OPEN,)
    MARKERS = (_TOKEN,)

    def _call(self, marked: bool) -> Reading[bool]:
        if not (name := (yield from self._name_between(_INVOKE, '">'))):
            return False
        if (yield from self._bare_call(name)):
            yield from self._take_after_blanks(_END)
        else:
            self._emit("name", name)
            self._held.clear()
            yield from self._elements(self._tools.get(name))
        return True

    def _elements(self, root: Any) -> Reading[None]:
        opened, comma = [(root, "}")], ""  # each with its schema, and what closes it in JSON
        self._emit("arguments", "{")
        while opened and (tag := (yield from self._take_after_blanks(_CLOSING, _OPENING))):
            key = yield from self._name_between("", ">")
            if not key:
                return self._pass_on("arguments")
            self._held.clear()
            parent, closer = opened[-1]
            if tag == _CLOSING:
                self._emit("arguments", opened.pop()[1])
                comma = ", "
                continue
            self._emit("arguments", comma + (f"{dumps(key)}: " if closer == "}" else ""))
            schema = _within(parent, key if closer == "}" else None, root)
            if brackets := (yield from self._content(types_of(schema, root))):
                self._emit("arguments", brackets[0])
                opened.append((schema, brackets[1]))
            comma = "" if brackets else ", "

    def _content(self, types: frozenset[str]) -> Reading[str]:
        """Passes a plain value on. If elements come instead, returns the brackets for them."""
        streams = types == STRING
        self._emit("arguments", '"' * streams)
        text = yield from self._text_until(_TOKEN, emit_as="string" if streams else None)
        self._held.clear()
        closes = yield from self._sees(_CLOSING)
        if not (streams or text.strip()) and not (closes and (not types or "string" in types)):
            has_items = closes or (yield from self._sees(f"{_OPENING}item>"))
            return "[]" if has_items and ("array" in types or "object" not in types) else "{}"
        if not closes:
            self._emit("arguments", "" if streams else text)
            return ""
        self._emit("arguments", '"' if streams else typed(text, types))
        yield from self._take(_CLOSING)
        if (yield from self._name_between("", ">")):
            self._held.clear()
        return ""

    @classmethod
    def _call_grammar(cls, rules: Rules, name: str, schema: Any) -> str:
        def element(key: str, of: Any) -> str:
            kinds = [each for each in json_schemas.choices(of, schema) if each != {"type": "null"}]
            if (
                len(kinds) != 1
                or not (types := types_of(kinds[0], schema))
                or "$ref" in dumps(kinds)
            ):
                raise NeedsJson
            (of,), closer = kinds, rules.text(f"{_CLOSING}{key}>")
            if "string" in types:
                inner, closer = rules.bare_string([of], _TOKEN), rules.text(f"</{key}>")
            elif of == {"type": "array", "items": of.get("items")} and type(of["items"]) is dict:
                inner = f"({element('item', of['items'])})*"
            elif "object" in types:
                inner = rules.members(of, schema, element, "")
            else:
                inner = rules.json_value(of, schema)
            return f"{rules.text(f'{_OPENING}{key}>')} {inner} {closer}"

        try:
            arguments = rules.members(schema, schema, element, "")
        except NeedsJson:
            arguments = rules.json_arguments(schema)
        return spaced(rules.text(f'{_INVOKE}{name}">'), arguments, rules.text(_END))


def _within(schema: Any, key: str | None, root: Any) -> Any:
    """The schema of that member or, without a key, of an item."""
    parts = json_schemas.for_one_value(schema, root)
    if key is None:
        return {"anyOf": [part.get("items") for part in parts]}
    declared = (json_schemas.members(part, "properties").get(key) for part in parts)
    return {"anyOf": [*filter(None, declared)] or [p.get("additionalProperties") for p in parts]}
