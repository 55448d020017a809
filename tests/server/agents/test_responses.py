"""/v1/responses, through OpenAI's client."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.agent_server import CITY, CONTEXT, LONG_TEXT, NO_THOUGHT, SCRIPTS, without_ids
from vllm_rocm.entrypoints.server.protocols.responses_body import as_chat

pytestmark = pytest.mark.xdist_group("agent-server")

ROUTE, EVENT = "/v1/responses", TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CODEX_TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}},
    {"type": "namespace", "name": "team", "description": "", "tools": [WEATHER | {"name": "ask"}]},
    {"type": "web_search", "external_web_access": False},
]
CODEX_TOOLS[0]["format"]["definition"] = "start: /.+/"


def reply(server, **body):
    """After a check that a stream has valid events, which add up to the same."""
    whole, events = server.post(ROUTE, **body), server.post(ROUTE, stream=True, **body)
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    kinds = [each["type"].removeprefix("response.") for each in events]
    assert [*kinds[:2], kinds[-1]] == ["created", "in_progress", whole["status"]]
    last = events[-1]["response"]
    assert without_ids(last) == without_ids(whole)
    places = [each["output_index"] for each in events[2:-1]]
    assert places == sorted(places)
    assert set(places) == {*range(len(last["output"]))}
    for at, item in enumerate(last["output"]):
        added, *within, done = (each for each in events if each.get("output_index") == at)
        assert (added["type"], done["item"]) == ("response.output_item.added", item)
        assert {each["item_id"] for each in within} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert "".join(each.get("delta", "") for each in within) == item.get("input", text)
    return Response.model_validate(whole)


def streamed(client, **body):
    with client.responses.stream(**body) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_its_result_and_an_answer_that_finds_the_prefix_cached(server, streams):
    def ask(history):
        body = {"model": "tiny", "instructions": f"{streams} {LONG_TEXT}", "tools": [WEATHER]}
        if streams:
            return streamed(server.client, input=history, **body)
        return server.client.responses.create(input=history, **body)

    first = ask(history := [{"role": "user", "content": "call"}])
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("I need the weather.", "Let me look.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    second = ask([*history, *first.output, result])
    assert (second.output_text, second.status) == (SCRIPTS["answer"], "completed")
    cached = second.usage.input_tokens_details.cached_tokens
    assert first.usage.input_tokens - 32 < cached < second.usage.input_tokens


@pytest.mark.parametrize(
    ("script", "kinds"),
    [
        ("call", ["reasoning", "message", "function_call"]),
        ("two", ["function_call", "function_call", "message"]),
        ("broken", ["function_call"]),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply_wherever_it_is_cut(server, script, kinds):
    body = {"input": script, "tools": [WEATHER]}
    whole = reply(server, **body)
    assert [item.type for item in whole.output] == kinds
    for limit in range(1, whole.usage.output_tokens):
        cut = reply(server, **body, max_output_tokens=limit)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert cut.usage.output_tokens == limit


def test_codex_gets_custom_and_namespaced_calls_and_no_search(server):
    body = {"tools": CODEX_TOOLS, "store": False, "include": ["reasoning.encrypted_content"]}
    body |= {
        "prompt_cache_key": "k",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
    }
    response = reply(server, input="kinds", **body)
    patch, ask = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "a\nb")
    assert (ask.type, ask.namespace, ask.name) == ("function_call", "team", "ask")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]
    assert "no web_search tool" in server.log.read_text()


def test_a_history_has_one_message_for_each_turn():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA"}
    history = [
        {"role": "developer", "content": "rules"},
        {"role": "user", "content": "a"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [{"text": "hm"}], "content": None, "id": "rs_1"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "é"},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": []},
    ]
    chat = as_chat({"input": history, "instructions": "i", "reasoning": {"effort": "low"}}, {})
    system, developer, user, assistant, shown, empty = chat["messages"]
    assert (system["role"], developer["role"]) == ("system", "developer")
    assert [part["text"] for part in user["content"]] == ["a", "b"]
    assert (assistant["reasoning"], assistant["content"]) == ("hm", "So.")
    assert [(each["id"], *each["function"].values()) for each in assistant["tool_calls"]] == [
        ("1", "n__f", "{}"),
        ("2", "g", '{"input": "é"}'),
    ]
    assert shown["content"] == [{"type": "image_url", "image_url": {"url": image["image_url"]}}]
    assert empty == {"role": "tool", "tool_call_id": "2", "content": ""}
    assert chat["reasoning_effort"] == "low"


def test_the_clients_helpers_parse_a_format(server):
    class Place(BaseModel):
        city: Literal["Oslo"]

    body = {"model": "tiny", "input": "hi", "text_format": Place, "max_output_tokens": 200}
    body["extra_body"] = NO_THOUGHT
    for response in (server.client.responses.parse(**body), streamed(server.client, **body)):
        assert response.output_parsed == Place(city="Oslo")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
    ],
)
def test_a_call_can_be_forced(server, choice):
    body = {"tools": [WEATHER | {"name": "other"}, WEATHER], "parallel_tool_calls": False}
    body |= {"max_output_tokens": 200, **NO_THOUGHT}
    (call,) = reply(server, input="hi", tool_choice=choice, **body).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})


def test_a_limit_beyond_the_context_is_no_error(server):
    assert reply(server, input="answer", max_output_tokens=2 * CONTEXT).status == "completed"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(({name: "x"}, name) for name in ("previous_response_id", "conversation", "background")),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "web_search"),
        ({"tools": CODEX_TOOLS[2:]}, "web_search"),
        ({"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [WEATHER, WEATHER]}, "Two tools"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        *(
            ({"input": [{"role": "user", "content": [{"type": kind, "file_id": "f"}]}]}, named)
            for kind, named in [
                ("input_file",) * 2,
                ("input_audio",) * 2,
                ("input_image", "file_id"),
            ]
        ),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"n": 2}, "support n"),
        ({"input": "~" * CONTEXT, "stream": True}, "maximum context length"),
    ],
)
def test_what_is_missing_is_refused_by_name(server, fields, named):
    assert named in server.post(ROUTE, 400, **{"input": "hi"} | fields)["error"]["message"]


def test_nothing_is_stored(server):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve(reply(server, input="answer", store=True).id)
