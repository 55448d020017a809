"""Reads a JSON schema as its author means it: an object has only the keys that are declared."""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
# Where a schema holds schemas: for the same value, for values within it, and by name.
_IN_PLACE = ("allOf", "anyOf", "oneOf")
_NESTED = (*_IN_PLACE, "items", "prefixItems", "additionalItems", "additionalProperties")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_DECLARING = ("properties", "patternProperties")
_SAYING_NOTHING = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
) | {"$schema", "$comment", "$defs", "definitions", "example", "nullable", "strict"}


def patterns(root: Any) -> Iterator[str]:
    for each in _within(root, root):
        yield from members(each, "patternProperties")
        if isinstance(each.get("pattern"), str):
            yield each["pattern"]


def tighten(root: Any) -> None:
    """In place. Where several schemas describe one object, it may have the keys of them all."""
    every = [(each, _parts(each, root)) for each in _within(root, root)]
    combined = [part for _, parts in every if len(parts) > 1 for part in parts]
    # A part that cannot be found might be any of the others.
    may_close = all(_target(part, root) for part in combined if "$ref" in part)
    # Closed on its own, a part would rule out the keys of the others.
    shared = {id(part) for _, parts in every for part in _sharing_an_object(parts, root)}
    for schema, parts in every:
        if may_close and id(schema) not in shared:
            _close(schema, parts)
        if schema.get("propertyNames") == {"type": "string"}:  # as Zod writes any record
            del schema["propertyNames"]
        # As pydantic writes a tagged union. Its branches cannot overlap, but their $refs hide that.
        if {"discriminator", "oneOf"} <= schema.keys() and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")


def _close(schema: Schema, parts: list[Schema]) -> None:
    declares = any(part.keys() & _DECLARING for part in parts)
    is_settled = any(part.keys() & {"additionalProperties", "enum", "const"} for part in parts)
    others_have_patterns = any("patternProperties" in part for part in parts[1:])
    if not declares or is_settled or others_have_patterns:
        return
    names = [name for part in parts for name in members(part, "properties")]
    for required in (part.get("required") for part in parts):
        names += map(str, required) if isinstance(required, list) else []
    properties = dict.fromkeys(names, True) | members(schema, "properties")
    if not isinstance(least := schema.get("minProperties"), int) or least <= len(properties):
        schema |= {"properties": properties, "additionalProperties": False}


def _parts(schema: Schema, root: Any) -> list[Schema]:
    """Itself and, unless it only chooses among them, the others that describe the same value."""
    declares = bool(schema.keys() & {*_DECLARING, "required"})
    others = len(schema.keys() & {"$ref", "anyOf", "oneOf"}) + len(_schemas(schema.get("allOf")))
    if declares + others < 2:
        return [schema]
    return for_one_value(schema, root)


def for_one_value(schema: Any, root: Any) -> list[Schema]:
    """Itself, what it refers to, and all their branches."""
    found: dict[int, Schema] = {}
    waiting = _schemas(schema)
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            inner = [_target(part, root), *map(part.get, _IN_PLACE)]
            waiting += reversed([each for some in inner for each in _schemas(some)])
    return list(found.values())


def constraints(schema: Schema, root: Any) -> Schema:
    """What it says of a value. If that is only a reference, what the target says."""
    said = {key: each for key, each in schema.items() if key not in _SAYING_NOTHING}
    if said.keys() == {"$ref"} and type(target := _target(said, root)) is dict:
        return {key: each for key, each in target.items() if key not in _SAYING_NOTHING}
    return said


def choices(schema: Schema, root: Any) -> list[Schema]:
    """The constraints of each branch, if it is nothing but a union."""
    said = constraints(schema, root)
    if said.keys() == {"anyOf"} and _schemas(said["anyOf"]) == said["anyOf"] != []:
        return [constraints(each, root) for each in said["anyOf"]]
    if said.keys() == {"type"} and isinstance(said["type"], list) and said["type"]:
        return [{"type": each} for each in said["type"]]
    # As OpenAI's strict tools write an optional choice.
    if said.keys() == {"type", "enum"} and said["type"] == ["string", "null"]:
        values = said["enum"] if isinstance(said["enum"], list) else []
        if strings := [each for each in values if isinstance(each, str)]:
            return [{"enum": strings}] + [{"type": "null"}] * (None in values)
    return [said]


def _sharing_an_object(parts: list[Schema], root: Any) -> Iterator[Schema]:
    """All but the first, and what two of them say of one property."""
    if len(parts) > 1:
        yield from parts[1:]
        declared = [item for part in parts for item in members(part, "properties").items()]
        counts = Counter(name for name, _ in declared)
        yield from _within([each for name, each in declared if counts[name] > 1], root)


def _within(start: Any, root: Any) -> Iterator[Schema]:
    """Those schemas, all within them, and all to which they refer."""
    waiting, seen = _schemas(start), set[int]()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            yield each
            waiting += _schemas(_target(each, root))
            for key in each.keys() & _NESTED:
                waiting += _schemas(each[key])
            for key in each.keys() & _NAMED:
                waiting += _schemas(list(members(each, key).values()))


def _target(schema: Schema, root: Any) -> Any:
    """Of its $ref, if that is a JSON pointer."""
    start, *steps = unquote(str(schema.get("$ref"))).split("/")
    for step in steps:
        try:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return root if start == "#" else None


def _schemas(value: Any) -> list[Schema]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is dict]


def members(schema: Schema, key: str) -> Schema:
    members = schema.get(key)
    return members if isinstance(members, dict) else {}
