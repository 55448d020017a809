"""Every family's calls: read from any pieces, typed by the schema, and held to it by a grammar."""

import functools
import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.syntaxes import WRITERS, glm, k3_element, minimax, qwen
from tests.support.tiny_models import EOS, byte_level_tokenizer
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text import argument_types
from vllm_rocm.text.argument_types import loosened
from vllm_rocm.text.grammar_compiler import GrammarCompiler
from vllm_rocm.text.reasoning import ReasoningParser
from vllm_rocm.text.reply_form import Calls, ReplyForm
from vllm_rocm.text.reply_reader import ReplyReader
from vllm_rocm.text.syntaxes import REASONING_PARSERS, TOOL_PARSERS, harmony

every_syntax = pytest.mark.parametrize("parser", WRITERS)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
_KEYS = st.from_regex(r"[a-z][a-z0-9_]{0,3}", fullmatch=True)
_LOOKALIKES = ["12", "true", "null", "None", "[1]", '"', "'", "\\", "\n", " ", "<", "</parameter>"]
_LOOKALIKES += ["</arg_value>", "}", ")", ",", "```", "\u65e5"]
_TEXTS = st.lists(st.sampled_from(_LOOKALIKES) | st.text(max_size=2), max_size=4).map("".join)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | _TEXTS
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=5,
)
_CALLS = st.lists(st.dictionaries(_KEYS, _VALUES, max_size=4), min_size=1, max_size=3)
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object"}


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def schema_of(value):
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    if isinstance(value, dict):
        return object_of(**{key: schema_of(each) for key, each in value.items()})
    return {"type": "null" if value is None else _TYPES[type(value)]}


def events_of(reader, pieces, ending="stop"):
    """Neighbours of one kind are joined."""
    found = [e for piece in pieces for e in reader.feed(piece)] + reader.feed("", ending)
    runs = itertools.groupby(enumerate(found), lambda e: e if e[1][0] == "name" else e[1][0])
    return [(run[0][1][0], "".join(e[1][1] for e in run)) for run in (list(r) for _, r in runs)]


def read(parser, tools, text, cuts=(), **options):
    def reader():
        return ReplyReader(None, TOOL_PARSERS[parser](tools, **options))

    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = events_of(reader(), [text])
    assert events_of(reader(), pieces) == events_of(reader(), text) == whole
    return whole


