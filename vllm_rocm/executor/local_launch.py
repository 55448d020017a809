"""Ranks as child processes of the engine: the `mp` backend."""

import socket
import subprocess
from collections.abc import Mapping, Sequence

from vllm_rocm.distributed.channel import Channel
from vllm_rocm.distributed.rendezvous import Seat
from vllm_rocm.executor import child
from vllm_rocm.platforms import rocm


def spawn_rank(
    seats: Sequence[Seat], rank: int, descriptors: Sequence[int], inherited: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """On the rank's own host. It sees every GPU that this process sees, its peers' among them."""
    places = [(seat.address, seat.device) for seat in seats]
    defaults = {"NCCL_RAS_ENABLE": "0"}  # RCCL's health service would listen on port 28028
    if len(seats) > 1:
        defaults |= rocm.RANK_DEFAULTS
    if len({address for address, _ in places}) == 1:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    if places.count(places[rank]) > 1:  # RCCL only lets ranks share a card if they seem far apart
        defaults["NCCL_HOSTID"] = f"vllm_rocm-rank-{rank}"
    return child.spawn("vllm_rocm.executor.rank_process", descriptors, {**defaults, **inherited})


class LocalLaunch:
    def __init__(self, devices: Sequence[int]) -> None:
        self.seats = [Seat(rank, len(devices), device) for rank, device in enumerate(devices)]
        self.commands, self.questions, self.processes = [], [], []
        for seat in self.seats:
            ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
            self.commands.append(Channel(ours[0]))
            self.questions.append(Channel(ours[1]))
            with theirs[0], theirs[1]:
                descriptors = [end.fileno() for end in theirs]
                self.processes.append(spawn_rank(self.seats, seat.rank, descriptors, {}))

    def stop(self) -> list[str]:
        return child.reap(self.processes)
