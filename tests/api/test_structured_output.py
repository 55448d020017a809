import ast
import json
import re

import pytest

from tests.support.engines import SMOL, greedy, metric, start, tokens_of
from vllm_rocm import SamplingParams
from vllm_rocm.core.grammar import Grammar
from vllm_rocm.sampling_params import GuidedDecodingParams, StructuredOutputsParams

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

# As pydantic writes a model with an Enum field.
CAR = {
    "$defs": {"Kind": {"enum": ["sedan", "coup\u00e9"], "type": "string"}},
    "type": "object",
    "properties": {
        "kind": {"$ref": "#/$defs/Kind"},
        "name": {"type": "string", "maxLength": 4},
        "doors": {
            "type": "array",
            "items": {"type": "integer", "minimum": 2, "maximum": 5},
            "maxItems": 2,
        },
    },
    "required": ["kind", "name", "doors"],
}
TIGHT = {"disable_any_whitespace": True}
CHOICES = ["yes", 'a "quoted" \\ one', "\u65e5\u672c \U0001f600"]


def is_car(text):
    jsonschema.validate(json.loads(text), CAR | {"additionalProperties": False})
    return True


def is_sum(text):
    return isinstance(ast.parse(text, mode="eval").body, ast.BinOp)


CONSTRAINTS = {
    "schema": ({"json": CAR, **TIGHT}, is_car),
    "schema-as-text": ({"json": json.dumps(CAR), "whitespace_pattern": " ?", **TIGHT}, is_car),
    "object": ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
    "regex": ({"regex": r"[a-f]{2,5}@[0-9]\.org"}, re.compile(r"[a-f]{2,5}@[0-9]\.org").fullmatch),
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "gbnf": ({"grammar": 'root ::= n "+" n\nn ::= [1-9] | "(" root ")"'}, is_sum),
    "lark": ({"grammar": 'start: n "+" n\nn: /[1-9]/ | "(" start ")"'}, is_sum),
}


def constrained(constraint, **options):
    options = {"n": 12, "seed": 0, "max_tokens": 120} | options
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **options)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_every_output_that_stops_is_valid_on_a_random_model(llm, name):
    constraint, is_valid = CONSTRAINTS[name]
    closing = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(['"', "}"]), 3.0)
    params = constrained(constraint, logit_bias=closing)
    stopped = [o.text for o in llm.generate("the", params)[0].outputs if o.finish_reason == "stop"]
    assert len(stopped) >= 6
    assert len(set(stopped)) > 1
    assert all(map(is_valid, stopped))


def test_the_old_spelling_and_ignore_eos_give_the_same_outputs(llm):
    old = SamplingParams(n=12, seed=0, max_tokens=120, ignore_eos=True)
    old.guided_decoding = GuidedDecodingParams(choice=CHOICES, backend="outlines")
    first, second = llm.generate(["the"] * 2, [old, constrained({"choice": CHOICES})])
    assert first.outputs == second.outputs


def test_overlap_and_preemption_change_nothing_and_masks_follow_the_forward_pass(
    tiny, llm, monkeypatch
):
    settings = [constrained(CONSTRAINTS["schema"][0], n=3, presence_penalty=1), greedy(40)] * 2
    prompts = ["the quick brown fox"] * 4
    expected = [output.outputs for output in llm.generate(prompts, settings)]
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    crowded, masks = start(tiny, num_gpu_blocks_override=10), Grammar.masks
    runner = crowded._engine.executor.worker.runner

    def while_the_model_runs(grammars):
        assert runner._unsampled is not None
        return masks(grammars)

    monkeypatch.setattr(Grammar, "masks", while_the_model_runs)
    assert [output.outputs for output in crowded.generate(prompts, settings)] == expected
    assert metric(crowded, "num_preemptions") > 0


