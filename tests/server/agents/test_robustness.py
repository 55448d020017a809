"""Malformed bodies, and streams that fail."""

import copy
import json
import math
import os
import signal
from random import Random

import anthropic
import openai
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from tests.support.agent_server import CITY, ENDLESS, agent_server
from tests.support.servers import events_in

pytestmark = pytest.mark.xdist_group("agent-server")

TEXT = {"type": "text", "text": "hi"}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": CITY}
RESPONSE = {
    "max_output_tokens": 2,
    "instructions": "i",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "content": [{"text": "hm"}], "summary": []},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "x"},
        {"type": "function_call_output", "call_id": "1", "output": "x"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "c", "format": {"definition": "start: /a/"}},
        {"type": "web_search", "external_web_access": True},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "text"}},
    **{"include": [], "metadata": {}, "parallel_tool_calls": True, "truncate_prompt_tokens": 99},
}
MESSAGE = {
    "max_tokens": 2,
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "hi"},
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, TEXT]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}],
        },
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": CITY, "input_examples": [{}]}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"effort": "low", "format": {"type": "text"}},
    **{"stop_sequences": ["x"], "top_k": 3, "chat_template_kwargs": {}},
}
ODD = [
    None,
    True,
    0,
    -1,
    0.5,
    math.nan,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [{}],
    [None],
    {},
    {"type": []},
]
ODD += ["assistant", "system", "image", "input_image", "tool", "function", "json_schema", [TEXT]]


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize(
    ("route", "sound"),
    [
        ("/v1/responses", RESPONSE),
        ("/v1/messages", MESSAGE),
        ("/v1/messages/count_tokens", MESSAGE),
    ],
)
def test_no_malformed_body_is_the_servers_fault(server, route, sound):
    server.post(route, **sound)
    random, statuses = Random(0), set()
    for _ in range(400):
        body = json.loads(json.dumps(sound))
        for owner, key in random.sample(list(places_in(body)), random.randint(1, 2)):
            owner[key] = copy.deepcopy(random.choice(ODD))
        response = server.http.post(
            route, content=json.dumps(body | {"stream": random.random() < 0.5})
        )
        statuses.add(response.status_code)
        assert response.status_code < 500, (body, response.text)
        assert "event: error" not in response.text, body
    assert statuses == {200, 400}


@pytest.mark.slow
def test_streams_that_fail_end_with_their_protocols_error(tmp_path):
    hello = [{"role": "user", "content": "hi"}]
    with agent_server(tmp_path) as server:
        body = {"model": "tiny", "stream": True, "extra_body": ENDLESS}
        response = server.client.responses.create(input=hello, **body)
        message = server.anthropic.messages.create(messages=hello, max_tokens=1, **body)
        with server.http.stream("POST", "/v1/responses", json={"input": hello, **ENDLESS}) as raw:
            os.kill(server.engine_pid, signal.SIGKILL)
            *earlier, error, failed = events_in(raw.read().decode())
        assert ResponseErrorEvent.model_validate(error).sequence_number == len(earlier)
        assert ResponseFailedEvent.model_validate(failed).response.error.code == "server_error"
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(response)
        with pytest.raises(anthropic.APIStatusError, match="engine has stopped"):
            list(message)
