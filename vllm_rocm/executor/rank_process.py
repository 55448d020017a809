"""The process of one rank. Its main thread takes commands, and another answers "where are you?"."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_rocm import envs, logger
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.distributed.channel import Channel
from vllm_rocm.distributed.rendezvous import CollectiveError, Rendezvous, Seat
from vllm_rocm.envs import Env
from vllm_rocm.executor import child
from vllm_rocm.executor.diagnosis import Failure, RankStatus
from vllm_rocm.platforms import rocm

if TYPE_CHECKING:
    from vllm_rocm.distributed.rank_group import RankGroup


class WhoAnswers:
    """Plain numbers, for an enum is slow to pickle."""

    NONE, ALL, RANK_ZERO = range(3)


class Rank:
    """A command is (who answers, function, arguments). The function gets this first."""

    def __init__(self, commands: Channel) -> None:
        self.commands = commands
        self.seat: Seat
        self.device: DeviceSpec
        self.env: Env
        self.group: RankGroup | None = None
        self.state: Any = None  # for the commands to keep things in

    def set_up(self, seats: list[Seat], rank: int, env: Env) -> DeviceSpec:
        # Not before now: importing torch takes long, and the process must not miss its end.
        from vllm_rocm.platforms.detect import claim_device

        self.seat, self.env = seats[rank], env
        quiet = rank and env.logging_level == "INFO"
        logger.configure("WARNING" if quiet else env.logging_level)
        neighbours = sum(seat.address == self.seat.address for seat in seats)
        self.device = claim_device(env, self.seat.device, neighbours)
        return self.device

    def join(self) -> None:
        from vllm_rocm.distributed.rank_group import RankGroup

        if self.seat.size > 1:
            envs.change(envs.with_defaults(rocm.rccl_defaults(self.device)))
            self.group = RankGroup(Rendezvous(self.commands, self.seat), self.device, self.env)

    def status(self) -> RankStatus:
        frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
        stack = "".join(traceback.format_stack(frame, limit=6))
        if self.group is None:
            return RankStatus(0, None, stack)
        return RankStatus(self.group.progress, self.group.trouble(), stack)

    def run_command(self, who_answers: int, function: Callable[..., Any], *arguments: Any) -> None:
        if who_answers == WhoAnswers.RANK_ZERO and self.seat.rank:
            return
        result = function(self, *arguments)
        if trouble := self.group and self.group.trouble():
            raise CollectiveError(trouble)
        if who_answers:
            self.commands.send("answer", result)


def main(commands: int, questions: int) -> None:
    rank, asked = Rank(Channel(commands)), Channel(questions)
    child.listen_until_closed(asked, lambda _: asked.send(rank.status()))
    try:
        for batch in rank.commands.messages():
            for command in batch:
                rank.run_command(*command)
    except Exception as error:
        rank.commands.send("failure", Failure.of(error))
    threading.Event().wait()  # if it left now, its peers would fail too and hide the cause
