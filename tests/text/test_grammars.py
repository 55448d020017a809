"""Which texts a compiled constraint admits, a token at a time."""

import functools
import json

import pytest
import transformers

from tests.support.tiny_models import EOS, byte_level_tokenizer
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text import grammar_compiler, grammar_source
from vllm_rocm.text.grammar_compiler import GrammarCompiler
from vllm_rocm.text.reply_form import Calls, ReplyForm
from vllm_rocm.text.syntaxes import TOOL_PARSERS
from vllm_rocm.text.syntaxes.plain import RequiredCalls

pytest.importorskip("llguidance")

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
HAS_A = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}
HAS_B = {"type": "object", "properties": {"b": STRING}, "required": ["b"]}
A, B, BOTH, EXTRA = '{"a": 1}', '{"b": "x"}', '{"a": 1, "b": "x"}', '{"a": 1, "c": 2}'
CALL = '{"name": "f", "arguments": {"a": 1}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
either_spelling = pytest.mark.parametrize("tagged", [False, True], ids=["text", "tokens"])


@functools.cache
def tools(tagged, eos=(EOS,)):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer())
    if tagged:
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer.add_tokens(["[TOOL_CALLS]", "<|python_tag|>"], special_tokens=True)
    return tokenizer, GrammarCompiler(tokenizer, len(tokenizer), eos)


def allows(grammar, token):
    return bool(Grammar.masks([grammar])[0, token // 32] >> token % 32 & 1)


def admitted(constraint, texts, form=None, tagged=False):
    tokenizer, compiler = tools(tagged)
    start = compiler.compile(SamplingParams(structured_outputs=constraint), form or ReplyForm())()

    def admits(text):
        grammar = start.copy()
        for token in tokenizer.encode(text, add_special_tokens=False):
            if not allows(grammar, token):
                return False
            grammar.advance(token)
        return allows(grammar, EOS) and not grammar.error

    return list(filter(admits, texts))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (HAS_A, [A]),
        (HAS_A | {"additionalProperties": True}, [A, BOTH, EXTRA]),
        (HAS_A | {"additionalProperties": STRING}, [A, BOTH]),
        (HAS_A | {"required": ["a", "c"]}, [EXTRA]),
        (HAS_A | {"minProperties": 2}, [BOTH, EXTRA]),
        (HAS_A | {"patternProperties": {"^c": INTEGER}}, [A, EXTRA]),
        ({"type": "object"}, [A, B, BOTH, EXTRA]),
        ({"anyOf": [HAS_A, HAS_B]}, [A, B]),
        ({"oneOf": [HAS_A, HAS_B]}, [A, B]),
        ({"allOf": [HAS_A, HAS_B]}, [BOTH]),
        ({"allOf": [{"$ref": "#/$defs/A"}], "$defs": {"A": HAS_A}}, [A]),
        ({"allOf": [{"$ref": "#/$defs/A"}, HAS_B], "$defs": {"A": HAS_A}}, [BOTH]),
        ({"$ref": "#/$defs/A", "$defs": {"A": HAS_A}, **HAS_B}, [BOTH]),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, HAS_B], "$defs": {"a/b": HAS_A}}, [BOTH]),
        ({"allOf": [{"$ref": "#/x/0"}, HAS_B], "x": [HAS_A]}, [BOTH]),
        ({"allOf": [{"$ref": "#A"}, HAS_B], "$defs": {"A": HAS_A | {"$anchor": "A"}}}, [BOTH]),
        ({"$ref": "#/components/A", "components": {"A": HAS_A}}, [A]),
        (HAS_A | {"enum": [json.loads(BOTH)]}, [BOTH]),
        (HAS_A | {"anyOf": [HAS_B, {"required": ["c"]}]}, [BOTH, EXTRA]),
        (
            {
                "oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}],
                "discriminator": {"propertyName": "kind"},
                "$defs": {"A": HAS_A, "B": HAS_B},
            },
            [A, B],
        ),
    ],
)
def test_an_object_has_only_the_keys_that_its_schemas_declare(schema, expected):
    before = json.dumps(schema)
    assert admitted({"json": schema}, [A, B, BOTH, EXTRA]) == expected
    assert json.dumps(schema) == before


def test_two_schemas_may_each_describe_a_part_of_an_inner_object():
    schema = {"allOf": [{"properties": {"in": HAS_A}}, {"properties": {"in": HAS_B}}]}
    texts = [f'{{"in": {BOTH}}}', f'{{"in": {A}}}']
    assert admitted({"json": schema}, texts) == texts[:1]


