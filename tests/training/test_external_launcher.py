"""Each process of a launcher has its own engine, and consecutive ones share a model."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.engines import PROMPT, assert_agrees, load_oracle, oracle_tokens, start
from tests.support.training import trained
from vllm_rocm.executor.external_launch import claim_local_gpu
from vllm_rocm.platforms import detect

LAUNCHED = {"distributed_executor_backend": "external_launcher"}


def launch(count, *arguments):
    """Like torchrun's agent, but with a store that listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    _store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"OMP_NUM_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    shared |= {"VLLM_ROCM_CUSTOM_ALL_REDUCE": "0"}  # all share the first GPU, if there is one
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.launched_rank", *map(str, arguments)],
            env=os.environ
            | shared
            | {"RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(count)
    ]
    try:
        return [json.loads(each.communicate(timeout=240)[0].splitlines()[-1]) for each in processes]
    finally:
        for each in processes:
            each.kill()
            each.wait()


@pytest.mark.parametrize(
    ("count", "trainer_is_first"), [(2, False), pytest.param(4, True, marks=pytest.mark.slow)]
)
def test_groups_of_two_follow_their_own_weights(tiny, tmp_path, count, trainer_is_first):
    found = launch(count, tiny, 2, *[f"file://{tmp_path}/store"] * trainer_is_first)
    for rank, own in enumerate(found):
        assert own["rank"] == [rank % 2]
        assert "need the same requests" in own["refusal"]
        assert own["old"] == oracle_tokens(load_oracle(tiny), PROMPT, 6)
        assert own["new"] == oracle_tokens(trained(load_oracle(tiny), rank // 2), PROMPT, 6)
        assert own["sampled"] == found[rank ^ 1]["sampled"]


def test_a_process_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(detect, "gpu_count", lambda _: 4)
    monkeypatch.setattr(detect, "detect_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", (taken := []).append)
    monkeypatch.setenv("LOCAL_RANK", "2")
    claim_local_gpu()
    assert taken == [2]
    monkeypatch.setenv("LOCAL_RANK", "two")
    with pytest.raises(ValueError, match="LOCAL_RANK='two'"):
        claim_local_gpu()


def test_one_rank_needs_no_peer(tiny, monkeypatch):
    for name, value in {"RANK": "3", "LOCAL_RANK": "0", "WORLD_SIZE": "5"}.items():
        monkeypatch.setenv(name, value)
    assert_agrees(start(tiny, **LAUNCHED), load_oracle(tiny))
    with pytest.raises(ValueError, match=r"must divide the number of processes \(5\)"):
        start(tiny, tensor_parallel_size=2, **LAUNCHED)
