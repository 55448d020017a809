"""Servers that were started without a parser, on models that do not write JSON."""

import json

import pytest

from tests.support.scripted_model import TEMPLATE, write_scripted_model
from tests.support.servers import serving
from tests.support.syntaxes import WRITERS

CHAT = "/v1/chat/completions"
ARGUMENTS = {"zip": "0150", "days": 3}
PROPERTIES = {"zip": {"enum": ["0150"]}, "days": {"const": 3}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
AS_JSON = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
AS_TAGS = (
    "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
)
MODELS = {
    "glm47": (AS_TAGS + "{# <think></think> #}", "<think>Hm.</think>", ""),
    "openai": (
        "<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary<|message|>"
        "{{ c.function.arguments | tojson }}<|call|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"picks-{name}")) for name in MODELS],
)
def server(request, tmp_path_factory):
    folder, (call, thought, final) = tmp_path_factory.mktemp("model"), MODELS[request.param]
    written = WRITERS[request.param][0]([("weather", ARGUMENTS)])
    scripts = {"call": thought + written, "answer": final + "It is sunny there."}
    write_scripted_model(folder, scripts, TEMPLATE.replace(AS_JSON, call))
    with serving(folder, folder) as running:
        running.parser = request.param
        yield running


def ask(server, *messages, **fields):
    messages = [{"role": "user", "content": "call"}, *messages]
    return server.post(CHAT, messages=messages, tools=TOOLS, seed=0, **fields)["choices"][0]


def test_a_round_trip_needs_no_flag_and_the_log_names_the_parser(server):
    message = ask(server)["message"]
    (call,) = message["tool_calls"]
    assert (message["reasoning"], json.loads(call["function"]["arguments"])) == ("Hm.", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
    assert ask(server, message, result)["message"]["content"] == "It is sunny there."
    logged = {"glm47": "--tool-call-parser glm47", "openai": "--reasoning-parser openai_gptoss"}
    assert server.log.read_text().count(logged[server.parser]) == 1


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_forced_call_is_in_the_models_own_syntax(server, choice):
    found = ask(server, tool_choice=choice, parallel_tool_calls=False, return_token_ids=True)
    (call,) = found["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == ARGUMENTS
    text = server.post("/detokenize", tokens=found["token_ids"])["prompt"]
    assert {"glm47": "<arg_key>zip</arg_key>", "openai": "to=functions.weather"}[
        server.parser
    ] in text
