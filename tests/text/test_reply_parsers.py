import gc
import itertools
import json
import random
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vllm_rocm.entrypoints.server.protocols.chat import MessageWriter
from vllm_rocm.text.reasoning import THINK, ReasoningParser
from vllm_rocm.text.reply_reader import ReplyReader
from vllm_rocm.text.syntaxes import TOOL_PARSERS
from vllm_rocm.text.syntaxes.plain import NamedCall, RequiredCalls

PARSERS = TOOL_PARSERS | {"required": RequiredCalls, "named": NamedCall}
ADD, NOW = (
    '{"name": "add", "arguments": {"a": "}\\"", "b": 12}}',
    '{"name": "now", "arguments": {}}',
)
CALLS = [("add", '{"a": "}\\"", "b": 12}'), ("now", "{}")]


def read(pieces, tools=None, thought=None, hidden=(), amid_prose=True, ending="stop"):
    """(reasoning, content, calls), joined as a client would."""
    names = ["add"] if tools == "named" else ["add", "now"]
    parser = tools and PARSERS[tools](dict.fromkeys(names), amid_prose=amid_prose)
    thinking = thought and ReasoningParser(thought, parser.OPENERS if parser else ())
    reply = MessageWriter(ReplyReader(thinking, parser, hidden), True)
    deltas = [
        reply.delta(piece, ending if at == len(pieces) else None)
        for at, piece in enumerate(pieces, 1)
    ]
    calls = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", [])):
        assert ("id" in part) == ("name" in part["function"]) == (part["index"] not in calls)
        name, arguments = calls.get(part["index"], (part["function"].get("name"), ""))
        calls[part["index"]] = (name, arguments + part["function"]["arguments"])
    texts = ("".join(delta.get(kind, "") for delta in deltas) for kind in ("reasoning", "content"))
    return (*texts, list(calls.values()))


def read_at_every_cut(text, **parsers):
    whole = read([text], **parsers)
    assert all(read([text[:at], text[at:]], **parsers) == whole for at in range(len(text) + 1))
    assert read([*text, ""], **parsers) == whole
    return whole


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        (
            "hermes",
            f"Sure.<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NOW}</tool_call>",
            "Sure.",
            CALLS,
        ),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", CALLS[1:]),
        ("hermes", '<tool_call>{"arguments": {}, "name": "now"}', "", CALLS[1:]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}', "", CALLS[1:]),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1', "", [("add", '{"a": 1')]),
        ("hermes", "a < b <tool_call> oops <tool", "a < b <tool_call> oops <tool", []),
        (
            "llama3_json",
            f"<|python_tag|>{ADD}; {NOW}".replace("arguments", "parameters"),
            "",
            CALLS,
        ),
        ("llama3_json", ' {"name": "Ada", "age": 36}', ' {"name": "Ada", "age": 36}', []),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}', "", CALLS[1:]),
        ("hermes", '<tool_call>{"name": "f", "a": 1}', "", [("f", '{"name": "f", "a": 1}')]),
        ("required", '[{"name": "add", ', "", [("add", "")]),
        ("llama3_json", '{"name": "f", "parameters": [1]}', "", [("f", "[1]")]),
        ("llama3_json", "It is noon.", "It is noon.", []),
        ("mistral", f"[TOOL_CALLS] [{ADD}, {NOW}]", "", CALLS),
        ("mistral", f"Ok[TOOL_CALLS]add[ARGS]{CALLS[0][1]}[TOOL_CALLS]now{{}}", "Ok", CALLS),
        ("required", f"[ {ADD} ,{NOW}]", "", CALLS),
        ("named", "{}", "", [("add", "{}")]),
        ("named", "", "", []),
        ("hermes", f"<tool_call>[{ADD}, {NOW}]</tool_call>", "", CALLS),
        ("hermes", f"<tool_call><tool_call>{NOW}</tool_call> Done", "<tool_call>Done", CALLS[1:]),
        ("llama3_json", f"Let me see. {ADD}\n{NOW} Done.", "Let me see. Done.", CALLS),
        ("llama3_json", f"Wait.<|python_tag|>{NOW}", "Wait.", CALLS[1:]),
        ("llama3_json", f'{{"a": 1}} [2] {{ [{ADD}, {NOW}]', '{"a": 1} [2] { ', CALLS),
        ("llama3_json", f'{{"type": "function", "function": {NOW}, "id": 1}}', "", CALLS[1:]),
        ("llama3_json", '{"type": "function", "function": "now", "parameters": {}}', "", CALLS[1:]),
        ("llama3_json", "Ok <function=now>{}</function>", "Ok ", CALLS[1:]),
        ("llama3_json", f"<|python_start|>{NOW}<|python_end|>", "", CALLS[1:]),
        ("llama3_json", *['See {"name": "now", "description": "d", "parameters": {}}'] * 2, []),
        ("llama3_json", *['As in {"name": "x", "parameters": {}}'] * 2, []),
        ("llama3_json", *[f'{{"example": {NOW}}}'] * 2, []),
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", "", CALLS[1:]),
        ("mistral", f"[TOOL_CALLS]{NOW}", "", CALLS[1:]),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(parser, text, content, calls):
    assert read_at_every_cut(text, tools=parser) == ("", content, calls)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "<think>\nhm</think>\n\nYes", ("hm", "Yes")),
        ("<think>\n", "hm</think>Yes", ("hm", "Yes")),
        ("", " Yes <think>", ("", " Yes <think>")),
        ("<think>", "hm</thi", ("hm</thi", "")),
        ("<think></think>\n", "Yes", ("", "Yes")),
    ],
)
def test_thinking_is_set_apart(prompt, text, expected):
    assert read_at_every_cut(text, thought=THINK.after(prompt)) == (*expected, [])


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>So", (" a", "b")), ("<think></think>So", ("", " a</think>b"))],
)
def test_a_continued_message_goes_on_where_it_was(begun, expected):
    assert read_at_every_cut(" a</think>b", thought=THINK.after(begun, begun)) == (*expected, [])


