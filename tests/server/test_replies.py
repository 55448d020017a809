"""Thoughts, calls and vLLM's own fields, on a tiny model whose markers are special tokens."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support.servers import serving
from tests.support.tiny_models import TEMPLATE, VOCAB_SIZE, write_model

pytestmark = pytest.mark.xdist_group("thinking-server")

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|other|>"]
_, THOUGHT_END, CALL, CALL_END, OTHER = range(VOCAB_SIZE, VOCAB_SIZE + len(MARKERS))
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
THINKING = {"chat_template_kwargs": {"opens": True}, "logit_bias": {THOUGHT_END: 3}, "seed": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE + len(MARKERS))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE + "{% if opens %}<think>\n{% endif %}"
    tokenizer.save_pretrained(folder)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    with serving(folder, folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def reply(server, **body):
    """The message, after a check that a stream gives the same."""
    body = {"messages": HELLO, "seed": 0} | body
    (choice,) = server.post(CHAT, **body)["choices"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.post(CHAT, stream=True, **body)]
    for kind in ("reasoning", "content"):
        assert "".join(each.get(kind, "") for each in deltas) == (choice["message"].get(kind) or "")
    return choice["message"]


def test_a_schema_holds_after_a_free_thought(server):
    message = reply(server, **THINKING, **FORMAT)
    assert message["reasoning"]
    assert json.loads(message["content"]) == {"a": 1}


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "f"}}])
def test_a_forced_call_follows_a_free_thought(server, choice):
    message = reply(server, **THINKING, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    (call,) = message["tool_calls"]
    assert message["reasoning"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"a": 1})


def test_a_completion_thinks_only_if_its_prompt_opens_a_thought(server):
    body = {"guided_choice": ["yes"], "max_tokens": 200, "seed": 1}
    body["logit_bias"] = {THOUGHT_END: 3, THOUGHT_END - 1: 100}
    plain, opened = server.post(TEXT, prompt=["a", "a<think>"], **body)["choices"]
    thought, answer = opened["text"].split("</think>")
    assert (plain["text"], bool(thought), answer.strip()) == ("yes", True, "yes")


def test_with_tools_and_a_format_the_model_chooses(server):
    closing = server.post("/tokenize", prompt="}", add_special_tokens=False)["tokens"][0]
    body, bias = {"tools": TOOLS, "parallel_tool_calls": False, **FORMAT}, {THOUGHT_END - 1: -100}
    called = reply(server, **body, logit_bias=bias | {CALL: 100, closing: 50})
    answered = reply(server, **body, logit_bias=bias | {CALL: -100})
    assert [call["function"]["name"] for call in called["tool_calls"]] == ["f"]
    assert ("tool_calls" in answered, json.loads(answered["content"])) == (False, {"a": 1})


@pytest.mark.parametrize("token", [OTHER, CALL, CALL_END, THOUGHT_END])
def test_parsers_leak_no_special_token_unless_asked(server, token):
    body = {"tools": TOOLS, "allowed_token_ids": [token], "max_tokens": 2}
    assert reply(server, **body)["content"] == ""
    shown = reply(server, **body, skip_special_tokens=False)["content"]
    assert shown == MARKERS[token - VOCAB_SIZE] * 2


def test_the_reasoning_can_be_left_out(server):
    shown, hidden = (
        reply(server, **THINKING, **FORMAT, include_reasoning=each) for each in (True, False)
    )
    assert hidden == {"role": "assistant", "content": shown["content"]}


def test_a_chat_returns_ids_its_prompt_and_the_callers_id(server):
    body = {"messages": HELLO, "max_tokens": 5, "seed": 0, "ignore_eos": True, "request_id": "mine"}
    body |= {"return_token_ids": True, "return_prompt_text": True, "logprobs": True}
    body |= {"return_tokens_as_token_ids": True, "spaces_between_special_tokens": False}
    whole, (first, *later) = server.post(CHAT, **body), server.post(CHAT, stream=True, **body)
    (choice,) = whole["choices"]
    for each in (whole, first):
        assert each["prompt_token_ids"] == server.post("/tokenize", messages=HELLO)["tokens"]
        assert (each["id"], each["prompt_text"]) == (
            "chatcmpl-mine",
            "<s>[user] hello\n[assistant] ",
        )
    assert not any("prompt_token_ids" in chunk for chunk in later)
    assert [t for chunk in later for t in chunk["choices"][0]["token_ids"]] == choice["token_ids"]
    spelt = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert spelt == [f"token_id:{token}" for token in choice["token_ids"]]
    assert len(spelt) == 5


def test_a_completion_returns_ids_even_for_tokens_without_text(server):
    body = {"prompt": [[5, 6], [7]], "allowed_token_ids": [OTHER], "max_tokens": 3}
    body["return_token_ids"] = True
    whole = server.post(TEXT, **body)["choices"]
    pieces = [chunk["choices"][0] for chunk in server.post(TEXT, stream=True, **body)]
    for choices in (whole, pieces):
        assert [c["prompt_token_ids"] for c in choices if "prompt_token_ids" in c] == body["prompt"]
        assert [token for each in choices for token in each["token_ids"]] == [OTHER] * 6


def test_a_long_echo_is_the_same_for_every_choice_streamed_or_not(server):
    body = {"prompt": list(range(2, 250)), "echo": True, "logprobs": 20, "n": 3, "max_tokens": 1}
    body |= {"prompt_logprobs": 20, "seed": 0}
    whole = server.post(TEXT, **body)["choices"]
    assert [chunk["choices"][0] for chunk in server.post(TEXT, stream=True, **body)] == whole
    for choice in whole:
        assert {len(each) for each in choice["logprobs"].values()} == {249}
        own = [place[str(t)]["logprob"] for t, place in enumerate(choice["prompt_logprobs"][1:], 3)]
        assert choice["logprobs"]["token_logprobs"][:-1] == [None, *own]
