"""vLLM's small routes, the root path and truncation, on one engine and on a fleet."""

import httpx
import pytest

from tests.support.agent_server import CONTEXT, ENDLESS, LONG_TEXT, SCRIPTS, agent_server
from tests.support.servers import wait_until
from tests.support.tiny_models import BOS

pytestmark = pytest.mark.xdist_group("agent-server")

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def engines(request):
    return request.param


@pytest.fixture(scope="module")
def either(engines, request, tmp_path_factory):
    if engines == 1:
        yield request.getfixturevalue("server")
        return
    with agent_server(tmp_path_factory.mktemp("fleet"), f"-dp={engines}") as fleet:
        yield fleet


@pytest.mark.parametrize("root", ["", "/llm"])
def test_routes_answer_with_and_without_the_root_path(either, root):
    with httpx.Client(base_url=either.url + root, trust_env=False) as bare:
        assert [bare.get("/ping").status_code, bare.post("/ping").status_code] == [200, 200]
        assert {bare.get(path).status_code for path in ("/load", "/tokenizer_info")} == {401}
        assert bare.post("/reset_prefix_cache").status_code == 401
    info = either.http.get(f"{root}/tokenizer_info").json()
    assert (info["eos_token"], "[offer]" in info["chat_template"]) == ("</s>", True)
    assert info["tokenizer_class"]
    (card,) = either.http.get(f"{root}/v1/models").json()["data"]
    assert card["root"] == info["name_or_path"] == str(either.log.parent)
    body = {"messages": [{"role": "user", "content": "answer"}], "max_tokens": 99}
    assert either.post(f"{root}/v1/messages", **body)["content"][0]["text"] == SCRIPTS["answer"]
    assert either.post(f"{root}/v1/messages", stream=True, **body)[-1]["type"] == "message_stop"
    assert either.post(f"{root}/v1/messages/count_tokens", **body)["input_tokens"]
    assert either.post(f"{root}/v1/messages", 400)["type"] == "error"
    last = either.post(f"{root}/v1/responses", input="answer", stream=True)[-1]
    assert last["response"]["output"][0]["content"][0]["text"] == SCRIPTS["answer"]


def test_the_prefix_cache_can_be_reset(either):
    def cached():
        usage = either.post("/v1/responses", input=f"{LONG_TEXT} answer")["usage"]
        return usage["input_tokens_details"]["cached_tokens"]

    assert [bool(cached()) for _ in range(3)] == [False, True, True]
    assert either.post("/reset_prefix_cache") == {"success": True}
    assert not cached()
    with either.http.stream("POST", TEXT, json={"prompt": "a", **ENDLESS}):
        wait_until(lambda: either.metric("num_requests_running"))
        assert either.http.get("/load").json() == {"server_load": 1}
        assert either.post("/reset_prefix_cache") == {"success": False}
        assert either.post("/reset_prefix_cache?reset_running_requests=true") == {"success": True}


def test_each_engine_writes_a_profile(either, engines):
    assert "No profile" in either.post("/stop_profile", 400)["error"]["message"]
    assert either.http.post("/start_profile").status_code == 200
    assert "already" in either.post("/start_profile", 400)["error"]["message"]
    assert either.http.post("/stop_profile").status_code == 200
    assert len(list((either.log.parent / "traces").iterdir())) == engines


def test_truncation_keeps_the_end_and_the_tokenizers_first_token(server):
    def prompt_of(route, kept, **body):
        body = {"max_tokens": 5, "return_token_ids": True, "truncate_prompt_tokens": kept} | body
        reply = server.post(route, **body)
        return (reply if route == CHAT else reply["choices"][0])["prompt_token_ids"]

    assert prompt_of(TEXT, 2, prompt=[BOS, 5, 6, 7]) == [6, 7]
    assert prompt_of(TEXT, 9, prompt=[5, 6, 7]) == [5, 6, 7]
    long = "~" * 5 * CONTEXT + "the end"
    tokens = server.post("/tokenize", prompt=long)["tokens"]
    assert prompt_of(TEXT, 4, prompt=long) == [BOS, *tokens[-3:]]
    assert len(prompt_of(TEXT, -1, prompt=long)) == CONTEXT - 1
    messages = [{"role": "user", "content": long + " answer"}]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    assert prompt_of(CHAT, 6, messages=messages) == tokens[-6:]
    refusal = server.post(TEXT, 400, prompt="a", truncate_prompt_tokens=1, truncation_side="right")
    assert "truncation_side" in refusal["error"]["message"]