def calls_in(events):
    assert [kind for kind, _ in events] == ["name", "arguments"] * (len(events) // 2)
    return [(n, json.loads(a)) for (_, n), (_, a) in zip(events[::2], events[1::2], strict=True)]


def as_elements_hold_it(value):
    """They have no null, and only the schema of an array's items says what those are."""
    if isinstance(value, list):
        return [as_elements_hold_it(item) for item in value[:1] * len(value) if item is not None]
    if isinstance(value, dict):
        return {key: as_elements_hold_it(each) for key, each in value.items() if each is not None}
    return value


def exactly(value):
    """As Python compares them, 1, 1.0 and True are equal."""
    return json.dumps(value, sort_keys=True)


def test_every_syntax_is_tried():
    assert {TOOL_PARSERS[name] for name in WRITERS} == set(TOOL_PARSERS.values())


@every_syntax
@settings(max_examples=60)
@given(_CALLS, st.lists(st.integers(0, 300)), st.integers(0, 5), st.booleans())
def test_random_calls_come_back_with_their_types(parser, arguments, cuts, style, after_prose):
    if parser == "minimax_m3":
        arguments = list(map(as_elements_hold_it, arguments))
    calls = [(f"get-it_{at}", each) for at, each in enumerate(arguments)]
    tools = {name: schema_of(each) for name, each in calls}
    prose = "Let me see." * (after_prose and parser != "openai")
    text = prose + WRITERS[parser][style % len(WRITERS[parser])](calls)
    events = read(parser, tools, text, cuts)
    if prose:
        assert events.pop(0) == ("content", prose)
    assert exactly(calls_in(events)) == exactly(calls)


@every_syntax
@settings(max_examples=120)
@given(st.data())
def test_broken_markup_loses_no_words(parser, data):
    calls = [("f", {"a": "one", "b": [1, {"c": None}]}), ("f", {})]
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|\W", WRITERS[parser][0](calls))
    # Words with blanks around them, which no syntax could take for a name or a key.
    for at in range(data.draw(st.integers(0, 3))):
        place = data.draw(st.integers(0, len(pieces)))
        removed = data.draw(st.integers(0, 2))
        pieces[place : place + removed] = [data.draw(st.sampled_from([*pieces, ""]))]
        pieces.insert(data.draw(st.integers(0, len(pieces))), f" ~word{at}~ ")
    text = "".join(pieces[: data.draw(st.integers(0, 2 * len(pieces)))])
    events = read(parser, {"f": object_of(a=STRING)}, text)
    if parser != "openai" and not any(kind == "name" for kind, _ in events):
        assert "".join(piece for _, piece in events) == text
    if not TOOL_PARSERS[parser].QUOTES_NAMES:
        kept = "".join(piece for _, piece in events)  # JSON passes over a call's unknown members
        assert re.findall(r"word\d", kept) == re.findall(r"word\d", text)


@every_syntax
def test_a_call_that_is_cut_short_never_has_a_part_of_its_arguments(parser):
    arguments = {"a": "text", "b": 123, "c": [1, 2]}
    text = WRITERS[parser][0]([("f", arguments)])
    for end in range(len(text)):
        for kind, found in read(parser, {"f": schema_of(arguments)}, text[:end]):
            if kind == "arguments" and found.endswith("}"):
                assert json.loads(found) == arguments


@pytest.mark.parametrize("parser", sorted(WRITERS.keys() - {"pythonic"}))
def test_a_long_string_streams_before_its_call_ends(parser):
    text = WRITERS[parser][0]([("f", {"a": "first second"})])
    events = TOOL_PARSERS[parser]({"f": object_of(a=STRING)}).feed(text[: text.index("second")])
    assert events == [("name", "f"), ("arguments", '{"a": "first ')]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", "Write <tool_call> and then <function=name></function>."),
        ("qwen3_coder", "<tool_call><function=f> is how it starts"),
        ("glm47", "The <tool_call> tag, as in <tool_call>f then keys."),
        ("minimax_m2", '<invoke name="f"></invoke> goes in <minimax:tool_call> tags'),
        ("gemma4", "call:f{a:1} follows <|tool_call> directly"),
        ("pythonic", "[1, 2] [f] [print(a=1)] [f(1)] [f(a=x + 1)] [f(a=1) is wrong] f(a=1)"),
        ("phi4_mini_json", "import functools\nfunctools.cache"),
    ],
)
def test_prose_that_looks_like_a_call_stays_prose(parser, text):
    assert read(parser, {"f": {}}, text) == [("content", text)]


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "minimax_m2"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "123", "123"),
        (INTEGER, " 123 ", 123),
        (INTEGER, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "5", "5"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Count"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_types_a_bare_value(parser, schema, text, value):
    write = {"qwen3_coder": qwen, "glm47": glm, "minimax_m2": minimax}[parser]
    tools = {"f": object_of(a=schema) | {"$defs": {"Count": INTEGER}}}
    ((_, found),) = calls_in(read(parser, tools, write([("f", {"a": text})])))
    assert exactly(found) == exactly({"a": value})


@pytest.mark.parametrize("parser", ["gemma4", "pythonic", "deepseek_v32"])
def test_the_schema_overrules_a_models_quotes(parser):
    text = WRITERS[parser][0]([("f", {"a": "5", "b": 5})])
    events = read(parser, {"f": object_of(a=INTEGER, b=STRING)}, text)
    assert calls_in(events) == [("f", {"a": 5, "b": "5"})]


@pytest.mark.parametrize(
    ("parser", "right", "slip"),
    [
        ("qwen3_coder", "<tool_call>\n", ""),
        ("qwen3_coder", "</parameter>\n", ""),
        ("seed_oss", "</parameter>\n", ""),
        ("deepseek_v32", "<\uff5cDSML\uff5cfunction_calls>\n", ""),
        ("deepseek_v4", "<\uff5cDSML\uff5ctool_calls>\n", ""),
        ("gemma4", "call:", ":"),
        ("glm47", "\\n", "\n"),
        ("minimax_m3", "", ""),
    ],
)
def test_a_models_known_slips_are_read(parser, right, slip):
    calls = [("f", {"a": "x", "b": {"c": "1", "d": "y\nz"}})]
    tools = {"f": object_of(a=STRING, b={"type": "object", "additionalProperties": STRING})}
    assert calls_in(read(parser, tools, WRITERS[parser][0](calls).replace(right, slip))) == calls


def test_kimi_k3_escapes_keys_and_may_write_arguments_as_json():
    text = WRITERS["kimi_k3"][0]([("f", {"&quot;&amp;quot;": 1}), ("f", {})])
    head, end, tail = text.rpartition("<|close|>call")
    text = head + k3_element("json", '{"a": 2}', type="object") + end + tail
    assert calls_in(read("kimi_k3", {}, text)) == [("f", {'"&quot;': 1}), ("f", {"a": 2})]


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>final<|message|>Yes",
            [("reasoning", "Hm"), ("content", "Yes")],
        ),
        (
            f"<|channel|>commentary<|message|>Wait{NEXT} to=functions.f<|channel|>commentary"
            "<|message|>{}<|call|>",
            [("content", "Wait"), ("name", "f"), ("arguments", "{}")],
        ),
        (
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis to=python code<|message|>1",
            [("reasoning", "a\n1")],
        ),
        ("<|channel|>analysis", []),
        ("<|channel|>final Yes", [("content", " Yes")]),
        ("No header to=be seen", [("content", "No header to=be seen")]),
    ],
)
def test_harmonys_headers_route_its_messages(text, expected):
    assert read("openai", {"f": {}}, text) == expected


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "expected"),
    [
        ("gemma4", "", "<|channel>thought\nHm<channel|>Yes", ["Hm", "Yes"]),
        ("gemma4", "<|channel>thought\n", "Hm<channel|>Yes", ["Hm", "Yes"]),
        ("kimi_k3", "<|open|>think<|sep|>", "Hm<|open|>response<|sep|>Yes", ["Hm", "Yes"]),
        ("mistral", "", "[THINK]Hm[/THINK]Yes", ["Hm", "Yes"]),
        ("glm45", "", "\n<think>Hm</think>\nYes", ["Hm", "Yes"]),
        ("ernie45", "<think>\n", "Hm</think>\n<response>\nYes\n</response>\n", ["Hm", "Yes"]),
        ("minimax_m2_append_think", "<think>", "Hm</think>\nYes", ["", "<think>Hm</think>\nYes"]),
    ],
)
def test_each_family_has_its_tags_for_a_thought(parser, prompt, text, expected):
    tags = REASONING_PARSERS[parser]
    for pieces in ([text], text):
        thinking = ReasoningParser(tags.after(prompt), (), tags)
        found = dict(events_of(ReplyReader(thinking, None, tags.around_answer), pieces))
        assert [found.get("reasoning", ""), found["content"]] == expected


