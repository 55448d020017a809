"""`bench serve` against a tiny model's server, and against a stand-in that fails."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.servers import serving, strict_json
from vllm_rocm.entrypoints.cli.bench_client import Timing
from vllm_rocm.entrypoints.cli.bench_figures import summarize
from vllm_rocm.entrypoints.cli.main import main

pytestmark = pytest.mark.xdist_group("bench-serve")


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    with serving(tmp_path_factory.mktemp("log"), tiny, "--api-key=key") as running:
        yield running


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(url, flags, status=0):
        words = f"bench serve --base-url {url} --api-key key --num-prompts 4 {flags}".split()
        assert main(words) == status
        return {
            str(path.relative_to(tmp_path)): strict_json(path.read_text())
            for path in tmp_path.rglob("*.json")
        }

    return run


def test_completions_give_the_figures_that_were_asked_for(server, bench, capsys):
    flags = "--input-len 9 --output-len 5 --vocab-size 384 --request-rate 50 --max-concurrency 3"
    flags += " --percentile-metrics ttft --metric-percentiles 99.9 --goodput e2el:1e9 ttft:1e9"
    results = bench(f"{server.url}/v1", f"{flags} --output-json out.json")["out.json"]
    assert (results["total_input_tokens"], results["total_output_tokens"]) == (36, 20)
    assert 0 < results["p50_ttft_ms"] <= results["p99.9_ttft_ms"] <= results["p99.9_e2el_ms"]
    assert results["request_goodput"] == results["request_throughput"]
    assert (results["format_version"], results["max_concurrency"]) == (1, 3)
    printed = capsys.readouterr().out
    assert ("p99.9" in printed, "Whole request" in printed) == (True, False)


def test_chats_have_the_length_asked_for_and_warm_ups_leave_no_prefix(server, bench):
    empty = server.post("/tokenize", messages=[{"role": "user", "content": ""}])["count"]
    done, hits = map(server.metric, ("request_success_total", "prefix_cache_hits_total"))
    flags = "--backend openai-chat --input-len 100 --output-len 3 --num-warmups 2 --temperature 0"
    ((name, results),) = bench(server.url, f"{flags} --save-result --result-dir a/b").items()
    assert name.startswith("a/b/openai-chat-infqps-tiny")
    assert results["total_input_tokens"] / 4 - empty == pytest.approx(100, abs=4)
    assert (results["total_output_tokens"], results["request_rate"]) == (12, "inf")
    assert server.metric("request_success_total") == done + 6
    assert server.metric("prefix_cache_hits_total") == hits


@pytest.mark.parametrize("backend", ["vllm", "openai-chat"])
def test_sharegpt_sets_the_lengths(server, bench, tmp_path, tiny, backend):
    turns = [{"value": "the quick brown fox jumps"}, {"value": "x" * 6}]
    (tmp_path / "talks").write_text(json.dumps([{"conversations": turns}] * 4))
    flags = f"--backend {backend} --dataset-name sharegpt --dataset-path talks --tokenizer {tiny}"
    results = bench(server.url, f"{flags} --ignore-eos --result-filename r.json")["r.json"]
    assert results["total_output_tokens"] == 4 * 7  # with BOS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-len 9 --output-len 9 --request-rate 0.001", "first request: HTTP 400"),
        ("--model other --request-rate 0.001", "first request: HTTP 404"),
        ("--model other --num-warmups 1", "first request: HTTP 404"),
        ("--input-len 100000", "needs 100128 tokens"),
        ("--api-key wrong", "did not list its models"),
        ("--endpoint /v1/chat/completions", "does not fit --backend openai"),
        ("--backend openai-chat --endpoint /v1/completions", "does not fit"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-name random --dataset-path x", "takes no --dataset-path"),
        ("--tokenizer .", "name one with --tokenizer"),
        ("--input-len 9 --output-len 9 --result-filename .", "Is a directory"),
        ("--extra-body []", "a JSON object"),
    ],
)
def test_a_run_that_cannot_work_ends_at_once(server, bench, capsys, flags, message):
    assert bench(server.url, flags, status=1) == {}
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    ["--goodput=itl:5", "--goodput=ttft:x", "--metric-percentiles=101", "--percentile-metrics=x"],
)
def test_a_bad_choice_of_figures_is_refused(server, bench, capsys, flag):
    with pytest.raises(SystemExit):
        bench(server.url, flag)
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_failures_are_named_and_left_out(bench, capsys):
    token, end = {"choices": [{"text": "a"}]}, {"choices": [{"finish_reason": "length"}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    streams = [[token, end, usage], [token], [token, {"error": "it broke"}], [token, usage]]

    class StandIn(BaseHTTPRequestHandler):
        def reply(self, text):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply('{"data": [{"id": "m"}]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in streams.pop()))

    with HTTPServer(("127.0.0.1", 0), StandIn) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{stand_in.server_port}"
        (results,) = bench(url, "--save-result", status=1).values()
        stand_in.shutdown()
    assert (results["completed"], results["failed"], results["total_output_tokens"]) == (1, 3, 2)
    assert results["error_counts"] == {"The stream ended early": 2, "it broke": 1}
    assert "1 failed: it broke" in capsys.readouterr().out


def test_the_figures_of_known_timings():
    timings = [
        Timing(0, 0, [1, 1.5, 2], input_len=5, output_len=5),
        Timing(0, 1, [4], input_len=5, output_len=1),
        Timing(0, 0, [0.1, 0.2], error="cut"),
    ]
    expected = {
        "duration": 4,
        "output_throughput": 1.5,
        "request_goodput": 0.25,  # one token has no time per token, and so keeps any limit
        "mean_ttft_ms": 2000,
        "std_ttft_ms": 1000,
        "p25_ttft_ms": 1500,
        "mean_tpot_ms": 250,
        "median_itl_ms": 500,
        "mean_e2el_including_client_queue_ms": 3000,
        "max_output_tokens_per_s": 10 / 3,
        "max_concurrent_requests": 2,
    }
    results = summarize(timings, [25], {"tpot": 100, "ttft": 3000})
    assert {key: results[key] for key in expected} == pytest.approx(expected)
