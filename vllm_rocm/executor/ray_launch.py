"""Ranks on a Ray cluster: the `ray` backend.

Ray places an actor for each rank, and the actor starts and ends the rank's process. Steps go over
sockets of our own, which is much faster than a Ray call for each.
"""

import secrets
import socket
import subprocess
import time
from contextlib import suppress
from typing import Any

from vllm_rocm import envs
from vllm_rocm.distributed.channel import Channel, authenticated
from vllm_rocm.distributed.rendezvous import Seat
from vllm_rocm.envs import Env
from vllm_rocm.executor import child, ray_cluster
from vllm_rocm.executor.diagnosis import RankError
from vllm_rocm.executor.local_launch import spawn_rank
from vllm_rocm.platforms import visibility
from vllm_rocm.platforms.visibility import NO_GPU

_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 10
# A rank must see its peers' GPUs to share memory with them.
_KEEP_VISIBILITY = {
    f"RAY_EXPERIMENTAL_NOSET_{name}": "1"
    for name in (visibility.ROCR, visibility.HIP, visibility.CUDA)
}


class _RankActor:
    """Holds a rank's place in the cluster, and starts and ends its process there."""

    process: subprocess.Popen[bytes] | None = None

    def place(self) -> tuple[str, str, int]:
        import ray

        given = ray.get_gpu_ids()
        device = visibility.ordinal_of(str(given[0]), envs.visibility()) if given else NO_GPU
        return ray.get_runtime_context().get_node_id(), _own_address(), device

    def start(
        self,
        seats: list[Seat],
        rank: int,
        engine: tuple[str, int],
        secret: bytes,
        inherited: dict[str, str],
    ) -> None:
        channels = []
        for index in range(2):
            channel = authenticated(socket.create_connection(engine, 30), secret, accepted=False)
            if channel is None:
                raise ConnectionError(f"What listens on {engine} is not this rank's engine")
            channel.send(rank, index)
            channels.append(channel)
        self.process = spawn_rank(
            seats, rank, [channel.fileno() for channel in channels], inherited
        )

    def stop(self) -> str:
        return child.reap([self.process])[0] if self.process else "no start"


class RayLaunch:
    def __init__(self, size: int, env: Env) -> None:
        ray_cluster.connect()
        self._actors: list[Any] = []
        self._own_group = None
        try:
            self._place(size, env)
            self._start(env.step_timeout)
        except BaseException:
            self.stop()
            raise

    def _place(self, size: int, env: Env) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        gpus = ray_cluster.gpus_for(size, env) // size
        # As few hosts as can hold them. A caller that runs inside a group has chosen already.
        if (group := ray.util.get_current_placement_group()) is None:
            bundle = {"GPU" if gpus else "CPU": 1.0}
            if not gpus and (cpus := ray.cluster_resources().get("CPU", 0)) < size:
                raise ValueError(f"This needs {size} CPUs, but the Ray cluster has {cpus:g}")
            group = self._own_group = ray.util.placement_group([bundle] * size, "PACK")
        actor = ray.remote(_RankActor).options(
            num_cpus=1 - gpus,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            runtime_env={"env_vars": _KEEP_VISIBILITY},
        )
        self._actors = [actor.remote() for _ in range(size)]
        try:
            places = ray.get([a.place.remote() for a in self._actors], timeout=env.step_timeout)
        except ray.exceptions.GetTimeoutError:
            raise ValueError(
                f"Ray found no room for {size} ranks in {env.step_timeout:g} s. "
                f"It has these free: {ray.available_resources()}"
            ) from None
        order = sorted(range(size), key=places.__getitem__)  # neighbours get adjacent ranks
        self._actors, places = [self._actors[i] for i in order], [places[i] for i in order]
        nodes = {node for node, _, _ in places}
        self._all_here = nodes == {ray.get_runtime_context().get_node_id()}
        self.seats = [
            Seat(rank, size, device, _LOOPBACK if len(nodes) == 1 else address)
            for rank, (_, address, device) in enumerate(places)
        ]

    def _start(self, seconds: float) -> None:
        import ray

        host, secret = _LOOPBACK if self._all_here else _own_address(), secrets.token_bytes(32)
        found: dict[tuple[Any, ...] | None, Channel] = {}
        family = socket.getaddrinfo(host, 0)[0][0]
        with socket.create_server((host, 0), family=family) as listener:
            address, deadline = listener.getsockname()[:2], time.monotonic() + seconds
            starts = [
                actor.start.remote(self.seats, rank, address, secret, envs.for_other_hosts())
                for rank, actor in enumerate(self._actors)
            ]
            listener.settimeout(0.2)
            while absent := [s.rank for s in self.seats if (s.rank, 1) not in found]:
                with suppress(TimeoutError):
                    if channel := authenticated(listener.accept()[0], secret, accepted=True):
                        found[channel.receive()] = channel
                ray.get(ray.wait(starts, num_returns=len(starts), timeout=0)[0])  # raises theirs
                if time.monotonic() > deadline:
                    raise RankError(f"Rank {absent[0]} did not reach {address} in {seconds:g} s")
        self.commands, self.questions = ([found[s.rank, i] for s in self.seats] for i in range(2))

    def stop(self) -> list[str]:
        import ray

        endings = ["its Ray actor or node"] * len(self._actors)
        if not ray.is_initialized():  # Ray has ended the actors, and closed channels end the ranks
            return endings
        stops, deadline = [a.stop.remote() for a in self._actors], time.monotonic() + _STOP_SECONDS
        for rank, stop in enumerate(stops):
            with suppress(ray.exceptions.RayError):
                endings[rank] = ray.get(stop, timeout=max(0, deadline - time.monotonic()))
            ray.kill(self._actors[rank])
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
        return endings


def _own_address() -> str:
    import ray

    return envs.read().host_ip or str(ray.util.get_node_ip_address())
