"""Spells a request's constraint in llguidance's terms: the answer, and any thought and calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vllm_rocm.structured_outputs import StructuredOutputsParams
from vllm_rocm.text import json_schemas
from vllm_rocm.text.grammar_rules import Rules, json_grammar, literal, one_of
from vllm_rocm.text.reply_form import ReplyForm

MAX_GRAMMAR_CHARACTERS = 2**20
# Matching takes the square of the number of parts that may be empty. Each has one of these.
MAX_REGEX_OPERATORS, _OPERATORS = 2048, "(?*{"
# Room for any layout, but not for a model that writes blanks until its tokens run out.
_WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,32}"


def described(params: StructuredOutputsParams | None, form: ReplyForm) -> str:
    """What the request gives for it, as JSON."""
    fields = {} if params is None else vars(params)
    if fields.get("json") is not None and not isinstance(fields["json"], str):
        fields = fields | {"json": json.dumps(dict(fields["json"]), ensure_ascii=False)}
    calls = form.calls and form.calls.schemas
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
    for root in (json.loads(fields.get("json") or "null"), *(calls or {}).values()):
        regexes += json_schemas.patterns(root)
    return sum(len(_check_regex(each)) for each in regexes)


def source(description: str, form: ReplyForm, specials: Mapping[str, int]) -> str:
    """A marker is one token if it is among the `specials`, or else text."""
    fields, schemas = json.loads(description)
    spacing: dict[str, Any] = {"whitespace_pattern": _WHITESPACE}
    if (pattern := fields.get("whitespace_pattern")) is not None:
        spacing = {"whitespace_pattern": pattern}
    elif fields.get("disable_any_whitespace"):
        spacing = {"whitespace_flexible": False}
    calls, tags = form.calls, form.tags
    rules = Rules(specials, spacing, bool(calls and calls.only_one), bool(calls and calls.strict))
    thought, replies = _thought(rules, form), []
    opening = "" if form.thought == "over" else tags.answer
    if fields:
        rules.subgrammars["answer"] = _answer(fields, spacing)
        closing = tags.answered and f"({rules.text(tags.answered)})?"
        replies.append(f"{rules.text(opening)} @answer {closing}")
    if calls:
        replies.append(calls.syntax.grammar(rules, schemas))
    grammars = [{"name": name, **each} for name, each in rules.subgrammars.items()]
    if thought or opening or tags.answered or calls:
        lines = [
            f"start: {thought} {one_of(replies)}",
            r"TEXT: /(.|\n)*/",
            r"GAP: /[ \n]{1,4}/",
            f"BLANK: /{_WHITESPACE}/",
        ]
        grammars.insert(0, {"lark_grammar": "\n".join(lines + rules.lines)})
    return json.dumps({"grammars": grammars})


def _thought(rules: Rules, form: ReplyForm) -> str:
    tags, may_open = form.tags, form.thought == "possible"
    # Were the tag text, a model that only meant to write "<" would be forced into a thought.
    if form.thought == "over" or (may_open and not rules.starts_with_a_token(tags.open)):
        return ""
    rules.lines.append(f"spelt_out[lazy]: TEXT {literal(tags.close)}")
    by_token = [f"TEXT {rules.text(tags.close)}"] if rules.starts_with_a_token(tags.close) else []
    rest = one_of(["spelt_out", *by_token]) + ("" if tags.answer else " GAP?")
    return f"({rules.text(tags.open)} {rest})?" if may_open else rest


def _answer(fields: dict[str, Any], spacing: dict[str, Any]) -> dict[str, Any]:
    from llguidance import grammar_from

    if fields["choice"] is not None:  # as one lexeme: the parser is slow at many alternatives
        choices = " | ".join(map(literal, fields["choice"]))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if fields["regex"] is not None:
        (spelt,) = json.loads(grammar_from("regex", fields["regex"]))["grammars"]
        return {"lark_grammar": spelt["lark_grammar"]}
    if fields["grammar"] is not None:
        # llguidance would take `?start:`, as outlines writes it, for GBNF.
        is_lark = re.search(r"(?m)^[ \t]*\?start *:", fields["grammar"])
        return {"lark_grammar": grammar_from("lark" if is_lark else "grammar", fields["grammar"])}
    schema = {"type": "object"} if fields["json_object"] else json.loads(fields["json"])
    return json_grammar(schema, spacing)


def _check_regex(regex: str) -> str:
    if (count := sum(map(regex.count, _OPERATORS))) > MAX_REGEX_OPERATORS:
        raise ValueError(
            f"a regex has {count} of the characters {' '.join(_OPERATORS)}, "
            f"and the limit is {MAX_REGEX_OPERATORS}"
        )
    return regex