@pytest.mark.parametrize(
    ("parser", "text", "reasoning"),
    [
        ("hermes", f"<tool_call>{ADD}</think><tool_call>{NOW}</tool_call>", f"<tool_call>{ADD}"),
        ("hermes", f"hmm<tool_call>{NOW}</tool_call>", "hmm"),
        ("hermes", f"use <tool_call> tags.<tool_call>{NOW}", "use <tool_call> tags."),
        ("llama3_json", f"hmm<|python_tag|>{NOW}", "hmm"),
        ("mistral", "hmm[TOOL_CALLS]now[ARGS]{}", "hmm"),
    ],
)
def test_a_call_ends_a_thought_that_is_never_closed_but_is_a_draft_in_one_that_is(
    parser, text, reasoning
):
    found = read_at_every_cut("<think>" + text, tools=parser, thought="possible")
    assert found == (reasoning, "", CALLS[1:])


def test_a_thought_that_is_cut_short_calls_nothing():
    text = f"Maybe <tool_call>{NOW}</tool_call> no, wait"
    found = read_at_every_cut(text, tools="hermes", thought="opened", ending="length")
    assert found == (text, "", [])


@pytest.mark.parametrize(
    ("parser", "text"),
    [("required", f"[{NOW}, {NOW}]"), ("hermes", f"<tool_call>{NOW}</tool_call>")],
)
def test_an_enforced_call_that_is_cut_short_leaves_no_content(parser, text):
    for end in range(len("<tool_call>") if parser == "hermes" else 1, text.rindex("}") + 2):
        assert read([text[:end]], tools=parser, amid_prose=False, ending="length")[1] == ""


def test_a_marker_that_marks_nothing_is_hidden():
    hidden, text = ("<|python_tag|>", "</think>"), "a</think>b</think><|python_tag|>print(1)"
    found = read_at_every_cut(text, tools="llama3_json", thought="opened", hidden=hidden)
    assert found == ("a", "bprint(1)", [])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", json.dumps({"text": "<tool_call>{}"})[:-4] + NOW),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
    ],
)
def test_a_constrained_answer_is_not_taken_for_a_call(parser, text):
    assert read_at_every_cut(text, tools=parser, amid_prose=False) == ("", text, [])


