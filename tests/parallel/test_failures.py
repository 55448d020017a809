"""A rank that dies, fails or hangs is named, and nothing is left running."""

import gc
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import greedy, start, tokens_of
from tests.support.fp8_models import write_fp8_model
from tests.support.ranks import break_rank, ranks_of
from tests.support.servers import children_of, has_ended, listening, serving, wait_until
from vllm_rocm.distributed.channel import authenticated, encoded


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")


def pids_of(llm):
    return [process.pid for process in ranks_of(llm)._launch.processes]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("fails", "Rank 1 failed with ZeroDivisionError: its own words"),
        ("hangs", r"Rank 1 hangs. Nothing came for 2 s(?s:.*)time.sleep"),
        (signal.SIGKILL, "Rank 1 died with signal 9"),
        (signal.SIGSTOP, "Rank 1 does not answer"),
    ],
)
@pytest.mark.slow
def test_a_broken_rank_is_named_and_ends_all(tiny, how, message):
    llm = start(tiny, tensor_parallel_size=2)
    pids = pids_of(llm)
    if isinstance(how, str):
        ranks_of(llm).ask_all(break_rank, 1, how)
    else:
        os.kill(pids[1], how)
    ranks_of(llm)._step_timeout = 2  # the variable would also limit the time to connect
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            tokens_of(llm, [[5]], greedy())
    assert all(map(has_ended, pids))


def test_ranks_listen_on_loopback_alone_and_end_with_their_engine(tiny):
    llm = start(tiny, tensor_parallel_size=2)
    pids = pids_of(llm)
    assert {address for pid in pids for address in listening(pid)} <= {"127.0.0.1"}
    del llm
    gc.collect()
    assert all(map(has_ended, pids))


def test_a_script_needs_no_main_guard_and_its_ranks_end_when_it_is_killed(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from vllm_rocm import LLM\n"
        f"llm = LLM({str(tiny)!r}, tensor_parallel_size=2, num_gpu_blocks_override=32)\n"
        "print(len(llm.generate('a')), flush=True)\ninput()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes) as process:
        assert process.stdout.readline() == b"1\n"
        first, second = children_of(process.pid)
        process.kill()
    wait_until(lambda: has_ended(first) and has_ended(second))


@pytest.mark.slow
def test_an_idle_server_notices_a_dead_rank_and_exits_with_its_name(tiny, tmp_path):
    with serving(tmp_path, tiny, "-tp", "2") as server:
        assert server.post("/v1/completions", prompt="a")["choices"]
        first, second = children_of(server.engine_pid)
        os.kill(first, signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "error: The engine has stopped: Rank 0 died" in server.log.read_text()
        assert has_ended(second)


def test_an_impossible_split_is_refused_with_the_sizes_that_work(tiny, tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 2}
    with pytest.raises(
        ValueError, match=r"FP8 blocks.* be 1, and with enable_expert_parallel also 2"
    ):
        start(write_fp8_model(tmp_path, "fp8-block", "mixtral", **sizes)[0], tensor_parallel_size=2)
    with pytest.raises(ValueError, match=r"tensor_parallel_size can be 1, 2\."):
        start(tiny, tensor_parallel_size=4)


@pytest.mark.parametrize("secret", [b"right", b"wrong", None])
def test_only_a_peer_with_the_secret_gets_a_channel(secret):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        ours = pool.submit(lambda: authenticated(listener.accept()[0], b"right", accepted=True))
        end = socket.create_connection(listener.getsockname())
        if secret is None:
            end.sendall(len(data := encoded("a pickle")).to_bytes(4, "big") + data)
        elif theirs := authenticated(end, secret, accepted=False):
            theirs.send("hello")
        channel = ours.result()
        end.close()
    assert (channel and channel.receive()) == (("hello",) if secret == b"right" else None)
