"""The real `openai` client against a real server with the real SmolLM2."""

import json

import openai
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engines import SMOL, load_oracle, oracle_tokens
from tests.support.servers import serving

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smol-server")]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "$defs": {"City": {"enum": ["Paris", "Oslo"]}},
            "properties": {"city": {"$ref": "#/$defs/City"}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--served-model-name", "smol", "alias", "--max-model-len=256", "--api-key=key"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    with serving(tmp_path_factory.mktemp("server"), SMOL, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_a_completion_and_a_chat_say_what_transformers_says(server, tokenizer):
    oracle, prompt = load_oracle(SMOL), "The capital of France is"
    done = server.client.completions.create(prompt=prompt, max_tokens=6, **GREEDY)
    assert done.choices[0].text == tokenizer.decode(
        oracle_tokens(oracle, tokenizer.encode(prompt), 6)
    )
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (5, 6)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", messages=QUESTION)["tokens"] == ids
    answer = server.client.chat.completions.create(messages=QUESTION, max_tokens=1, **GREEDY)
    assert answer.choices[0].message.content == tokenizer.decode(oracle_tokens(oracle, ids, 1))
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", len(ids) + 1)
    assert server.post("/detokenize", tokens=tokenizer.encode(prompt)) == {"prompt": prompt}


def test_models_are_listed_and_a_requests_model_is_checked(server):
    assert [model.id for model in server.client.models.list()] == ["smol", "alias"]
    assert server.client.models.retrieve("alias").max_model_len == 256
    assert (
        server.client.completions.create(model="alias", prompt="a", max_tokens=1).model == "alias"
    )
    with pytest.raises(openai.NotFoundError, match="smol, alias"):
        server.client.completions.create(model="other", prompt="a")


def streamed_and_not(server, **options):
    create = server.client.completions.create
    pieces = [chunk.choices[0].text for chunk in create(stream=True, **options)]
    assert all(pieces[:-1])
    return "".join(pieces), create(**options).choices[0].text


def test_deltas_join_to_the_text_for_any_stop_string(server):
    options = {"prompt": "Once upon a time", "max_tokens": 8, **GREEDY}
    whole, _ = streamed_and_not(server, stop="x" * 40, **options)
    for start in range(1, len(whole) - 2, 4):
        stop = whole[start : start + 6]
        assert streamed_and_not(server, stop=stop, **options) == (whole[: whole.index(stop)],) * 2


def test_deltas_join_to_the_text_for_any_cut_through_a_character(server):
    text, seen = "\U0001f9a9\u9f98", set()
    for count in range(1, 8):
        options = {"prompt": "a", "max_tokens": count, "extra_body": {"guided_choice": [text]}}
        joined, plain = streamed_and_not(server, **options, **GREEDY)
        assert joined == plain
        seen.add(plain)
    assert seen == {"", text[0], text}


def test_a_chat_stream_has_one_role_and_one_finish_for_each_choice_and_then_usage(server):
    options = {"model": "smol", "messages": QUESTION, "n": 3, "seed": 1, "max_tokens": 10}
    create = server.client.chat.completions.create
    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **options)
    whole = create(**options)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert [c.delta.role for c in own if c.delta.role] == ["assistant"]
        assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content


@pytest.mark.parametrize("max_tokens", [1, 0])
@torch.no_grad()
def test_echo_scores_the_prompt(server, tokenizer, max_tokens):
    prompt = "\nThe capital of France"
    ids = tokenizer.encode(prompt)
    expected = load_oracle(SMOL)(torch.tensor([ids])).logits[0].log_softmax(-1)[range(4), ids[1:]]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, **GREEDY}
    done = server.client.completions.create(prompt=[ids, ids], **options)
    (first, *_) = server.client.completions.create(prompt=prompt, stream=True, **options)
    assert done.usage.completion_tokens == 2 * max_tokens
    for choice in (*done.choices, *first.choices):
        scores = choice.logprobs
        assert len(scores.tokens) == 5 + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:5] == pytest.approx(expected.tolist(), abs=1e-3)
        assert "".join(scores.tokens) == choice.text
        assert scores.text_offset[:5] == [0, 1, 4, 12, 15]


def test_logprob_bytes_join_to_the_text(server):
    text = "\u201c\u65e5\u672c\u8a9e\u201d"
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": {"guided_choice": [text]}}
    (choice,) = server.client.chat.completions.create(
        messages=QUESTION, **options, **GREEDY
    ).choices
    *entries, _ = choice.logprobs.content
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == text
    )
    assert all(len({top.token for top in entry.top_logprobs}) == 3 for entry in entries)


def test_beams_come_ranked(server):
    options = {"n": 3, "logprobs": 0, "max_tokens": 4, "extra_body": {"use_beam_search": True}}
    choices = server.client.completions.create(prompt="The sky", **options, **GREEDY).choices
    totals = [sum(choice.logprobs.token_logprobs) for choice in choices]
    assert totals == sorted(set(totals), reverse=True)


def test_response_format_is_enforced(server):
    schema = {"name": "place", "schema": {"type": "object"} | WEATHER["function"]["parameters"]}
    wanted = {"type": "json_schema", "json_schema": schema}
    answer = server.client.chat.completions.create(
        messages=QUESTION, response_format=wanted, **GREEDY
    )
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.parametrize(
    ("choice", "reason"),
    [({"type": "function", "function": {"name": "weather"}}, "stop"), ("required", "tool_calls")],
)
def test_a_forced_tool_call_has_the_right_wire_types_streamed_and_not(server, choice, reason):
    options = {"messages": QUESTION, "tools": [WEATHER], "tool_choice": choice, **GREEDY}
    options |= {"parallel_tool_calls": False, "logit_bias": {}, "frequency_penalty": 1}
    (whole,) = server.post("/v1/chat/completions", **options)["choices"]
    (call,) = whole["message"]["tool_calls"]
    assert (whole["finish_reason"], whole["message"]["content"]) == (reason, None)
    assert (len(call["id"]), call["type"], call["function"]["name"]) == (9, "function", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    chunks = server.client.chat.completions.create(stream=True, **options)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert [
        (bool(part.id), part.function.name) for part in parts if part.id or part.function.name
    ] == [(True, "weather")]
    assert "".join(part.function.arguments for part in parts) == call["function"]["arguments"]


def test_nulls_are_absent_and_a_replayed_call_renders(server):
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": "null"}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "noon"}]},
    ]
    names = "n stop seed top_p logprobs stream stream_options tool_choice response_format user"
    body = dict.fromkeys(names.split()) | {"tools": [], "unknown": 1, "max_tokens": 2}
    assert server.post("/v1/chat/completions", messages=history, **body)["choices"]
    answer = server.client.chat.completions.create(messages=QUESTION, tools=TOOLS, **GREEDY)
    assert "Paris" in answer.choices[0].message.content
