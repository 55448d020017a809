"""The parts from which a syntax writes its grammar, in llguidance's Lark."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm_rocm.text import json_schemas
from vllm_rocm.text.json_schemas import Schema

NAME = re.compile(r"[\w./$-]*")  # of a tool or an argument, where it stands without quotes
# Each argument's grammar has its own copy of the definitions.
MAX_ARGUMENTS = 64
# To count further while it looks for a closing tag, the lexer runs out of fuel within a reply.
_MAX_COUNTED = 32
_PYTHON_WORDS = (("boolean", "True"), ("boolean", "False"), ("null", "None"))
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class NeedsJson(Exception):
    """A syntax's own form could not hold the arguments to their schema."""


class Rules:
    """Its methods return Lark expressions, and keep the rules and subgrammars that those name."""

    def __init__(
        self, specials: Mapping[str, int], spacing: Schema, only_one: bool, strict: bool
    ) -> None:
        """`specials` are the markers that llguidance matches by their ids, and never as text."""
        self.specials, self._spacing = specials, spacing
        self._only_one, self._strict = only_one, strict
        self._pieces = re.compile("(" + ("|".join(map(re.escape, specials)) or "(?!)") + ")")
        self.lines: list[str] = []
        self.subgrammars: dict[str, Schema] = {}

    def rule(self, expression: str, prefix: str = "r") -> str:
        """A capital prefix makes it one lexeme."""
        self.lines.append(f"{(name := f'{prefix}{len(self.lines)}')}: {expression}")
        return name

    def text(self, text: str) -> str:
        pieces = filter(None, self._pieces.split(text))
        spelt = (f"<[{self.specials[p]}]>" if p in self.specials else literal(p) for p in pieces)
        return " ".join(spelt) or '""'

    def starts_with_a_token(self, text: str) -> bool:
        return bool(self._pieces.match(text))

    def json(self, schema: Schema) -> str:
        """A subgrammar of its own, so that its references stay within it."""
        name = "t" + hashlib.sha256(json.dumps(schema).encode()).hexdigest()[:16]
        if name not in self.subgrammars:
            self.subgrammars[name] = json_grammar(json.loads(json.dumps(schema)), self._spacing)
        return f"@{name}"

    def json_arguments(self, schema: Schema) -> str:
        return self.json(schema if self._strict else {"type": "object"})

    def json_calls(self, schemas: Mapping[str, Schema], arguments_key: str) -> str:
        """One object, with the name of any tool and its arguments."""
        between = self.rule(spaced('","', literal(f'"{arguments_key}":')))
        tools = one_of(
            f"{literal(json.dumps(name, ensure_ascii=False))} {between} BLANK? "
            + self.json_arguments(schema)
            for name, schema in schemas.items()
        )
        return self.rule(spaced('"{"', literal('"name":'), tools, '"}"'))

    def several(self, call: str, separator: str = "BLANK?") -> str:
        name = self.rule(call)
        return name if self._only_one else f"{name} ({separator} {name})*"

    def listed(self, call: str) -> str:
        return spaced('"["', self.several(call, 'BLANK? "," BLANK?'), '"]"')

    def members(
        self,
        schema: Any,
        root: Schema,
        member: Callable[[str, Any], str],
        separator: str,
        order: Callable[[Iterable[str]], list[str]] = list,
    ) -> str:
        """An object's declared keys, in order. Those that are not required may be left out."""
        said = json_schemas.constraints(schema, root)
        properties, required = said.pop("properties", None), said.pop("required", [])
        if (
            said.pop("additionalProperties", False)
            or said != {"type": "object"}
            or not (isinstance(properties, dict) and isinstance(required, list))
            or len(properties) > MAX_ARGUMENTS
            or not all(key and NAME.fullmatch(key) for key in properties)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(isinstance(each, dict) for each in properties.values())
        ):
            raise NeedsJson
        first = rest = '""'  # the members from here on: if none came before, and if some did
        for key in reversed(order(properties)):
            one = self.rule(member(key, properties[key]))
            is_required = key in required
            first = self.rule(f"{one} {rest}" + ("" if is_required else f" | {first}"))
            rest = self.rule(f"({separator} {one}){'' if is_required else '?'} {rest}")
        return first

    def json_value(self, schema: Schema, root: Schema) -> str:
        """Of one argument."""
        if '"$ref"' in json.dumps(schema):
            schema = {key: root[key] for key in _DEFINITIONS if key in root} | schema
            if _OTHER_REFERENCE.search(json.dumps(schema)):
                raise NeedsJson
        return self.json(schema)

    def python_value(self, schema: Schema, root: Schema) -> str:
        choices = json_schemas.choices(schema, root)
        words = [word for kind, word in _PYTHON_WORDS if {"type": kind} in choices]
        return one_of([self.json_value(schema, root), *map(literal, words)])

    def bare_string(self, choices: list[Schema], closer: str, padding: str = "") -> str:
        """A string that fits one of these, within `padding`. Then `closer`."""
        forms = map(_string_form, choices)
        has_closer = f"(TEXT {literal(closer)} TEXT)"
        # A lexeme cannot hold a token's id, but ends at any.
        head = self._pieces.split(closer)[0]
        body = f"{literal(padding)} ({one_of(forms)} & ~{has_closer}) {literal(padding + head)}"
        return f"{self.rule(body, 'S')} {self.text(closer[len(head) :])}"


def _string_form(schema: Schema) -> str:
    said = {key: each for key, each in schema.items() if (key, each) != ("type", "string")}
    if said.keys() in ({"const"}, {"enum"}):
        values = said.get("enum", [said.get("const")])
        if values and isinstance(values, list) and all(isinstance(each, str) for each in values):
            return one_of(map(literal, values))
    least, most = said.pop("minLength", 0), said.pop("maxLength", None)
    if said or type(least) is not int or type(most) not in (int, type(None)):
        raise NeedsJson
    if max(least, most or 0) > _MAX_COUNTED:
        raise NeedsJson
    return f"/(?s:.){{{least},{'' if most is None else most}}}/"


def spaced(*expressions: str) -> str:
    return " BLANK? ".join(expressions)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    """Lark's strings are JSON's, but for one more control character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_grammar(schema: Any, spacing: Schema) -> Schema:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    json_schemas.tighten(schema)
    if not isinstance(given := schema.get("x-guidance", {}), dict):
        raise ValueError("x-guidance must be a JSON object")
    options = given if "whitespace_flexible" in given else spacing | given
    return {"json_schema": schema | {"x-guidance": options}}