def test_logprobs_are_the_models_own(llm):
    free, bound = (
        llm.generate("the", params)[0].outputs[0].logprobs[0]
        for params in (greedy(1, logprobs=5), constrained({"choice": ["a", "b"]}, logprobs=5))
    )
    assert all(
        bound[token].logprob == pytest.approx(free[token].logprob, abs=1e-4) for token in free
    )


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "strnig"}}, "strnig"),
        ({"json": {"$ref": "#"}}, "matches nothing"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"enum": []}}, "refused.*(enum|Unsatisfiable)"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{not json"}, "refused"),
        ({"json": {"const": object()}}, "not JSON serializable"),
        ({"json": nested(5000)}, "nested too deeply|recursion"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Write anyOf instead"),
        ({"json": {"properties": {}, "required": [{}], "minProperties": "1"}}, "required|minProp"),
        ({"regex": "(?i)" + r"[\s\S]" * 20_000}, "too complex. A grammar may take"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a?" * 20_000 + "b"}, "the limit is 2048"),
        ({"regex": "x" * 300 + "(a|)" * 5000}, "the limit is 2048"),
        ({"json": {"items": {"pattern": "a*" * 5000}}}, "the limit is 2048"),
        ({"grammar": f"start: /{'x' * 300}{'a?' * 20_000}b/"}, "too complex. A grammar may take"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is 1048576"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"grammar": "start: start"}, "refused"),
        ({"choice": []}, "must not be empty"),
        ({"choice": "ab"}, "a list"),
        ({}, "got none"),
        ({"regex": "a", "json_object": True}, "got regex and json_object"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_reason(llm, constraint, reason):
    with pytest.raises(ValueError, match=f"(?s){reason}"):
        llm.generate("the", constrained(constraint))
    assert len(tokens_of(llm, ["the"], greedy(2))[0]) == 2


def test_a_grammar_that_fails_later_ends_its_request_in_an_error_and_no_other(llm, monkeypatch):
    monkeypatch.setattr(Grammar, "advance", lambda self, token: self.matcher.consume_token(0))
    failed, other = llm.generate(["the"] * 2, [constrained({"regex": "[a-z]{50}"}, n=1), greedy(5)])
    assert failed.outputs[0].finish_reason == "error"
    assert "The grammar failed" in failed.outputs[0].stop_reason
    assert other.outputs[0].finish_reason == "length"


@pytest.mark.hub
def test_a_real_model_answers_in_the_schema():
    params = constrained({"json": CAR, **TIGHT}, n=3)
    outputs = start(SMOL).chat([{"role": "user", "content": "Describe a car."}], params)[0].outputs
    assert [o.finish_reason == "stop" and is_car(o.text) for o in outputs] == [True] * 3


def test_a_long_chain_of_rules_does_not_overflow_the_stack(llm):
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(3000)
    }
    for constraint in (
        {"json": {"$ref": "#/$defs/d0", "$defs": links | {"d3000": {"type": "null"}}}},
        {
            "grammar": "start: r0\n"
            + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000))
            + 'r9000: "b"'
        },
        {
            "grammar": "start: T0\n"
            + "".join(f'T{i}: "a" T{i + 1}\n' for i in range(9000))
            + 'T9000: "b"'
        },
    ):
        outputs = llm.generate("the", constrained(constraint, n=2, max_tokens=3))[0].outputs
        assert all(output.text[0] in "[a" for output in outputs)


def test_min_tokens_holds_eos_back_only_while_the_grammar_can_go_on(llm):
    short, long = (
        llm.generate("the", constrained(constraint, min_tokens=6, logit_bias={1: 50}))[0].outputs
        for constraint in ({"choice": ["a", "b"]}, {"regex": "[0-9]+"})
    )
    assert {(len(o.token_ids), o.finish_reason) for o in short} == {(2, "stop")}
    assert {(len(o.token_ids), o.finish_reason) for o in long} == {(7, "stop")}


@pytest.mark.parametrize("constraint", [{"json": CAR}, {"json_object": True}])
def test_a_model_that_favours_newlines_still_gets_to_the_end(llm, constraint):
    (newline,), (closing,) = (llm.get_tokenizer().encode(each)[1:] for each in "\n}")
    params = constrained(constraint, logit_bias={newline: 100, closing: 50}, n=4, max_tokens=240)
    for output in llm.generate("the", params)[0].outputs:
        assert output.finish_reason == "stop"
        assert "\n" in output.text
        assert "\n\n" not in output.text


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 2}])
def test_a_stop_token_ends_only_a_complete_output(tiny, drafts):
    llm = start(tiny, speculative_config=drafts)
    seven, bos = llm.get_tokenizer().convert_tokens_to_ids(["7", "<s>"])

    def output(stop, **options):
        options |= {"stop_token_ids": [stop], "logit_bias": {stop: 100}, "n": 1}
        (made,) = llm.generate("7777", constrained({"regex": "[0-9]{3,9}"}, **options))[0].outputs
        return made.text, made.stop_reason

    assert output(seven) == ("777", seven)
    assert output(seven, min_tokens=5) == ("77777", seven)
    text, reason = output(bos)
    assert (len(text), reason) == (3, bos)


def test_no_stop_token_cuts_a_beam_short(llm):
    digits = llm.get_tokenizer().convert_tokens_to_ids([*"012345678"])
    params = constrained({"regex": "[0-9]{3}"}, n=2, use_beam_search=True, stop_token_ids=digits)
    assert {o.text for o in llm.generate("the", params)[0].outputs} == {"999"}


def test_offline_a_thought_comes_first_only_with_a_reasoning_parser(tiny, llm):
    params = constrained({"choice": ["yes", "no"]}, n=1, max_tokens=20)
    thinker = start(tiny, reasoning_parser="qwen3")
    opened, closed = thinker.generate(["the <think>\n", "the <think></think>"], params)
    assert opened.outputs[0].finish_reason == "length"
    assert closed.outputs[0].text in ("yes", "no")
    assert llm.generate("the <think>\n", params)[0].outputs[0].text in ("yes", "no")


def test_prompts_that_share_their_params_share_one_copy_of_what_follows_from_them(llm, monkeypatch):
    added, scheduler = [], llm._engine.scheduler
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda *both: added.append(both[0]) or add(*both))
    llm.generate(["a", "b"], SamplingParams(max_tokens=1, bad_words=["fox"], logit_bias={5: 1}))
    first, second = (request.sampling for request in added)
    assert first.bad_sequences is second.bad_sequences
    assert first.logit_bias is second.logit_bias
    assert first.seed != second.seed
