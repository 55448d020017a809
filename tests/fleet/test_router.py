"""Real servers behind the real vllm-router."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.engines import complete, greedy
from tests.support.native import CHECKOUT
from tests.support.servers import (
    SECRET,
    SMALL,
    cutting_proxy,
    descendants,
    has_ended,
    listening,
    serving,
    wait_until,
)
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.platforms.visibility import CUDA, HIP, ROCR, narrowed

pytest.importorskip("vllm_router")
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@contextmanager
def fleet(folder, *words):
    """The process, a client of the router, and the servers' URLs."""
    log = folder / "fleet.log"
    with log.open("w") as output:
        command = [sys.executable, *words, "--port=0", *SMALL]
        process = subprocess.Popen(command, stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"The router listens on (\S+)", log.read_text())

    try:
        with httpx.Client(
            base_url=wait_until(address, 300)[1], timeout=120, trust_env=False
        ) as http:
            yield process, http, re.findall(r"Listening on (\S+)", log.read_text())
    finally:
        family = descendants(process.pid)
        process.kill()
        process.wait()
    wait_until(lambda: all(map(has_ended, family)))


def totals(http, urls, name):
    pages = (http.get(f"{url}/metrics").text for url in urls)
    return sorted(sum(map(float, re.findall(rf"^vllm:{name}.* (\S+)$", p, re.M))) for p in pages)


def test_the_example_gives_one_servers_tokens_and_decodes_from_pulled_kv(tiny, llm, tmp_path):
    with fleet(tmp_path, CHECKOUT / "examples/prefill_and_decode.py", tiny) as (_, http, urls):
        for letter in "ABCD":
            prompt = letter * 70
            answer = http.post(TEXT, json={"prompt": prompt, **GREEDY}).json()
            assert answer["choices"][0]["text"] == complete(llm, prompt, greedy()).text
        # The router reports the prefill server's cached tokens, so the decode server is asked.
        decode = next(u for u in urls if totals(http, [u], "kv_transfer_pulls_total") == [4])
        assert totals(http, [decode], "prompt_tokens_total") == [4 * 71]
        assert totals(http, [decode], "prompt_tokens_computed_total") == [4 * 7]
        messages = [{"role": "user", "content": "Q" * 70}]
        lines = http.post(CHAT, json={"messages": messages, "stream": True, **GREEDY}).text
        deltas = [
            json.loads(each)["choices"][0]["delta"] for each in re.findall("data: ({.*)", lines)
        ]
        expected = llm.chat(messages, greedy(), use_tqdm=False)[0].outputs[0].text
        assert "".join(each.get("content", "") for each in deltas) == expected
        assert totals(http, urls, 'kv_transfer_pulls_total.*"received"') == [0, 0, 5]
        assert sum(totals(http, urls, 'kv_transfer_offers_total.*"sent"')) == 5
        assert totals(http, urls, "kv_transfer_held_bytes") == [0, 0, 0]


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
                assert totals(server.http, [server.url], 'kv_transfer_pulls_total.*"failed"') == [2]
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


def test_replicas_share_the_load_keep_prefixes_together_and_end_on_sigterm(tiny, llm, tmp_path):
    command = ["-m", "vllm_rocm", "serve", tiny, "-dp", "2", "--api-key=key"]
    with fleet(tmp_path, *command) as (process, http, urls), ThreadPoolExecutor(16) as pool:
        assert http.post(TEXT, json={"prompt": "a"}).status_code == 401
        http.headers["Authorization"] = "Bearer key"
        family = descendants(process.pid)
        assert {address for pid in family for address in listening(pid)} == {"127.0.0.1"}

        def ask(prompt):
            return http.post(TEXT, json={"prompt": prompt, **GREEDY}).json()

        prompts = [letter * 70 for letter in "ABCDEFGHIJKLMNOP"]
        texts = [answer["choices"][0]["text"] for answer in pool.map(ask, prompts)]
        assert texts == [complete(llm, prompt, greedy()).text for prompt in prompts]
        assert min(totals(http, urls, "request_success_total")) > 0
        again = (ask(prompt + "?")["usage"]["prompt_tokens_details"] for prompt in prompts)
        assert {each["cached_tokens"] for each in again} == {64}
        process.terminate()
        assert process.wait(60) == 0
        assert all(map(has_ended, family))


def test_a_key_is_refused_where_the_router_would_leave_routes_open(tiny, capsys):
    assert main(["serve", str(tiny), "-dp", "2", "--api-key=key", "--host=0.0.0.0"]) == 1
    assert "No key guards the router's own routes" in capsys.readouterr().err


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
