"""Spells a request's constraint in llguidance's terms: the answer, and any thought and calls."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from vllm_rocm.structured_outputs import StructuredOutputsParams
from vllm_rocm.text import json_schemas, reasoning
from vllm_rocm.text.reply_form import Calls, ReplyForm

MAX_GRAMMAR_CHARACTERS = 2**20
# Matching takes the square of the number of parts that may be empty. Each has one of these.
MAX_REGEX_OPERATORS, _OPERATORS = 2048, "(?*{"
# Room for any layout, but not for a model that writes blanks until its tokens run out.
_WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,32}"


def described(params: StructuredOutputsParams | None, form: ReplyForm) -> str:
    """All that the subgrammars follow from, as JSON."""
    fields = {} if params is None else vars(params)
    if fields.get("json") is not None and not isinstance(fields["json"], str):
        fields = fields | {"json": json.dumps(dict(fields["json"]), ensure_ascii=False)}
    calls = form.calls and [form.calls.frame.arguments_key, form.calls.schemas]
    for name, given in (*fields.items(), ("tools", calls)):
        size = len(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
        if size > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"{name} has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
    _check_regex(fields.get("regex") or "")
    return json.dumps([fields, calls], ensure_ascii=False)


def regex_characters(description: str) -> int:
    """In all its regexes and patterns, each of which it checks."""
    fields, calls = json.loads(description)
    regexes = [fields.get("regex") or "", fields.get("whitespace_pattern") or ""]
    for root in (json.loads(fields.get("json") or "null"), *(calls[1].values() if calls else ())):
        regexes += json_schemas.patterns(root)
    return sum(len(_check_regex(each)) for each in regexes)


def subgrammars(description: str) -> str:
    """Each under its name, as the members of a JSON list."""
    fields, calls = json.loads(description)
    spacing: dict[str, Any] = {"whitespace_pattern": _WHITESPACE}
    if (pattern := fields.get("whitespace_pattern")) is not None:
        spacing = {"whitespace_pattern": pattern}
    elif fields.get("disable_any_whitespace"):
        spacing = {"whitespace_flexible": False}
    named = {"answer": _answer(fields, spacing)} if fields else {}
    key, schemas = calls or ("", {})
    if None in schemas.values():
        call = {"name": {"enum": list(schemas)}, key: {"type": "object"}}
        whole = {"type": "object", "properties": call, "required": list(call)}
        named["call"] = _json(whole, spacing)
    else:
        distinct = {_name_of(each): each for each in schemas.values()}
        named |= {name: _json(each, spacing) for name, each in distinct.items()}
    return json.dumps([{"name": name, **each} for name, each in named.items()])[1:-1]


def source(parts: str, form: ReplyForm, special_id: Callable[[str], int | None]) -> str:
    """`parts` are the `subgrammars`. A marker is one special token, if it has an id, or text."""
    opening, closing = special_id(reasoning.OPEN), special_id(reasoning.CLOSE)
    thought = "" if form.thought == "over" else "thought GAP?"
    if form.thought == "possible":
        # Were the tag text, a model that only meant to write "<" would be forced into a thought.
        thought = "" if opening is None else f"(<[{opening}]> {thought})?"
    if not (thought or form.calls):
        return f'{{"grammars": [{parts}]}}'

    def marker(text: str) -> str:
        token = special_id(text) if text else None
        return json.dumps(text) if token is None else f"<[{token}]>"

    has_answer = parts.startswith('{"name": "answer"')
    answers = [rule for rule, exists in (("@answer", has_answer), ("calls", form.calls)) if exists]
    rules = [
        f"start: {thought} ({' | '.join(answers)})",
        "thought: spelt_out" + ("" if closing is None else f" | TEXT <[{closing}]>"),
        f"spelt_out[lazy]: TEXT {json.dumps(reasoning.CLOSE)}",
        r"TEXT: /(.|\n)*/",
        r"GAP: /[ \n]{1,4}/",
        f"BLANK: /{_WHITESPACE}/",
        *(_call_rules(form.calls, marker) if form.calls else ()),
    ]
    top = json.dumps({"lark_grammar": "\n".join(rules)})
    return f'{{"grammars": [{top}, {parts}]}}'


def _call_rules(calls: Calls, marker: Callable[[str], str]) -> list[str]:
    def several(rule: str, separator: str) -> str:
        return rule if calls.only_one else f"{rule} ({separator} {rule})*"

    frame = calls.frame
    opener = " | ".join(f"{marker(each)} BLANK?" if each else '""' for each in frame.openers)
    if frame.listed:
        members = several("call", 'BLANK? "," BLANK?')
        whole = f'({opener}) "[" BLANK? {members} BLANK? "]"'
    elif frame.closer:
        whole = several(f"({opener}) call BLANK? {marker(frame.closer)}", "BLANK?")
    else:
        whole = several(f"({opener}) call", "/; ?/")
    if None in calls.schemas.values():
        return [f"calls: {whole}", "call: @call"]
    # Each tool's schema is a subgrammar of its own, so that its references stay within it.
    tools = " | ".join(
        f"{_literal(json.dumps(name, ensure_ascii=False))} between @{_name_of(schema)}"
        for name, schema in calls.schemas.items()
    )
    return [
        f"calls: {whole}",
        rf'call: "{{" BLANK? "\"name\":" BLANK? ({tools}) BLANK? "}}"',
        rf'between: "," BLANK? "\"{frame.arguments_key}\":" BLANK?',
    ]


def _literal(text: str) -> str:
    """Lark's strings are JSON's, but for one more control character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _name_of(schema: Any) -> str:
    return "t" + hashlib.sha256(json.dumps(schema).encode()).hexdigest()[:16]


def _answer(fields: dict[str, Any], spacing: dict[str, Any]) -> dict[str, Any]:
    from llguidance import grammar_from

    if fields["choice"] is not None:  # as one lexeme: the parser is slow at many alternatives
        choices = " | ".join(map(_literal, fields["choice"]))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if fields["regex"] is not None:
        (spelt,) = json.loads(grammar_from("regex", fields["regex"]))["grammars"]
        return {"lark_grammar": spelt["lark_grammar"]}
    if fields["grammar"] is not None:
        return {"lark_grammar": grammar_from("grammar", fields["grammar"])}
    schema = {"type": "object"} if fields["json_object"] else json.loads(fields["json"])
    return _json(schema, spacing)


def _json(schema: Any, spacing: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    json_schemas.tighten(schema)
    if not isinstance(given := schema.get("x-guidance", {}), dict):
        raise ValueError("x-guidance must be a JSON object")
    options = given if "whitespace_flexible" in given else spacing | given
    return {"json_schema": schema | {"x-guidance": options}}


def _check_regex(regex: str) -> str:
    if (count := sum(map(regex.count, _OPERATORS))) > MAX_REGEX_OPERATORS:
        raise ValueError(
            f"a regex has {count} of the characters {' '.join(_OPERATORS)}, "
            f"and the limit is {MAX_REGEX_OPERATORS}"
        )
    return regex