def test_text_and_calls_keep_their_order_when_markers_are_hidden():
    reader = ReplyReader(None, TOOL_PARSERS["glm47"]({}), ("<arg_key>",))
    events = events_of(reader, [f"a <{glm([('f', {})])}b<arg_key>"])
    assert events == [("content", "a <"), ("name", "f"), ("arguments", "{}"), ("content", "b")]


@functools.cache
def tokenizer_and_compiler(parser, has_tokens):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer())
    if has_tokens:
        tokenizer.add_tokens(list(TOOL_PARSERS[parser].MARKERS), special_tokens=True)
    return tokenizer, GrammarCompiler(tokenizer, len(tokenizer), [EOS])


def start_of(parser, has_tokens, form, constraint=None):
    tokenizer, compiler = tokenizer_and_compiler(parser, has_tokens)
    return tokenizer, compiler.compile(SamplingParams(structured_outputs=constraint), form)()


def admits(tokenizer, grammar, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    grammar = grammar.copy()
    return grammar.matcher.consume_tokens(tokens) and grammar.may_end


WEATHER = object_of(
    ["city"],
    note={"type": ["string", "null"]},
    city=STRING | {"description": "Its name"},
    days=INTEGER | {"maximum": 9},
    unit={"$ref": "#/$defs/Unit"},
    exact={"type": "boolean"},
    places={"type": "array", "items": object_of(["name"], name=STRING)},
) | {"$defs": {"Unit": {"type": "string", "enum": ["C", "F"]}}}


@every_syntax
@pytest.mark.parametrize("strict", [True, False])
def test_a_grammar_admits_the_models_own_way_to_call_and_no_other_arguments(parser, strict):
    def admitted(*calls):
        return admits(tokenizer, grammar, WRITERS[parser][0](calls))

    tools = {"weather": WEATHER, "weather2": object_of()}
    tools = tools if strict else {name: loosened(each) for name, each in tools.items()}
    form = ReplyForm(calls=Calls(TOOL_PARSERS[parser], tools, only_one=False, strict=strict))
    tokenizer, grammar = start_of(parser, True, form)
    full = {"note": None, "city": 'a\n"<b', "days": 3, "unit": "C", "exact": True}
    assert admitted(("weather", full | {"places": [{"name": "x"}]} if strict else full))
    assert admitted(("weather2", {}))
    assert admitted(("weather", {"city": ""}), ("weather2", {})) == (parser != "openai")
    assert not admitted(("other", {}))
    for wrong in ({}, {"city": "a", "days": 10}, {"city": "a", "unit": "K"}):
        assert admitted(("weather", wrong)) != strict


def forced(parser, schema):
    return start_of(parser, True, ReplyForm(calls=Calls(TOOL_PARSERS[parser], {"f": schema}, True)))


@pytest.mark.parametrize("most", [32, 1000])
def test_a_long_bounded_string_is_no_dead_end(most):
    tokenizer, grammar = forced("qwen3_coder", object_of(["a"], a=STRING | {"maxLength": most}))
    as_json = '<tool_call><function=f>{"a": "<b>"}</function></tool_call>'
    assert any(admits(tokenizer, grammar, t) for t in (qwen([("f", {"a": "<b>"})]), as_json))


@pytest.mark.parametrize(
    ("parser", "schema", "value"),
    [
        ("qwen3_coder", {"anyOf": [INTEGER, {"type": "null"}]}, None),
        ("qwen3_coder", {"type": ["boolean", "null"]}, True),
        ("qwen3_coder", {"type": ["string", "null"], "enum": ["x", None]}, None),
        ("glm47", {"type": ["string", "null"], "enum": ["x"]}, "x"),
        ("glm47", STRING | {"example": "y", "nullable": True}, "x"),
        ("hermes", {"type": "object", "propertyNames": STRING}, {"k": 1}),
    ],
)
def test_common_schemas_keep_the_models_own_way_to_call(parser, schema, value):
    text = WRITERS[parser][0](calls := [("f", {"a": value})])
    assert admits(*forced(parser, object_of(a=schema)), text)
    assert calls_in(read(parser, {"f": object_of(a=schema)}, text)) == calls


def test_gemma_sorts_keys_whatever_their_case():
    text = "<|tool_call>call:f{a:1,B:2}<tool_call|>"
    assert admits(*forced("gemma4", object_of(B=INTEGER, a=INTEGER)), text)


def test_only_the_arguments_that_are_written_are_typed(monkeypatch):
    looked_up = []
    monkeypatch.setattr(argument_types, "types_of", lambda *each: looked_up.append(each) or set())
    schema = object_of(**{f"k{at}": INTEGER for at in range(100)})
    loosened(schema)
    TOOL_PARSERS["glm47"]({"f": schema}).feed(glm([("f", {"k1": 1})]), last=True)
    assert len(looked_up) == 1


SHORT = STRING | {"maxLength": 3}
BOUNDED = {
    "plain": object_of(
        ["a", "c"],
        a=SHORT | {"minLength": 1},
        b={"anyOf": [SHORT, {"type": "null"}]},
        c={"type": "boolean"},
        d={"enum": ["1", "true"]},
        e=object_of(["x"], x=INTEGER | {"minimum": 0, "maximum": 9}, y=SHORT),
    ),
    "pattern": object_of(["a"], a=STRING | {"pattern": "^[0-9]{2}$"}),
    "mixed": object_of(["a"], a={"anyOf": [{"const": "1"}, {"const": 7}]}),
    "odd.key": object_of(["a b"], **{"a b": {"const": 1}}),
    "either": {"type": "object", "anyOf": [object_of([k], **{k: {"const": 1}}) for k in "ab"]},
    "nested": object_of(["a"], a={"$ref": "#/properties/b"}, b={"const": 2}),
}


@every_syntax
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
def test_whatever_a_grammar_admits_is_read_as_calls_that_fit_their_schemas(parser, has_tokens):
    rng, form = random.Random(0), ReplyForm(calls=Calls(TOOL_PARSERS[parser], BOUNDED, False))
    tokenizer, start = start_of(parser, has_tokens, form)
    called = set()
    for _ in range(40):
        grammar, tokens = start.copy(), []
        while not (grammar.may_end and (grammar.matcher.is_stopped() or rng.random() < 0.5)):
            bits = np.unpackbits(Grammar.masks([grammar]).view(np.uint8), bitorder="little")
            tokens.append(rng.choice([int(t) for t in np.flatnonzero(bits) if t != EOS]))
            grammar.advance(tokens[-1])
        calls = calls_in(read(parser, BOUNDED, tokenizer.decode(tokens), amid_prose=False))
        assert calls
        for name, arguments in calls:
            jsonschema.validate(arguments, BOUNDED[name])
            called.add(name)
    assert called == BOUNDED.keys()


def test_harmony_thinks_freely_and_then_answers_or_calls_in_its_channels():
    calls = Calls(harmony.Harmony, {"f": object_of()}, only_one=False)
    form = ReplyForm("possible", calls, tags=harmony.THOUGHT)
    tokenizer, grammar = start_of("openai", True, form, {"choice": ["yes"]})
    thought, final = f"<|channel|>analysis<|message|>Hm{NEXT}", "<|channel|>final<|message|>"
    call = WRITERS["openai"][0]([("f", {})])
    good = [thought + final + "yes", final + "yes", thought + call, call]
    bad = ["yes", thought + "yes", thought + final + "no", thought]
    assert [text for text in good + bad if admits(tokenizer, grammar, text)] == good


def test_kimi_k3_may_close_an_answer_that_a_grammar_would_let_go_on():
    tags = REASONING_PARSERS["kimi_k3"]
    tokenizer, grammar = start_of("kimi_k3", True, ReplyForm("opened", tags=tags), {"regex": "1+"})
    begun = f"Hm{tags.close}{tags.answer}"
    good = [begun + "11", begun + "11" + tags.answered]
    bad = [f"Hm{tags.close}11", begun + tags.answered]
    assert [text for text in good + bad if admits(tokenizer, grammar, text)] == good
