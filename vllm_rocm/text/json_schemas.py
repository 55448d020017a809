"""Rewrites a JSON schema as its author means it: an object has only the keys that are declared."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
# Where a schema holds schemas: for the same value, for values within it, and by name.
_IN_PLACE = ("allOf", "anyOf", "oneOf")
_NESTED = (*_IN_PLACE, "items", "prefixItems", "additionalItems", "additionalProperties")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_DECLARING = ("properties", "patternProperties")


def subschemas(schema: Any) -> Iterator[Schema]:
    """Itself, and all within it."""
    waiting = _schemas(schema)
    while waiting:
        yield (each := waiting.pop())
        for key in each.keys() & _NESTED:
            waiting += _schemas(each[key])
        for key in each.keys() & _NAMED:
            waiting += _schemas(list(_members(each, key).values()))


def tighten(root: Any) -> None:
    """In place. Where several schemas describe one object, it may have the keys of them all."""
    every = [(each, _parts(each, root)) for each in subschemas(root)]
    # Closed on its own, a part would rule out the keys of the others.
    shared = {id(part) for _, parts in every for part in _sharing_an_object(parts)}
    for schema, parts in every:
        if id(schema) not in shared:
            _close(schema, parts)
        # As pydantic writes a tagged union. Its branches cannot overlap, but their $refs hide that.
        if {"discriminator", "oneOf"} <= schema.keys() and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")


def _close(schema: Schema, parts: list[Schema]) -> None:
    declares = any(part.keys() & _DECLARING for part in parts)
    has_a_say = any("additionalProperties" in part for part in parts)
    if not declares or has_a_say or any("patternProperties" in part for part in parts[1:]):
        return
    names = [name for part in parts for name in _members(part, "properties")]
    for required in (part.get("required") for part in parts):
        names += required if isinstance(required, list) else []
    properties = dict.fromkeys(names, True) | _members(schema, "properties")
    if schema.get("minProperties", 0) <= len(properties):
        schema |= {"properties": properties, "additionalProperties": False}


def _parts(schema: Schema, root: Any) -> list[Schema]:
    """Itself and, unless it only chooses among them, the others that describe the same value."""
    own = bool(schema.keys() & {*_DECLARING, "required"}) + ("$ref" in schema)
    choices = len(schema.keys() & {"anyOf", "oneOf"})
    if own + choices + len(_schemas(schema.get("allOf"))) < 2:
        return [schema]
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            inner = [_target(part.get("$ref"), root), *map(part.get, _IN_PLACE)]
            waiting += reversed([each for some in inner for each in _schemas(some)])
    return list(found.values())


def _sharing_an_object(parts: list[Schema]) -> Iterator[Schema]:
    """All but the first, and what two of them say of one property."""
    if len(parts) > 1:
        yield from parts[1:]
        declared = [item for part in parts for item in _members(part, "properties").items()]
        counts = Counter(name for name, _ in declared)
        yield from subschemas([each for name, each in declared if counts[name] > 1])


def _target(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _schemas(value: Any) -> list[Schema]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is dict]


def _members(schema: Schema, key: str) -> Schema:
    members = schema.get(key)
    return members if isinstance(members, dict) else {}
