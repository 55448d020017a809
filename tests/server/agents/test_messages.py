"""/v1/messages, through Anthropic's client."""

from contextlib import ExitStack
from typing import Literal

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.agent_server import (
    CITY,
    CONTEXT,
    ENDLESS,
    LONG_TEXT,
    NO_THOUGHT,
    QUEUE_LIMIT,
    SCRIPTS,
    without_ids,
)
from tests.support.servers import wait_until
from vllm_rocm.entrypoints.server.protocols.messages_body import as_chat
from vllm_rocm.entrypoints.server.protocols.wire import MAX_BODY_BYTES

pytestmark = pytest.mark.xdist_group("agent-server")

ROUTE, EVENT = "/v1/messages", TypeAdapter(RawMessageStreamEvent)
WEATHER = {"name": "weather", "input_schema": CITY}


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return {"role": "user", "content": content}


def streamed(client, **body):
    with client.messages.stream(**body) as stream:
        return stream.get_final_message()


def reply(server, *messages, **body):
    """After a check that a stream has valid events, which the client adds up to the same."""
    body = {"model": "tiny", "max_tokens": 200, "messages": messages, "seed": 0} | body
    whole = server.post(ROUTE, **body)
    first, *blocks, delta, stop = map(
        EVENT.validate_python, server.post(ROUTE, stream=True, **body)
    )
    assert (first.type, delta.type, stop.type) == ("message_start", "message_delta", "message_stop")
    edges = [(e.index, e.type) for e in blocks if e.type != "content_block_delta"]
    indices = range(len(whole["content"]))
    assert edges == [(at, f"content_block_{edge}") for at in indices for edge in ("start", "stop")]
    added_up = streamed(server.anthropic, model="", max_tokens=1, messages=[], extra_body=body)
    assert without_ids(added_up.to_dict()) == without_ids(whole)
    assert added_up.usage.output_tokens == whole["usage"]["output_tokens"]
    return Message.model_validate(whole)


@pytest.mark.parametrize("streams", [False, True])
def test_claude_codes_round_trip_finds_the_prefix_cached(server, streams):
    def body_of(*history):
        billing = text(f"x-anthropic-billing-header: cch={len(history)};")
        rules = text(f"{streams} {LONG_TEXT}") | {"cache_control": {"type": "ephemeral"}}
        body = {"model": "tiny", "system": [billing, rules], "tools": [WEATHER]}
        body |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
        return body | {"messages": history, "context_management": {"edits": edits}}

    def ask(*history):
        body = body_of(*history) | {"max_tokens": 32000, "metadata": {"user_id": "u"}}
        if streams:
            return streamed(server.anthropic.beta, **body)
        return server.anthropic.beta.messages.create(**body, timeout=60)

    history = [user("hi"), {"role": "system", "content": "Now call"}]
    thought, said, call = (first := ask(*history)).content
    assert (thought.thinking, said.text) == ("I need the weather.", "Let me look.")
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    assert thought.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    history += [{"role": "assistant", "content": first.content}, user([result])]
    second = ask(*history)
    assert (second.content[0].text, second.stop_reason) == (SCRIPTS["answer"], "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 32
    counted = server.anthropic.beta.messages.count_tokens(**body_of(*history)).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("script", "kinds"),
    [("call", ["thinking", "text", "tool_use"]), ("two", ["tool_use", "tool_use", "text"])],
)
def test_a_stream_adds_up_to_the_whole_reply_wherever_it_is_cut(server, script, kinds):
    whole = reply(server, user(script), tools=[WEATHER])
    assert [block.type for block in whole.content] == kinds
    for limit in range(1, whole.usage.output_tokens):
        cut = reply(server, user(script), tools=[WEATHER], max_tokens=limit)
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", limit)


def test_arguments_that_are_no_json_are_not_lost(server):
    body = {"messages": [user("broken")], "tools": [WEATHER], "max_tokens": 99}
    assert server.post(ROUTE, **body)["content"][0]["input"] == {"INVALID_JSON": '{"city": Oslo}'}


