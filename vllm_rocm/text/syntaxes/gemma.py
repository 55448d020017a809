"""<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>"""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from vllm_rocm.text import json_schemas
from vllm_rocm.text.argument_types import Types, argument_types, dumps, typed
from vllm_rocm.text.grammar_rules import NeedsJson, Rules, one_of
from vllm_rocm.text.reasoning import ThoughtTags
from vllm_rocm.text.reply_parser import WHITESPACE, Reading
from vllm_rocm.text.syntaxes.section import Section

_QUOTE = '<|"|>'
_BARE_KEY, _BARE_VALUE = re.compile(r"[^:<,\]}]*"), re.compile(r"[^<,\]}]*")
_SORTED = partial(sorted, key=str.lower)  # as the template sorts keys
THOUGHT = ThoughtTags("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))


class Gemma4(Section):
    OPEN, CLOSE, ONE_EACH = "<|tool_call>", "<tool_call|>", True
    STARTS = OPENERS = (OPEN,)
    MARKERS = (OPEN, CLOSE, _QUOTE)

    def _call(self, marked: bool) -> Reading[bool]:
        yield from self._take("call")  # some checkpoints leave it out
        name = yield from self._name_between(":", "")
        if not name or not (yield from self._take_after_blanks("{")):
            return False
        self._emit("name", name)
        self._emit("arguments", "{")
        yield from self._as_json(self._tools.get(name))
        return True

    def _as_json(self, schema: Any) -> Reading[None]:
        """The rest of an object that has opened."""
        opened, is_key, key = ["{"], True, ""
        while opened:
            yield from self._take_run(WHITESPACE)
            self._held.clear()
            types = argument_types(schema if len(opened) == 1 and not is_key else None, key)
            if sign := (yield from self._take(*"{[]},:")):
                self._emit("arguments", sign + " " * (sign in ",:"))
                if sign in "{[":
                    opened.append(sign)
                elif sign in "]}":
                    opened.pop()
                is_key = sign in "{," and opened[-1] == "{"
            elif (yield from self._peek()) == '"':
                yield from self._value("arguments")
                key = "" if is_key else key
            elif (yield from self._take(_QUOTE)):
                key = yield from self._quoted(frozenset() if is_key else types)
            elif word := (yield from self._take_run(_BARE_KEY if is_key else _BARE_VALUE)).strip():
                key = word
                self._emit("arguments", dumps(key) if is_key else typed(word, types, python=True))
            else:
                return

    def _quoted(self, types: Types) -> Reading[str]:
        self._held.clear()
        streams = not types or "string" in types
        self._emit("arguments", '"' * streams)
        text = yield from self._text_until(_QUOTE, emit_as="string" if streams else None)
        closes = yield from self._take(_QUOTE)
        if streams:
            self._emit("arguments", '"' if closes else "")
        else:
            self._emit("arguments", typed(text, types) if closes else text)
        return text

    @classmethod
    def _call_grammar(cls, rules: Rules, name: str, schema: Any) -> str:
        def members(of: Any) -> str:
            def member(key: str, each: Any) -> str:
                return f"{rules.text(key + ':')} {value(each)}"

            return '"{" ' + rules.members(of, schema, member, '","', _SORTED) + ' "}"'

        def value(of: Any) -> str:
            return one_of(map(form, json_schemas.choices(of, schema)))

        def form(of: Any) -> str:
            with suppress(NeedsJson):
                if not of or "$ref" in dumps(of):
                    raise NeedsJson  # references may multiply without end
                if of.get("type") == "object":
                    return members(of)
                if of == {"type": "array", "items": of.get("items")} and type(of["items"]) is dict:
                    item = rules.rule(value(of["items"]))
                    return f'"[" ({item} ("," {item})*)? "]"'
                return f"{rules.text(_QUOTE)} {rules.bare_string([of], _QUOTE)}"
            return rules.json_value(of, schema)

        try:
            arguments = members(schema)
        except NeedsJson:
            arguments = rules.json_arguments(schema)
        return f"{rules.text('call:' + name)} {arguments}"
