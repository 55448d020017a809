"""How servers and their engines start and end."""

import asyncio
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from tests.support.engines import complete, greedy
from tests.support.servers import has_ended, self_signed, serving, wait_until
from vllm_rocm import AsyncEngineArgs, AsyncLLMEngine, envs
from vllm_rocm.distributed.channel import encoded
from vllm_rocm.engine.async_llm_engine import EngineDeadError
from vllm_rocm.engine.order import Order
from vllm_rocm.engine.process import EngineLoop
from vllm_rocm.engine.text_engine import PreparedRequest
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.executor import child
from vllm_rocm.sampling_params import RequestOutputKind

TEXT = "/v1/completions"
LONG = ['--hf-overrides={"max_position_embeddings": 100000}', "--num-gpu-blocks-override=20000"]
ORDER = encoded(Order([{"prompt_token_ids": [1]}], greedy(), 0, 0))
ENDLESS = {"prompt": "the", "max_tokens": 90000, "ignore_eos": True}


def test_when_the_engine_dies_requests_fail_health_fails_and_the_server_exits(tiny, tmp_path):
    older = ["vllm_rocm.entrypoints.openai.api_server"]
    with serving(tmp_path, tiny, *LONG, command=older) as server, ThreadPoolExecutor() as pool:
        streamed = pool.submit(server.post, TEXT, stream=True, **ENDLESS)
        plain = pool.submit(server.post, TEXT, 503, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        os.kill(server.engine_pid, signal.SIGKILL)
        assert streamed.result()[-1]["error"] == plain.result()["error"]
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1


def test_sigterm_lets_requests_end_within_the_timeout(tiny, tmp_path):
    with (
        serving(tmp_path, tiny, *LONG, "--shutdown-timeout=5") as server,
        ThreadPoolExecutor() as pool,
    ):
        endless = pool.submit(server.post, TEXT, stream=True, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running"))
        short = {**ENDLESS, "max_tokens": 100, "stream": True}
        with server.http.stream("POST", TEXT, json=short) as response:
            for pid in (server.process.pid, server.engine_pid):  # as an init system does
                os.kill(pid, signal.SIGTERM)
            *_, last, _ = filter(None, response.iter_lines())
        assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length"
        assert "shut down" in endless.result()[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert has_ended(server.engine_pid)


def test_tls_serves_and_no_process_outlives_a_killed_parent(tiny, tmp_path):
    tls, trust = self_signed(tmp_path)
    with serving(tmp_path, tiny, *tls, verify=trust) as server:
        assert server.url.startswith("https://127.0.0.1:")
        assert server.post(TEXT, prompt="a")["choices"]
        server.process.kill()
        wait_until(lambda: has_ended(server.engine_pid))


def test_what_can_fail_at_once_does_so_before_a_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (f"--port={taken.getsockname()[1]}", "Cannot listen"),
            ("--ssl-certfile=absent", "did not load"),
            ("--api-key=", "must not be empty"),
        ):
            assert main(["serve", "/absent", flags]) == 1
            assert message in capsys.readouterr().err
    assert envs.given({"VLLM_API_KEY": "secret"}) == {}


class Unreadable:
    """Like an instance of a class that only the caller's main module has."""

    def __reduce__(self):
        return int, ("fails in the engine",)


def test_the_async_engine_generates_aborts_and_shuts_down(tiny, llm):
    overrides = {"max_position_embeddings": 100000}
    args = AsyncEngineArgs(
        tiny, dtype="float32", num_gpu_blocks_override=6000, hf_overrides=overrides
    )
    engine, expected = (
        AsyncLLMEngine.from_engine_args(args),
        complete(llm, "the", greedy(9, logprobs=1)),
    )
    assert engine._client.max_model_len == 6000 * 16  # the server advertises what the cache holds

    async def all_of(outputs):
        return [output async for output in outputs]

    async def use():
        whole, deltas = await asyncio.gather(
            all_of(engine.generate("the", greedy(9, logprobs=1), "a")),
            all_of(engine.generate("the", greedy(9, output_kind=RequestOutputKind.DELTA), "b")),
        )
        last = whole[-1].outputs[0]
        assert (whole[-1].prompt, last.token_ids, len(last.logprobs)) == (
            "the",
            expected.token_ids,
            9,
        )
        assert "".join(output.outputs[0].text for output in deltas) == last.text == expected.text
        assert [[*each] for each in last.logprobs] == [[*each] for each in expected.logprobs]
        scored = greedy(2, prompt_logprobs=20)
        *_, output = await all_of(engine.generate([5] * 250, scored, "a"))
        (offline,) = llm.generate([5] * 250, scored)
        assert output.prompt_logprobs[0] is None
        assert [p[5].decoded_token for p in output.prompt_logprobs[1:]] == [
            p[5].decoded_token for p in offline.prompt_logprobs[1:]
        ]
        # With the engine stopped, this message cannot be sent. The loop must go on all the same.
        engine._client._process.send_signal(signal.SIGSTOP)
        large = asyncio.ensure_future(all_of(engine.generate([300] * 10**6, greedy(), "a")))
        while not engine._client._names:
            await asyncio.sleep(0.01)
        engine._client._process.send_signal(signal.SIGCONT)
        with pytest.raises(ValueError, match="1000000 tokens"):
            await large
        with pytest.raises(ValueError, match="prompt_token_ids"):
            await all_of(engine.generate([999], greedy(), "a"))
        with pytest.raises(ValueError, match="cannot be sent"):
            await all_of(engine.generate({"prompt": "a", "cache_salt": lambda: 1}, greedy(), "a"))
        with pytest.raises(ValueError, match="invalid literal"):
            await all_of(engine.generate([Unreadable()], greedy(), "a"))
        endless = engine.generate("the", greedy(90000), "a")
        await anext(endless)
        with pytest.raises(ValueError, match="already in use"):
            await all_of(engine.generate("the", greedy(), "a"))
        await engine.abort("a")
        assert (await all_of(endless))[-1].outputs[0].finish_reason == "abort"
        at_once = asyncio.ensure_future(all_of(engine.generate([5], greedy(90000), "a")))
        await asyncio.sleep(0)
        await engine.abort("a")
        assert (await at_once)[-1].outputs[0].finish_reason == "abort"
        assert await engine.reset_prefix_cache()
        endless = engine.generate("the", greedy(90000), "a")
        await anext(endless)
        engine.shutdown()
        with pytest.raises(EngineDeadError):
            await all_of(endless)

    asyncio.run(use())
    assert engine.errored


@pytest.mark.parametrize(
    ("accumulated", "between_polls", "taken_at"), [(1, 1, [2, 3]), (2, 100, [3, 3]), (9, 5, [5, 5])]
)
def test_a_busy_engine_takes_requests_in_as_the_flags_say(accumulated, between_polls, taken_at):
    flags = {
        "VLLM_SYNC_SERVER_ACCUM_REQUESTS": str(accumulated),
        "VLLM_SYNC_SERVER_ENGINE_STEPS_BETWEEN_POLLS": str(between_polls),
    }
    inbox, steps, taken = SimpleQueue(), [], []

    def step():
        steps.append(1)
        if len(steps) in (2, 3):
            inbox.put(("add", [str(len(steps))], ORDER, False))
        return [] if len(steps) < 8 else 1 / 0

    engine = SimpleNamespace(
        config=SimpleNamespace(env=envs.read(flags)),
        builder=SimpleNamespace(settings=lambda *_, **__: None),
        prepare=lambda name, *_: PreparedRequest(
            SimpleNamespace(request_id=name), None, None, None, []
        ),
        submit=lambda *_: taken.append(len(steps)),
        has_unfinished_requests=lambda: bool(taken),
        step=step,
        exchange=None,
        control=SimpleNamespace(refusal=lambda: None, can_step=lambda: True),
    )
    inbox.put(("add", ["first"], ORDER, False))
    with pytest.raises(ZeroDivisionError):
        EngineLoop(engine, SimpleNamespace(send=lambda *_: None), inbox).run()
    assert taken == [0, *taken_at]


def test_a_request_that_is_aborted_before_its_check_begins_is_never_checked():
    checked, busy = [], threading.Event()
    engine = SimpleNamespace(
        builder=SimpleNamespace(settings=lambda *_, **__: checked.append(1) or busy.wait()),
        exchange=None,
        control=SimpleNamespace(refusal=lambda: None, can_step=lambda: True),
        abort=lambda _: None,
    )
    loop = EngineLoop(engine, None, SimpleQueue())
    for name in "abcdefgh":
        loop._run_command("add", [name], ORDER, True)
    wait_until(lambda: len(checked) == 4)
    loop._run_command("abort", [*"abcdefgh"])
    busy.set()
    loop._checkers.shutdown()
    assert len(checked) == 4


def test_the_trial_of_an_aborted_requests_grammar_is_killed(llm, monkeypatch):
    trials, spawn = [], child.spawn

    def spawn_stopped(*arguments):
        trials.append(spawn(*arguments))
        trials[0].send_signal(signal.SIGSTOP)  # so it never ends by itself
        return trials[0]

    monkeypatch.setattr(child, "spawn", spawn_stopped)
    params = greedy(structured_outputs={"grammar": 'root ::= "aborted"'})
    loop = EngineLoop(llm._engine, None, SimpleQueue())
    loop._run_command("add", ["a"], encoded(Order([{"prompt_token_ids": [1]}], params, 0, 0)), True)
    wait_until(lambda: trials)
    loop._run_command("abort", ["a"])
    wait_until(lambda: trials[0].poll() == -signal.SIGKILL)
