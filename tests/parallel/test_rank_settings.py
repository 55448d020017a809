"""What ranks are told before RCCL starts, and what Ray is told of the GPUs."""

import os
import subprocess
from unittest import mock

import pytest

from vllm_rocm import envs
from vllm_rocm.distributed import rank_group
from vllm_rocm.distributed.rendezvous import Seat
from vllm_rocm.executor import ray_cluster
from vllm_rocm.executor.diagnosis import RankStatus, diagnose
from vllm_rocm.executor.local_launch import spawn_rank
from vllm_rocm.executor.rank_process import Rank
from vllm_rocm.platforms import rocm

DEFAULTS = {"NCCL_RAS_ENABLE": "0", "HSA_NO_SCRATCH_RECLAIM": "1"}
OWN = {"NCCL_RAS_ENABLE": "1", "HSA_NO_SCRATCH_RECLAIM": "0"}
SEATS = [Seat(rank, 2, rank) for rank in range(2)]


@pytest.fixture(autouse=True)
def _nothing_set():
    with envs.changed(dict.fromkeys([*DEFAULTS, "NCCL_PROTO"])):
        yield


def settings_of_a_rank(inherited):
    with mock.patch.object(subprocess, "Popen") as popen:
        spawn_rank(SEATS, 1, [], inherited)
    return {name: popen.call_args.kwargs["env"].get(name) for name in DEFAULTS}


def test_ranks_get_defaults_that_the_users_values_override_here_and_through_ray():
    assert settings_of_a_rank({}) == DEFAULTS
    with envs.changed(OWN):
        assert settings_of_a_rank({}) == OWN
        sent_through_ray = envs.for_other_hosts()
    assert settings_of_a_rank(sent_through_ray) == OWN


@pytest.mark.parametrize(
    ("arch", "own", "protocol"),
    [
        ("gfx1201", None, "Simple"),
        ("gfx1200", None, "Simple"),
        ("gfx1201", "LL", "LL"),
        ("gfx1100", None, None),
        ("gfx942", None, None),
    ],
)
def test_rdna_4_avoids_the_protocol_that_deadlocks(monkeypatch, arch, own, protocol):
    monkeypatch.setattr(rank_group, "RankGroup", lambda *_: os.environ.get("NCCL_PROTO"))
    envs.change({"NCCL_PROTO": own})
    rank = Rank(None)
    rank.seat, rank.device, rank.env = SEATS[0], rocm.for_arch(arch), envs.read()
    rank.join()
    assert rank.group == protocol


@pytest.mark.parametrize("on_gpus", [True, False])
def test_gpus_that_all_hang_in_one_collective_get_advice(on_gpus):
    message = diagnose({}, {}, [RankStatus(3, None, "")] * 2, "Nothing came.", on_gpus)
    assert ("NCCL_P2P_DISABLE=1" in message) == on_gpus


def test_a_cluster_that_counted_no_gpus_is_explained():
    ray = mock.Mock(cluster_resources=lambda: {"CPU": 8.0})
    with mock.patch.dict("sys.modules", ray=ray), pytest.raises(ValueError, match="--num-gpus"):
        ray_cluster.gpus_for(2, envs.read({"VLLM_TARGET_DEVICE": "rocm"}))
