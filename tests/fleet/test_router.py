"""Real servers behind our router, and behind vllm-router."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import pytest

from tests.support.engines import complete, greedy, start
from tests.support.native import CHECKOUT
from tests.support.servers import (
    SECRET,
    children_of,
    cutting_proxy,
    descendants,
    has_ended,
    listening,
    self_signed,
    serving,
    wait_until,
)
from vllm_rocm import EngineArgs, SamplingParams, checks
from vllm_rocm.entrypoints.server.fleet.launch import fleet, seeded_apart
from vllm_rocm.entrypoints.server.protocols.wire import MAX_BODY_BYTES
from vllm_rocm.platforms.visibility import CUDA, HIP, ROCR, narrowed

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SAMPLED = {"temperature": 1, "max_tokens": 24, "ignore_eos": True}
LONG = ['--hf-overrides={"max_position_embeddings": 100000}', "--num-gpu-blocks-override=20000"]
ENDLESS = {"prompt": "the", "max_tokens": 90000, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "Q" * 70}]
FOREIGN = ({"Origin": "https://else.example"}, {"Origin": "null"}, {"Host": "else.example"})


def totals(server, name):
    """For each replica."""
    found = {}
    for line in re.findall(rf"^vllm:{name}.*", server.http.get("/metrics").text, re.M):
        engine = "".join(re.findall(r'engine="(\d+)"', line))
        found[engine] = found.get(engine, 0) + float(line.split()[-1])
    return [found[engine] for engine in sorted(found)]


def text_of(server, prompt, settings):
    """The prompt ends the body, so a short one has no beginning to follow, and takes turns."""
    return server.post(TEXT, **settings, prompt=prompt)["choices"][0]["text"]


def check_that_nobody_else_gets_in(server, verify=True):
    family = [server.process.pid, *descendants(server.process.pid)]
    assert {address for pid in family for address in listening(pid)} == {"127.0.0.1"}
    replicas = re.findall(r"has its metrics at (\S+)/metrics", server.log.read_text())
    assert len(replicas) == len(children_of(server.process.pid))
    with httpx.Client(trust_env=False, verify=verify) as bare:
        for route in (TEXT, CHAT, "/tokenize", "/detokenize", "/add_worker", "/workers"):
            assert bare.post(server.url + route, json={"prompt": "a"}).status_code == 401
        for url in (server.url, *replicas):
            assert "vllm:prompt_tokens_total" in bare.get(f"{url}/metrics").text
            for headers in FOREIGN:
                assert bare.get(f"{url}/metrics", headers=headers).status_code == 403
    for route in ("/add_worker", "/remove_worker", "/workers", "/flush_cache", "/list_workers"):
        server.post(route, 404, url=server.url)
    for url in replicas:
        server.post(url + TEXT, 401, prompt="a")  # they do not even know the users' key


@pytest.mark.slow
def test_replicas_serve_as_one_server_does_under_a_key_and_tls(tiny, llm, tmp_path):
    tls, trust = self_signed(tmp_path)
    flags = ["-dp=2", "--api-key=key", *tls, *LONG]
    with (
        serving(tmp_path, tiny, *flags, "--shutdown-timeout=3", verify=trust) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        assert text_of(server, "a", SAMPLED) != text_of(server, "a", SAMPLED)
        assert totals(server, "request_success_total") == [1, 1]
        check_that_nobody_else_gets_in(server, trust)

        prompts = [letter * 70 for letter in "ABCDEFGHIJKLMNOP"]
        texts = list(pool.map(lambda prompt: text_of(server, prompt, GREEDY), prompts))
        assert texts == [complete(llm, prompt, greedy()).text for prompt in prompts]
        assert min(totals(server, "request_success_total")) > 1
        again = (server.post(TEXT, prompt=prompt + "?", **GREEDY) for prompt in prompts)
        assert {each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in again} == {64}

        assert server.post("/tokenize", prompt="a")["tokens"]
        assert server.http.get(f"/v1/models/{tiny}").json()["id"] == str(tiny)
        outside = server.http.get("/v1/models/..%2F..%2Fmetrics")
        assert outside.status_code == 404
        assert "'../../metrics' does not exist" in outside.text
        assert "128" in server.post(TEXT, 400, prompt="a", n=129, stream=True)["error"]["message"]
        large = server.http.post(TEXT, content=iter([b" " * MAX_BODY_BYTES, b"{}"]))
        assert large.status_code == 413
        named = server.http.get("/version", headers={"X-Request-Id": "trace-17"})
        assert named.headers["x-request-id"] == "trace-17"

        for streams in (True, False):
            body, address = json.dumps(ENDLESS | {"stream": streams}), httpx.URL(server.url)
            plain = socket.create_connection((address.host, address.port))
            with trust.wrap_socket(plain, server_hostname=address.host) as leaving:
                head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key"
                leaving.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
                wait_until(lambda: server.metric("num_requests_running"))
            wait_until(lambda: not server.metric("num_requests_running"))

        endless, family = (
            pool.submit(server.post, TEXT, stream=True, **ENDLESS),
            [server.process.pid],
        )
        wait_until(lambda: server.metric("num_requests_running"))
        family += descendants(server.process.pid)
        short = ENDLESS | {"max_tokens": 30, "stream": True}
        with server.http.stream("POST", TEXT, json=short) as response:
            for pid in family:  # as an init system does
                os.kill(pid, signal.SIGTERM)
            *_, last, _ = filter(None, response.iter_lines())
        assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length"
        assert "shut down" in endless.result()[-1]["error"]["message"]
        assert server.process.wait(60) == 0
        assert all(map(has_ended, family))
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_seeded_replicas_differ_but_repeat_and_all_end_when_one_dies(tiny, tmp_path):
    seeds = [each.seed for each in seeded_apart([EngineArgs(tiny, seed=7)] * 2)]
    anew = [complete(start(tiny, seed=each), "a", SamplingParams(**SAMPLED)).text for each in seeds]
    with (
        serving(tmp_path, tiny, "-dp=2", "--seed=7", *LONG) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert [text_of(server, "a", SAMPLED) for _ in seeds] == anew
        assert anew[0] != anew[1]

        family = descendants(server.process.pid)
        streams = [pool.submit(server.post, TEXT, stream=True, **ENDLESS) for _ in seeds]
        wait_until(lambda: totals(server, "num_requests_running") == [1, 1])
        os.kill(children_of(server.process.pid)[1], signal.SIGKILL)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert [each.result()[-1]["error"]["code"] for each in streams] == [503, 503]
        assert server.process.wait(60) == 1
        assert "error: Replica 1: It ended with signal 9" in server.log.read_text()
        wait_until(lambda: all(map(has_ended, family)))


def test_no_two_fleets_share_a_seed():
    fleets = [seeded_apart([EngineArgs("model", seed=seed)] * 8) for seed in range(-4, 4)]
    assert len({each.seed for engines in fleets for each in engines}) == 64


def test_a_replica_that_cannot_start_ends_the_fleet_with_its_reason(tiny):
    before, refuse = descendants(os.getpid()), partial(checks.integer, "The start")
    with pytest.raises(RuntimeError, match="Replica 0: The start must be"):
        fleet([EngineArgs(tiny)], refuse).__enter__()
    assert descendants(os.getpid()).keys() <= before.keys()


@pytest.mark.slow
def test_the_example_gives_one_servers_tokens_from_pulled_kv_and_lets_nobody_else_in(
    tiny, llm, tmp_path, monkeypatch
):
    monkeypatch.chdir(CHECKOUT)
    command = ["examples.prefill_and_decode"]
    with serving(tmp_path, tiny, "--api-key=key", command=command) as server:
        family = descendants(server.process.pid)
        for letter in "ABCD":
            assert text_of(server, letter * 70, GREEDY) == complete(llm, letter * 70, greedy()).text
        chunks = server.post(CHAT, messages=MESSAGES, stream=True, **GREEDY)
        expected = llm.chat(MESSAGES, greedy(), use_tqdm=False)[0].outputs[0].text
        assert (
            "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == expected
        )
        assert totals(server, 'kv_transfer_pulls_total.*"received"') == [0, 0, 5]
        assert totals(server, 'kv_transfer_offers_total.*"sent"') == [3, 2, 0]
        assert totals(server, "prompt_tokens_computed_total")[2] <= 5 * 16
        assert totals(server, "kv_transfer_held_bytes") == [0, 0, 0]
        assert "prompt" in server.post(TEXT, 400)["error"]["message"]
        check_that_nobody_else_gets_in(server)
    wait_until(lambda: all(map(has_ended, family)))  # though the router was killed


@contextmanager
def vllm_router(*flags):
    """It takes no port 0."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, metrics = one.getsockname()[1], two.getsockname()[1]
    own = f"--port {port} --prometheus-port {metrics} --worker-startup-check-interval 1"
    process = subprocess.Popen(
        [sys.executable, "-m", "vllm_router.launch_router", *own.split(), *flags]
    )

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as http:
            wait_until(is_up)
            yield http
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_servers_started_by_hand_sample_apart_and_work_behind_vllm_router(
    tiny, llm, tmp_path, monkeypatch
):
    pytest.importorskip("vllm_router")
    monkeypatch.setenv("VLLM_ROCM_KV_TRANSFER_SECRET", SECRET)
    (tmp_path / "decode").mkdir()
    role = '--kv-transfer-config={"kv_role": "kv_producer", "kv_port": 0}'
    with serving(tmp_path, tiny, role) as prefill:
        peers = {"peers": re.findall(r"Offering KV on (\S+)", prefill.log.read_text())}
        role = json.dumps({"kv_role": "kv_consumer", "kv_connector_extra_config": peers})
        with serving(tmp_path / "decode", tiny, "--kv-transfer-config", role) as decode:
            # The second start of a server does not repeat the first.
            assert text_of(prefill, "a", SAMPLED) != text_of(decode, "a", SAMPLED)
            apart = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
            for flags in (
                apart,
                ["--policy=cache_aware", "--worker-urls", prefill.url, decode.url],
            ):
                with vllm_router(*flags) as http:
                    body = {"prompt": "R" * 70, **GREEDY}
                    answer = http.post(TEXT, json=body, headers={"Host": "llm.example"}).json()
                assert answer["choices"][0]["text"] == complete(llm, "R" * 70, greedy()).text
            assert totals(decode, 'kv_transfer_pulls_total.*"received"') == [1]


