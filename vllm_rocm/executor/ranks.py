"""The processes of all ranks, from the engine's side. Any failure ends them all."""

import math
import select
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.distributed.channel import Channel, encoded
from vllm_rocm.distributed.rendezvous import RendezvousTable, Seat
from vllm_rocm.envs import Env
from vllm_rocm.executor.diagnosis import Failure, RankError, diagnose
from vllm_rocm.executor.rank_process import Rank, WhoAnswers

_ANSWER_SECONDS = 3


class Launch(Protocol):
    """Rank processes that have been started, somewhere."""

    seats: list[Seat]
    commands: list[Channel]
    questions: list[Channel]

    def stop(self) -> list[str]:
        """Once their channels are closed. Returns how each one ended."""


class Ranks:
    def __init__(self, launch: Launch, env: Env) -> None:
        self._launch, self._table = launch, RendezvousTable()
        self._step_timeout, self._ready_timeout = env.step_timeout, env.ready_timeout
        self._stop = weakref.finalize(self, _stop, launch)
        self._queued: list[tuple[Any, ...]] = []
        self._error = "The ranks have been stopped"
        self._failures: dict[int, Failure] = {}
        self._poller, self._rank_of = select.poll(), {}
        self.starting = True  # a rank's refusal is then raised as it is
        self.answers: dict[int, Any] = {}  # by rank, to the command that is under way
        self.owe_answers = False  # between `begin` and `end`
        self._devices: list[DeviceSpec] = []
        for rank, channel in enumerate(launch.commands):
            channel.limit_waits(self._step_timeout)
            self._poller.register(channel, select.POLLIN)
            self._rank_of[channel.fileno()] = rank
            channel.send((WhoAnswers.ALL, Rank.set_up, launch.seats, rank, env))
        self._devices = self._answers(len(launch.seats), env.ready_timeout)

    def join(self) -> DeviceSpec:
        """Connects the ranks to each other, and returns what all of their devices are."""
        first = self._devices[0]
        for rank, device in enumerate(self._devices):
            if (device.platform, device.arch) != (first.platform, first.arch):
                self.close()
                raise ValueError(
                    f"Rank 0 has a {first.name} ({first.arch}), but rank {rank} has a "
                    f"{device.name} ({device.arch}). All ranks need the same kind of device."
                )
        self.ask_all(Rank.join)
        return first

    def queue(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A command for all ranks. It leaves with the next one, to save a message to each."""
        self._queued.append((WhoAnswers.NONE, function, *arguments))

    def ask_all(
        self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None
    ) -> list[Any]:
        self._send((WhoAnswers.ALL, function, *arguments))
        return self._answers(self._size, seconds or self._step_timeout)

    def ask_rank_zero(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The others pass it over. So all get the same bytes, in one message."""
        self._send((WhoAnswers.RANK_ZERO, function, *arguments))
        return self._answers(1, self._step_timeout)[0]

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A command that may take any time. No other may follow before `end`."""
        self._send((WhoAnswers.ALL, function, *arguments))
        self.owe_answers = True

    def wait_for_answers(self, seconds: float | None, failed: Callable[[Any], Any]) -> bool:
        """Whether all came in time. Once one has failed, the others get only a step's time."""
        deadline, size = time.monotonic() + (math.inf if seconds is None else seconds), self._size
        while len(self.answers) < size and self._receive(len(self.answers) + 1, deadline):
            if any(map(failed, self.answers.values())):
                deadline = min(deadline, time.monotonic() + self._step_timeout)
        return len(self.answers) == size

    def end(self) -> list[Any]:
        self.owe_answers = False
        self._refuse_if_stopped()
        return self._answers(self._size, self._ready_timeout)

    @property
    def _size(self) -> int:
        return len(self._rank_of)

    def check(self) -> None:
        """Raises if a rank has died or failed. Between commands, none has anything else to say."""
        self._refuse_if_stopped()
        if self.owe_answers:
            self._receive(self._size + 1, time.monotonic())
        elif self._poller.poll(0):
            self._fail()

    def close(self) -> None:
        self._stop()

    def _refuse_if_stopped(self) -> None:
        if not self._stop.alive:
            raise RankError(self._error)

    def _send(self, command: tuple[Any, ...]) -> None:
        """To all ranks, after those that are queued."""
        batch, self._queued = [*self._queued, command], []
        self._refuse_if_stopped()
        try:
            data = encoded(*batch)
            for channel in self._launch.commands:
                channel.send_encoded(data)
        except OSError as error:
            self._fail(self._step_timeout if isinstance(error, BlockingIOError) else None)
        except BaseException:
            self._interrupted()
            raise

    def _answers(self, count: int, seconds: float) -> list[Any]:
        if not self._receive(count, time.monotonic() + seconds):
            self._fail(seconds)
        answers, self.answers = self.answers, {}
        return [answers[rank] for rank in range(count)]

    def _receive(self, count: int, deadline: float) -> bool:
        """Until there are so many answers. Returns False if the deadline came first."""
        try:
            while len(self.answers) < count:
                left = max(0, deadline - time.monotonic())
                if not (ready := self._poller.poll(None if left == math.inf else left * 1000)):
                    return False
                for descriptor, _ in ready:
                    channel = self._launch.commands[rank := self._rank_of[descriptor]]
                    kind, *content = channel.receive() or ("gone",)
                    if kind == "answer":
                        self.answers[rank] = content[0]
                    elif kind == "table":
                        self._table.serve(channel, *content)
                    else:
                        if kind == "failure":
                            self._failures[rank] = content[0]
                        self._fail()
        except BaseException:
            self._interrupted()
            raise
        return True

    def _interrupted(self) -> None:
        """Half a conversation cannot be taken up again."""
        if self._stop.alive:
            self._error = "The ranks were stopped by an interruption. Start a new engine."
            self.close()

    def _fail(self, waited: float | None = None) -> NoReturn:
        for channel in self._launch.questions:
            channel.send("where")
        deadline, answers, dead = time.monotonic() + _ANSWER_SECONDS, [], []
        for rank, channel in enumerate(self._launch.questions):
            answered = _is_readable(channel, deadline - time.monotonic())
            answers.append(reply[0] if answered and (reply := channel.receive()) else None)
            if answered and answers[-1] is None:  # its channel has closed
                dead.append(rank)
        for rank, channel in enumerate(self._launch.commands):
            while _is_readable(channel, 0) and (message := channel.receive()):
                if message[0] == "failure":
                    self._failures[rank] = message[1]
        endings = self._stop() or []
        limit = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
        if waited != self._step_timeout:
            limit = "VLLM_ENGINE_READY_TIMEOUT_S"
        timeout_note = f"Nothing came for {waited:g} s ({limit})." if waited else ""
        ended, on_gpus = {r: endings[r] for r in dead}, any(each.is_gpu for each in self._devices)
        self._error = diagnose(self._failures, ended, answers, timeout_note, on_gpus)
        refusals = [failure.refusal for failure in self._failures.values() if failure.refusal]
        if self.starting and refusals:
            raise ValueError(refusals[0])
        raise RankError(self._error)


def _is_readable(channel: Channel, seconds: float) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(max(0, seconds) * 1000))


def _stop(launch: Launch) -> list[str]:
    for channel in (*launch.questions, *launch.commands):
        channel.close()
    return launch.stop()