_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.text(max_size=3), _VALUES, max_size=3), st.sampled_from([None, 1]))
def test_any_arguments_come_through(arguments, indent):
    text = "<tool_call>" + json.dumps({"name": "f", "arguments": arguments}, indent=indent)
    ((name, found),) = read([*text], tools="hermes")[2]
    assert (name, json.loads(found)) == ("f", arguments)


_MARKERS = sorted({m for each in TOOL_PARSERS.values() for m in (*each.MARKERS, *each.STARTS)})
_MARKERS += ["<think>", "</think>", "<function=", "</function>"]
_FRAGMENTS = [
    *'{}[]",:; \\a1<>\n\u65e5',
    '"name"',
    '"arguments"',
    '"function"',
    '"now"',
    "now",
    NOW,
]
_FRAGMENTS += ['{"name": "add", "parameters": ', '{"a":', *_MARKERS]
_SETUPS = st.fixed_dictionaries({
    "tools": st.sampled_from([None, *sorted(PARSERS)]),
    "thought": st.sampled_from([None, "possible", "opened", "begun"]),
    "hidden": st.sampled_from([(), tuple(_MARKERS[:4])]),
    "amid_prose": st.booleans(),
})  # fmt: skip


def texts(size):
    return st.lists(st.sampled_from(_FRAGMENTS), min_size=1, max_size=size).map("".join)


@settings(max_examples=600)
@given(texts(16), st.lists(st.integers(0, 200)), _SETUPS)
def test_any_split_of_a_reply_streams_to_the_same_result_as_the_whole(text, cuts, setup):
    edges = [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in itertools.pairwise(edges)]
    assert read(pieces, **setup) == read([*text, ""], **setup) == read([text], **setup)


@given(texts(16), st.sampled_from(sorted(TOOL_PARSERS.keys() - {"openai"})))
def test_a_reply_without_a_call_loses_nothing(text, parser):
    _, content, calls = read([text], tools=parser)
    assert calls or content == text


def work_to_read(pieces, setup):
    """The calls that it takes, and the characters of the buffer that they had before them."""
    work = 0

    def count(frame, event, _):
        nonlocal work
        # Drawing a call's id takes a random number of tries.
        work += frame.f_code.co_filename != random.__file__
        if event == "call" and frame.f_code.co_name == "feed":
            work += len(getattr(frame.f_locals["self"], "_text", ""))

    gc.disable()  # a collection's callbacks and finalizers would count as work
    sys.setprofile(count)
    try:
        read(pieces, **setup)
    finally:
        sys.setprofile(None)
        gc.enable()
    return work


@settings(max_examples=60)
@given(texts(4), texts(4), st.booleans(), _SETUPS)
@example("[", "{", True, {"tools": "required", "amid_prose": False})
@example("<function=now><parameter=a>", "</parameter> ", True, {"tools": "qwen3_coder"})
@example("<tool_call>now", "<arg_key>a</arg_key><arg_value>1</arg_value>", True, {"tools": "glm47"})
@example("<|tool_call>call:now{a:", "[", False, {"tools": "gemma4"})
@example("[now(a=", "[now(a=", False, {"tools": "pythonic"})
@example("", "<|channel|>final<|message|>a", True, {"tools": "openai"})
@example("", '{"a":', False, {"tools": "llama3_json"})
@example("", '<tool_call>{"a":[', False, {"tools": "hermes"})
@example("", "\u65e5" * 40, True, {"tools": "hermes", "thought": "possible"})
def test_the_work_of_reading_grows_no_faster_than_the_reply(start, repeated, streams, setup):
    def work(count):
        pieces = [start, *[repeated] * count]
        return work_to_read(pieces if streams else ["".join(pieces)], setup)

    work(24)  # compiles its patterns
    small, medium, large = work(24), work(48), work(96)
    assert large - medium <= 2.1 * (medium - small) + 20