@pytest.mark.slow
def test_killing_the_prefill_server_in_a_transfer_loses_no_request(
    tiny, llm, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_ROCM_KV_TRANSFER_SECRET", SECRET)
    role, prompts = (
        '--kv-transfer-config={"kv_role": "kv_producer", "kv_port": 0}',
        ["A" * 99, "B" * 99],
    )
    (tmp_path / "decode").mkdir()
    with serving(tmp_path, tiny, role) as source:
        asked = {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1}
        offers = [source.post(TEXT, prompt=each, **asked)["kv_transfer_params"] for each in prompts]

        def kill():
            os.kill(source.engine_pid, signal.SIGKILL)
            wait_until(lambda: has_ended(source.engine_pid))

        with cutting_proxy(port := offers[0]["remote_port"], 9000, kill) as relay:
            offers[0]["remote_port"] = relay
            peers = {"peers": [f"127.0.0.1:{each}" for each in (port, relay)]}
            role = json.dumps({"kv_role": "kv_consumer", "kv_connector_extra_config": peers})
            drafts = '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}'
            with serving(tmp_path / "decode", tiny, "--kv-transfer-config", role, drafts) as server:
                for prompt, offer in zip(prompts, offers, strict=True):
                    answer = server.post(TEXT, prompt=prompt, kv_transfer_params=offer, **GREEDY)
                    assert answer["choices"][0]["text"] == complete(llm, prompt, greedy()).text
                assert has_ended(source.engine_pid)
                assert totals(server, 'kv_transfer_pulls_total.*"failed"') == [2]
                assert (
                    server.metric("kv_cache_usage_perc")
                    == server.metric("kv_transfer_held_bytes")
                    == 0
                )

                before = server.metric("spec_decode_num_accepted_tokens_total")
                usage = {"stream": True, "stream_options": {"include_usage": True}}
                *_, last = server.post(TEXT, prompt=[5] * 9, allowed_token_ids=[5], **usage)
                accepted = last["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]
                assert (
                    server.metric("spec_decode_num_accepted_tokens_total") - before == accepted > 8
                )


@pytest.mark.parametrize(
    ("given", "rocm", "changes"),
    [
        ({ROCR: "4,5,6,7"}, True, {HIP: "2,3", CUDA: None}),
        ({CUDA: "7,5,3,1"}, True, {HIP: "3,1", CUDA: None}),
        ({HIP: "0,1,2,3", CUDA: "7,5,3,1"}, False, {CUDA: "3,1"}),
    ],
)
def test_a_replica_sees_only_its_own_gpus(given, rocm, changes):
    assert narrowed(given, [2, 3], rocm=rocm) == changes
