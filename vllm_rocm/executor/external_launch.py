"""The `external_launcher` backend: torchrun starts the processes, and each has an engine.

Consecutive ranks form a group. Its engines are given the same requests, and so make the same plans.
"""

import pickle
import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from vllm_rocm import envs
from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.rank_group import RankGroup
from vllm_rocm.distributed.rendezvous import CollectiveError, Rendezvous, Seat
from vllm_rocm.executor.in_process import InProcessExecutor
from vllm_rocm.plan import Plan
from vllm_rocm.platforms import detect, host_memory


def _number(variable: str) -> int | None:
    if (text := envs.with_defaults({variable: ""})[variable].strip()) and not text.isdecimal():
        raise ValueError(f"{variable}={text!r} is not valid: it must be a number from 0 on")
    return int(text) if text else None


def claim_local_gpu() -> None:
    """A launcher may also show each process only its own GPU."""
    env = envs.read()
    if (local := _number("LOCAL_RANK")) is not None and detect.gpu_count(env) > 1:
        detect.claim_device(env, local, 1)


class _StoreRendezvous(Rendezvous):
    """Through the launcher's store. It makes no process group, so a trainer can still do that."""

    def __init__(self, size: int, device: int, seconds: float) -> None:
        if dist.is_initialized():
            rank, world = dist.get_rank(), dist.get_world_size()
        else:
            rank, world = _number("RANK") or 0, _number("WORLD_SIZE") or 1
        if world % size:
            raise ValueError(
                f"With external_launcher, tensor_parallel_size ({size}) must divide the number of "
                f"processes ({world}). Start them with torchrun or accelerate."
            )
        self._limit = timedelta(seconds=seconds)
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
        else:
            store = next(rendezvous("env://", timeout=self._limit))[0]
        engine = store.add(f"vllm_rocm/engines/{rank}", 1)
        self._store = PrefixStore(f"vllm_rocm/{engine}/{rank // size}", store)
        self.seat, self.turn = Seat(rank % size, size, device), 0

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value))  # type: ignore[arg-type]

    def get(self, key: str) -> Any:
        try:
            self._store.wait([key], self._limit)
            return pickle.loads(self._store.get(key))
        except RuntimeError as error:
            raise CollectiveError(
                f"Another rank of this group did not make the same call: {error}"
            ) from None

    def exchange(self, value: Any) -> list[Any]:
        values = super().exchange(value)
        # All have read the turn before, and a long run must not fill the store.
        self._store.delete_key(f"exchange/{self.turn - 2}/{self.seat.rank}")
        return values


class LaunchedExecutor(InProcessExecutor):
    """One rank of a group of several."""

    def __init__(self, config: EngineConfig) -> None:
        env, device = config.env, torch.cuda.current_device() if config.device.is_gpu else 0
        meeting = _StoreRendezvous(config.args.tensor_parallel_size, device, env.ready_timeout)
        settings = config.device.arch, config.model.shape, config.scheduler
        if any(other != settings for other in meeting.exchange(settings)):
            raise ValueError("All ranks of a group need the same model, options and kind of device")
        if len({*meeting.exchange((socket.gethostname(), host_memory.identity()))}) > 1:
            meeting.seat = replace(meeting.seat, address=env.host_ip or socket.gethostname())
        self._group = RankGroup(meeting, config.device, env)
        self._group.add_custom_all_reduce(config)
        super().__init__(config, self._group)

    def forward(self, plan: Plan) -> None:
        if trouble := self._group.trouble():
            raise CollectiveError(trouble)
        if plan.admissions:  # ranks with other prompts would add up each other's halves
            parts = [plan.num_new, *([new.adapter, *new.tokens] for new in plan.admissions)]
            parts += [[*each.digest] for each in plan.adapter_loads.values()]
            digest = hash(tuple(map(tuple, parts)))  # of numbers, it is the same in every process
            if len({*self._group.exchange(digest)}) > 1:
                raise ValueError("With external_launcher, a group's ranks need the same requests")
        super().forward(plan)