def test_whitespace_has_room_for_any_layout_and_no_more():
    value = {"a": {"b": [1, {"c": []}]}}
    usual = [json.dumps(value, indent=each) for each in (None, 2, 4, "\t")]
    usual.append(usual[1].replace("\n", "\r\n"))
    assert admitted({"json_object": True}, [*usual, "{\n\n}", "{" + " " * 40 + "}"]) == usual


@either_spelling
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"json": HAS_A}, A),
        ({"regex": "[0-9]+"}, "12"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "a" | "b" root'}, "bba"),
    ],
)
def test_a_thought_is_free_and_then_the_constraint_holds(constraint, answer, tagged):
    ended = f"hm, {{no}}\n</think>\n\n{answer}"
    texts = [answer, ended, "<think>" + ended, "hm", "hm</think>?", "<think>hm</think>?"]
    for thought, expected in (("over", [0]), ("possible", [0, 2] if tagged else [0])):
        found = admitted(constraint, texts, ReplyForm(thought), tagged)
        assert found == [texts[at] for at in expected]
    assert admitted(constraint, texts[:2] + texts[3:5], ReplyForm("opened"), tagged) == [ended]


@either_spelling
@pytest.mark.parametrize(
    ("parser", "one", "two"),
    [
        ("hermes", *(f"<tool_call>\n{CALL}\n</tool_call>\n" * n for n in (1, 2))),
        ("llama3_json", LLAMA_CALL, f"{LLAMA_CALL}; {LLAMA_CALL}"),
        ("llama3_json", "<|python_tag|>" + LLAMA_CALL, f"<|python_tag|>{LLAMA_CALL};{LLAMA_CALL}"),
        ("mistral", f"[TOOL_CALLS] [{CALL}]", f"[TOOL_CALLS][{CALL}, {CALL}]"),
    ],
)
def test_with_tools_a_reply_is_either_calls_or_the_answer(parser, one, two, tagged):
    one, two, kind = one.strip(), two.strip(), TOOL_PARSERS[parser]
    texts = [A, one, "<think>hm</think>" * tagged + one, two, one.replace('"f"', '"h"'), "Hello", B]
    for only_one, count in ((False, 4), (True, 3)):
        form = ReplyForm("possible", Calls(kind, {"f": {}, "g": {}}, only_one, strict=False))
        assert admitted({"json": HAS_A}, texts, form, tagged) == texts[:count]
    events = kind({"f": {}}, amid_prose=False).feed(two, last=True)
    assert events == [("name", "f"), ("arguments", A)] * 2


def test_a_choice_may_have_thousands_of_labels():
    labels = ["", "\x7f", *(f"label {at}" for at in range(5000))]
    assert admitted({"choice": labels}, ["", "label 49", "label 4999", "label 5000"]) == [
        "",
        "label 49",
        "label 4999",
    ]


def test_a_required_call_may_be_to_any_of_thousands_of_tools():
    schemas = {
        f"f{at}": {"type": "object", "properties": {f"a{at}": INTEGER}} for at in range(3000)
    }
    texts = [f'[{{"name": "f2999", "arguments": {{"a{at}": 1}}}}]' for at in (2999, 7)]
    form = ReplyForm(calls=Calls(RequiredCalls, schemas, only_one=False))
    assert admitted(None, texts, form) == texts[:1]


def test_each_grammar_is_tried_once_and_a_short_regex_never(monkeypatch):
    tried = []

    def trial(description, form, specials, _):
        tried.append(description)
        return grammar_source.source(description, form, specials)

    monkeypatch.setattr(grammar_compiler, "tried_source", trial)
    costly = [{"grammar": f'root ::= "{at}"'} for at in range(5)]
    costly += [{"regex": "b" * 600}, {"json": {"pattern": "b" * 600}}]
    for constraint in [*costly, {"regex": "b"}, {"json": HAS_B}] * 9:
        admitted(constraint, [])
    assert len(tried) == len(costly)


def test_an_eos_that_is_also_text_waits_for_the_end():
    seven = tools(False)[0].convert_tokens_to_ids("7")
    tokenizer, compiler = tools(False, (EOS, seven))
    grammar = compiler.compile(
        SamplingParams(structured_outputs={"regex": "[0-9]+"}), ReplyForm()
    )()
    assert not allows(grammar, seven)
    grammar = grammar.copy()
    grammar.advance(tokenizer.convert_tokens_to_ids("1"))
    assert allows(grammar, seven)
