"""Where a syntax writes strings bare, the tool's schema says whether 123 is a number."""

import ast
import json
from contextlib import suppress
from typing import Any

from vllm_rocm.text import json_schemas
from vllm_rocm.text.grammar_rules import MAX_ARGUMENTS

Types = frozenset[str]  # JSON's. None at all means any.
STRING: Types = frozenset(["string"])
_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object"}
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _type_of(value: Any) -> str:
    return "null" if value is None else _NAMES.get(type(value), "array")


def types_of(schema: Any, root: Any) -> Types:
    found: set[str] = set()
    for each in json_schemas.for_one_value(schema, root):
        values = [each["const"]] if "const" in each else each.get("enum")
        if isinstance(values, list):
            found.update(map(_type_of, values))
        elif named := each.get("type"):
            found.update(map(str, named if isinstance(named, list) else [named]))
        if each.get("nullable") is True:  # OpenAPI's spelling
            found.add("null")
    if found & {"integer", "number"}:
        found |= {"integer", "number"}
    return frozenset(found & {*_NAMES.values(), "null", "array"})


def argument_types(schema: Any, key: str) -> Types:
    parts = json_schemas.for_one_value(schema, schema)
    declared = [json_schemas.members(part, "properties").get(key) for part in parts]
    return types_of({"anyOf": declared}, schema)


def loosened(schema: Any) -> dict[str, Any]:
    """Only its arguments' names and types, which any grammar can hold."""
    parts = json_schemas.for_one_value(schema, schema)
    keys = dict.fromkeys(key for part in parts for key in json_schemas.members(part, "properties"))
    if len(keys) > MAX_ARGUMENTS:
        return {"type": "object"}
    types = {key: argument_types(schema, key) - {"integer"} for key in keys}
    properties = {key: {"type": sorted(each)} if each else {} for key, each in types.items()}
    return {"type": "object", "properties": properties}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def value_of(text: str, *, python: bool = True) -> Any:
    """Of JSON, or of a Python literal that JSON can hold. Anything else is a ValueError."""
    try:
        try:
            value = json.loads(text, strict=False)  # models break lines within strings
        except ValueError:
            if not python:
                raise
            value = ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))
        json.dumps(value, allow_nan=False)
    except (SyntaxError, TypeError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(error) from None
    return value


def typed(text: str, types: Types, *, quoted: bool = False, python: bool = False) -> str:
    """As JSON. Text that is no value of these types stays a string, and so is not lost.

    With `quoted`, the syntax puts strings in quotes. With `python`, None is no string.
    """
    may_be_string = not types or "string" in types
    with suppress(ValueError):
        value = value_of(text, python=python or not may_be_string)
        if isinstance(value, str):
            if quoted:
                return dumps(value) if may_be_string else typed(value, types)
        elif _type_of(value) in types or "string" not in types:
            return dumps(value)
    return dumps(text)


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
