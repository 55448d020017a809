import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_rocm.entrypoints.openai.chat import _Reply
from vllm_rocm.entrypoints.openai.tools import ToolUse
from vllm_rocm.text.reply_parser import ReasoningParser
from vllm_rocm.text.tool_calls import TOOL_PARSERS, RequiredCalls

PARSERS = TOOL_PARSERS | {"required": RequiredCalls}
ADD, NOW = (
    '{"name": "add", "arguments": {"a": "}\\"", "b": 12}}',
    '{"name": "now", "arguments": {}}',
)
CALLS = [("add", '{"a": "}\\"", "b": 12}'), ("now", "{}")]


def read(pieces, tools=None, thinking=None):
    """(reasoning, content, calls), joined as a client would."""
    reply = _Reply(thinking and ReasoningParser(*thinking), ToolUse(parser=PARSERS.get(tools)))
    deltas = [reply.delta(piece, last=at == len(pieces)) for at, piece in enumerate(pieces, 1)]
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
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(parser, text, content, calls):
    assert read_at_every_cut(text, tools=parser) == ("", content, calls)


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "expected"),
    [
        ("qwen3", "", "<think>\nhm</think>\n\nYes", ("hm", "Yes")),
        ("qwen3", "<think>\n", "hm</think>Yes", ("hm", "Yes")),
        ("qwen3", "", " Yes <think>", ("", " Yes <think>")),
        ("deepseek_r1", "", "hm</thi", ("hm</thi", "")),
        ("deepseek_r1", "<think></think>\n", "Yes", ("", "Yes")),
    ],
)
def test_thinking_is_set_apart(parser, prompt, text, expected):
    assert read_at_every_cut(text, thinking=(parser, prompt)) == (*expected, [])


@pytest.mark.parametrize(
    ("parser", "begun", "expected"),
    [
        ("qwen3", "<think>So", (" a", "b")),
        ("deepseek_r1", "<think></think>So", ("", " a</think>b")),
    ],
)
def test_a_continued_message_goes_on_where_it_was(parser, begun, expected):
    assert read_at_every_cut(" a</think>b", thinking=(parser, begun, begun)) == (*expected, [])


def test_a_call_inside_the_thinking_is_no_call():
    text = f"<think><tool_call>{ADD}</think><tool_call>{NOW}</tool_call>"
    found = read_at_every_cut(text, tools="hermes", thinking=("qwen3", ""))
    assert found == (f"<tool_call>{ADD}", "", CALLS[1:])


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


_FRAGMENTS = [
    *'{}[]",: \\a1',
    '"name"',
    '"arguments"',
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
]


@given(st.lists(st.sampled_from([*_FRAGMENTS, NOW]), min_size=1), st.sampled_from(sorted(PARSERS)))
def test_junk_reads_alike_however_it_is_cut(pieces, parser):
    assert read(pieces, tools=parser) == read(["".join(pieces)], tools=parser)