def test_a_stop_sequence_and_the_context_end_a_reply(server):
    message = reply(server, user("answer"), stop_sequences=["never", " STOP"])
    assert message.content[0].text == "It is sunny in Oslo."
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " STOP")
    assert reply(server, user("answer"), stop=" STOP").content == message.content
    body = {
        "messages": [user("~" * (CONTEXT - 40) + " a")],
        "max_tokens": 32000,
        "ignore_eos": True,
    }
    assert server.post(ROUTE, **body)["stop_reason"] == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(server):
    message = reply(server, user("call"), {"role": "assistant", "content": "Well: @answer@"})
    assert message.content[0].text == SCRIPTS["answer"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_forced(server, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    message = reply(server, user("hi"), tools=[WEATHER], tool_choice=choice, **NO_THOUGHT)
    assert [block.input for block in message.content] == [{"city": "Oslo"}]
    assert message.stop_reason == "tool_use"


def test_the_clients_helper_parses_a_format(server):
    class Place(BaseModel):
        city: Literal["Oslo", "Rome"]

    body = {"model": "tiny", "max_tokens": 200, "messages": [user("hi")], "extra_body": NO_THOUGHT}
    message = server.anthropic.messages.parse(**body, output_format=Place)
    assert message.parsed_output.city in ("Oslo", "Rome")


def test_a_history_has_one_message_for_each_turn():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    thought = {"type": "thinking", "thinking": "hm", "signature": ""}
    call = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"a": None}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": [image]}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    history = [
        user([{"type": "image", "source": {"type": "url", "url": "data:,"}}]),
        {"role": "assistant", "content": [thought, text("So."), call]},
        user([result, text("Go on.")]),
        {"role": "system", "content": [addition]},
    ]
    chat = as_chat({"messages": history, "system": "x-anthropic-billing-header: 1"}, None)
    first, assistant, tool, last, system = chat["messages"]
    assert first == user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    assert (assistant["reasoning"], assistant["content"]) == ("hm", "So.")
    assert assistant["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": null}'}
    shown = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    assert tool == {"role": "tool", "tool_call_id": "toolu_1", "content": [text("Error:"), shown]}
    assert last == user([text("Go on.")])
    assert system["content"] == [text("The tool weather is now available.")]
    assert chat["tools"][0]["function"]["parameters"] == CITY


@pytest.mark.parametrize(
    ("thinking", "default", "thinks"),
    [(None, None, False), (None, True, True), ("disabled", True, False), ("enabled", False, True)],
)
def test_a_model_thinks_if_the_request_or_else_the_server_says_so(thinking, default, thinks):
    body = {"messages": [user("hi")]} | ({"thinking": {"type": thinking}} if thinking else {})
    chat = as_chat(body, None if default is None else {"enable_thinking": default})
    assert chat["chat_template_kwargs"]["enable_thinking"] is thinks


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [user([{"type": "document"}])]}, "document"),
        *(({name: "x"}, name) for name in ("container", "mcp_servers", "stop_sequences")),
        ({"max_tokens": None}, "max_tokens"),
        (
            {"messages": [user("~" * CONTEXT)]},
            rf"prompt is too long: \d+ tokens > {CONTEXT - 1} max",
        ),
        ({"messages": [user("~" * 10**6)]}, "prompt is too long: .* characters"),
    ],
)
def test_what_is_missing_is_refused_by_name(server, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        server.anthropic.messages.create(
            model="tiny", max_tokens=9, messages=[user("hi")], extra_body=fields
        )
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_the_guards_answer_in_anthropics_words(server):
    def kind(status, client=server.anthropic, **fields):
        body = {"model": "tiny", "max_tokens": 1, "messages": [user("hi")]} | fields
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**body)
        assert (caught.value.status_code, caught.value.body["type"]) == (status, "error")
        return caught.value.body["error"]["type"]

    assert kind(401, server.anthropic.with_options(api_key="wrong")) == "authentication_error"
    assert kind(403, extra_headers={"Origin": "null"}) == "permission_error"
    assert kind(404, model="claude-opus") == "not_found_error"
    assert kind(413, system=" " * MAX_BODY_BYTES) == "request_too_large"
    assert server.post(f"{ROUTE}/batches", 404)["error"]["type"] == "not_found_error"
    with ExitStack() as stack:
        for route in [ROUTE, "/v1/responses"] * (QUEUE_LIMIT // 2):
            body = {"messages": [user("hi")], "input": "hi", **ENDLESS}
            stack.enter_context(server.http.stream("POST", route, json=body))
        assert kind(429) == "rate_limit_error"
        assert server.http.get("/load").json() == {"server_load": QUEUE_LIMIT}
        made = server.metric("generation_tokens_total")
    wait_until(lambda: not server.metric("num_requests_running"))  # the clients have left
    assert server.metric("generation_tokens_total") - made < ENDLESS["max_tokens"]
    assert server.http.get("/load").json() == {"server_load": 0}
