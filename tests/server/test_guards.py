"""Bad requests, limits, the key and disconnects, on a tiny model."""

import json
import math
import socket
from pathlib import Path

import httpx
import pytest

from tests.support.servers import listening, serving, strict_json, wait_until
from tests.support.tiny_models import edit_json, write_model
from vllm_rocm import envs
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.server.protocols.scores import finite
from vllm_rocm.entrypoints.server.protocols.wire import MAX_BODY_BYTES

pytestmark = pytest.mark.xdist_group("tiny-server")

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "the", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    edit_json(folder / "config.json", max_position_embeddings=8192)
    flags = ["--api-key", "other", "key", "--max-queued-sequences=200", "--response-role=robot"]
    flags.append('--allowed-origins=["https://app.example"]')
    # oneDNN keeps code for its last thousand shapes, 300 MB, which would hide a leak in the soak.
    with envs.changed({"VLLM_ROCM_ONEDNN_LINEAR": "0"}), serving(folder, folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def is_idle(server):
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(map(server.metric, names))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        *((TEXT, {"prompt": empty}, "empty") for empty in ([], [[]])),
        (TEXT, {}, "prompt"),
        (TEXT, {"prompt": [5, 384]}, "prompt_token_ids"),
        (TEXT, {"prompt": ["a", [-1]], "stream": True}, "prompt_token_ids"),
        (TEXT, {"prompt": ["a", 7]}, "prompt"),
        (TEXT, {"prompt": "\ud800"}, "surrogate"),
        (TEXT, {"prompt": [5] * 8192, "stream": True}, "is 8192 tokens, but the prompt has 8192"),
        (TEXT, {"prompt": [5] * 8190, "max_tokens": 3}, "output needs 3"),
        (TEXT, {"prompt": "a" * 10**6}, "1000000 characters"),
        (TEXT, {"prompt": ["a"] * 2049}, "limit is 2048"),
        (TEXT, {"prompt": ["a"] * 2, "n": 101}, "limit is 200"),
        *(
            (TEXT, {"prompt": "a", name: value}, name)
            for name, value in [
                *[("n", 129), ("max_tokens", 0), ("max_tokens", "9"), ("temperature", math.nan)],
                *[("seed", 2**64), ("logprobs", 21), ("logit_bias", {"384": 1}), ("stream", "yes")],
                *[("stop", [1]), ("stream_options", 5), ("response_format", {"type": "xml"})],
                *[
                    ("suffix", "b"),
                    ("priority", 0.5),
                    ("cache_salt", 5),
                    ("truncate_prompt_tokens", 0),
                    ("truncate_prompt_tokens", 8193),
                    ("prompt_embeds", "AAAA"),
                    ("repetition_detection", {"max_pattern_size": 4, "min_count": 3}),
                    ("watermarking", True),
                    ("return_weight_versions", True),
                    ("request_id", "a" * 257),
                ],
            ]
        ),
        (TEXT, {"prompt": "a", "guided_regex": "(", "stream": True}, "unclosed"),
        (TEXT, {"prompt": "a", "use_beam_search": True, "stop": "b"}, "stop strings"),
        (CHAT, {"messages": []}, "empty"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, "cannot set chat_template"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{}"}}, "cannot set"),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, "--tool-call-parser"),
        (CHAT, {"messages": HELLO, "tool_choice": {"function": {"name": "f"}}}, "not among"),
        (CHAT, {"messages": HELLO, "tools": [5]}, "A tool"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "cannot set"),
        ("/detokenize", {"tokens": [384]}, "A token"),
        ("/detokenize", {"tokens": [5] * 200_000}, "limit is 131072"),
        ("/tokenize", {"prompt": "~" * 600_000}, "is 131072 tokens, but the prompt has at least"),
        (TEXT, {"prompt": "~" * 500_000}, "is 8192 tokens, but the prompt has at least 32736"),
        (CHAT, {"messages": HELLO * 8193}, "8193 messages"),
        (TEXT, {"prompt": [[5] * 8000] * 132}, "1048576 tokens in all"),
        (TEXT, {"prompt": ["a" * 30_000] * 140}, "4194304 characters in all"),
        (TEXT, {"prompt": "a", "unknown": [[]] * 2**18}, "262144 opening brackets"),
        (TEXT, {"prompt": "a", "unknown": [0] * 1_200_001}, "more than 1200000 commas"),
        (TEXT, {"prompt": "a", "bad_words": ["b" * 3000]}, "2048 characters"),
        (TEXT, {"prompt": "a", "bad_words": ["b" * 2000] * 66}, "limit is 131072"),
        (TEXT, {"prompt": "a", "bad_words": [f"{i:0100}" for i in range(200)]}, "limit is 32768"),
        (TEXT, {"prompt": ["a"] * 100, "stop": "s" * 10**6}, "stop has 1000000 characters"),
        (TEXT, {"prompt": "a", "cache_salt": "s" * 1025}, "1024 characters or less"),
        (TEXT, {"prompt": "a", "stop_token_ids": [1] * (2**19 + 1)}, "limit is 524288"),
        (TEXT, {"prompt": "a", "guided_regex": "a?" * 60_000}, "limit is 2048"),
        (TEXT, {"prompt": "a", "structured_outputs": {"self": 1}}, "Unknown option self"),
        (TEXT, {"prompt": "a", "guided_decoding": {"regex": "("}}, "unclosed"),
        (CHAT, {"messages": HELLO, "echo": True}, "echo"),
        (CHAT, {"messages": HELLO, "functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": HELLO, "prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_a_400_in_the_standard_form(server, route, body, message):
    error = server.post(route, 400, **body)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert message in error["message"]
    wait_until(lambda: is_idle(server))


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[1]", 400),
        ('{"prompt": "caf\u00e9"}'.encode("latin-1"), 400),
        (b'{"prompt": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}", 400),
        (b'{"x": ' + b"[" * 10**6, 400),
        (b'\xef\xbb\xbf{"prompt": "a"}', 200),
        (iter([b" " * MAX_BODY_BYTES, b"{}"]), 413),
    ],
    ids=["empty", "list", "latin-1", "nested", "very-nested", "bom", "large"],
)
def test_a_body_is_read_within_limits(server, content, status):
    response = server.http.post(TEXT, content=content)
    assert response.status_code == status
    assert ("error" in strict_json(response.content.decode())) == (status != 200)


def test_loose_spellings_are_taken(server):
    answer = server.post(TEXT, prompt="a", max_tokens=3.0, logprobs=False, ignore_eos=True)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["logprobs"]) == (3, None)


def test_offsets_point_into_the_text_though_a_first_token_was_added(server):
    prompt = "the quick fox"
    (choice,) = server.post(TEXT, prompt=prompt, echo=True, max_tokens=0, logprobs=0)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert tokens[0] not in prompt
    assert [prompt[a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)] == [
        "",
        *tokens[1:],
    ]


def test_chat_adds_special_tokens_only_when_asked(server):
    plain = server.post("/tokenize", messages=HELLO)["tokens"]
    assert server.post("/tokenize", messages=HELLO, add_special_tokens=True)["tokens"][1:] == plain


def test_a_required_tool_may_refer_to_its_own_parts(server):
    schema = {
        "$id": "urn:example:paint",
        "properties": {"with": {"$ref": "#/$defs/colour"}},
        "required": ["with"],
        "additionalProperties": False,
        "$defs": {"colour": {"const": "red"}},
    }
    tools = [{"function": {"name": "paint", "parameters": schema}}]
    (choice,) = server.post(
        CHAT, messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False
    )["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "with": "red"
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-cert-reqs=2", "need --ssl-certfile"),
        ("--chat-template={%if%}", "chat_template, line 1"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(flags, message, capsys):
    assert main(["serve", "/absent", "--max-log-len=9", "--disable-fastapi-docs", flags]) == 1
    assert message in capsys.readouterr().err


def test_minus_infinity_is_sent_as_a_number():
    assert [finite(x) for x in (-math.inf, math.nan, -1.5)] == [-9999.0, -9999.0, -1.5]


def test_the_key_guards_every_route_but_health_and_metrics(server):
    with httpx.Client(base_url=server.url, trust_env=False) as bare:
        assert [bare.get(route).status_code for route in ("/health", "/metrics")] == [200, 200]
        for route in (TEXT, CHAT, "/v1/models", "/tokenize", "/detokenize", "/version", "/absent"):
            for key in (b"", b"Bearer", b"Bearer ke", b"Basic key", b"Bearer \xe9"):
                assert bare.post(route, headers={"Authorization": key}).status_code == 401
        assert bare.get("/version", headers={"Authorization": "bearer other"}).json()["version"]
        for origin, status in (("https://app.example", 200), ("https://else.example", 403)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert bare.options(CHAT, headers=asking).status_code == status
    assert server.http.get("/absent").json()["error"]["code"] == 404


def test_a_request_id_comes_back_unless_it_is_odd(server):
    def returned(given):
        return server.http.get("/health", headers={"X-Request-Id": given}).headers["x-request-id"]

    assert returned("trace-17") == "trace-17"
    assert returned("<b> x").isalnum()


def test_chat_without_a_limit_fills_the_context_under_the_servers_role(server):
    long = [{"role": "user", "content": "~" * 8160}]
    answer = server.post(CHAT, messages=long, ignore_eos=True)
    (choice,) = answer["choices"]
    assert (choice["finish_reason"], choice["message"]["role"]) == ("length", "robot")
    assert answer["usage"]["total_tokens"] == 8192


def send_and_never_read(server, **body):
    data, address = json.dumps(body).encode(), httpx.URL(server.url)
    connection = socket.create_connection((address.host, address.port))
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"
    head += f"Content-Length: {len(data)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + data)
    return connection


@pytest.mark.parametrize("options", [{"stream": True}, {"n": 3}, {"n": 3, "use_beam_search": True}])
def test_a_client_that_leaves_frees_its_blocks(server, options):
    aborted = server.metric("request_success_total")
    with send_and_never_read(server, **ENDLESS, **options):
        wait_until(lambda: server.metric("num_requests_running"))
        made = server.metric("generation_tokens_total")
    wait_until(lambda: is_idle(server))
    assert server.metric("request_success_total") == aborted + options.get("n", 1)
    assert server.metric("generation_tokens_total") - made < 2000


def test_a_full_queue_gives_429_and_a_queued_request_can_leave(server):
    with send_and_never_read(server, **ENDLESS, n=128):
        wait_until(lambda: server.metric("num_requests_running"))
        with send_and_never_read(server, **ENDLESS, n=72):
            wait_until(lambda: server.metric("num_requests_waiting"))
            assert server.post(TEXT, 429, prompt="a")["error"]["type"] == "rate_limit_error"
        wait_until(lambda: not server.metric("num_requests_waiting"))
    wait_until(lambda: is_idle(server))
    assert server.post(TEXT, prompt="a")["choices"]


def test_a_reader_that_stalls_holds_up_no_other_stream(server):
    before = server.metric("generation_tokens_total")
    with send_and_never_read(
        server, **ENDLESS | {"max_tokens": 500}, n=16, logprobs=20, stream=True
    ):
        wait_until(lambda: server.metric("generation_tokens_total") == before + 8000)
        assert server.post(TEXT, prompt="a", stream=True)[-1]["choices"][0]["finish_reason"]


def test_a_finished_stream_that_nobody_reads_takes_no_place_in_the_queue(server):
    done = server.metric("request_success_total")
    unread = {"prompt": [5] * 500, "echo": True, "logprobs": 20, "stream": True}  # 30 MB
    with send_and_never_read(server, **unread, n=128, max_tokens=1):
        wait_until(lambda: server.metric("request_success_total") == done + 128)
        assert len(server.post(TEXT, prompt="a", n=128, max_tokens=1)["choices"]) == 128


def test_an_idle_server_sleeps_and_its_engine_has_no_address(server):
    def wakeups():
        statuses = Path(f"/proc/{server.engine_pid}/task/{server.engine_pid}/status").read_text()
        return [
            line for line in statuses.splitlines() if "ctxt_switches" in line or "State" in line
        ]

    wait_until(lambda: is_idle(server) and "sleeping" in wakeups()[0])
    before = wait_until(lambda: (first := wakeups()) == wakeups() and first)
    for _ in range(30):
        server.http.get("/health")
    assert wakeups() == before
    assert not listening(server.engine_pid)


def test_metrics_parse_under_vllms_names(server):
    from prometheus_client.parser import text_string_to_metric_families

    server.post(TEXT, prompt="a")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["vllm:time_to_first_token_seconds_count"].value > 0
    assert samples["vllm:prompt_tokens_total"].labels.keys() == {"model_name"}


def test_a_soak_leaves_no_block_and_no_server_error(server):
    from benchmarks.soak import soak

    report = soak(
        server.url, "key", requests=2000, clients=64, pids=[server.process.pid, server.engine_pid]
    )
    assert report["statuses"].keys() == {"200", "400", "left"}
    assert report["statuses"]["400"] == report["statuses"]["left"] == 200
    assert report["kv_cache_usage"] == 0
    assert report["megabytes_at_the_end"] - report["megabytes_halfway"] < 30


def test_optional_routes_name_the_setting_that_opens_them(server):
    assert "--enable-tokenizer-info-endpoint" in server.http.get("/tokenizer_info").text
    assert "VLLM_SERVER_DEV_MODE" in server.post("/reset_prefix_cache", 404)["error"]["message"]
    for route in ("/start_profile", "/stop_profile"):
        assert "VLLM_TORCH_PROFILER_DIR" in server.post(route, 404)["error"]["message"]
