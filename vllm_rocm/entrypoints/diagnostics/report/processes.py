"""Runs one job in a process of its own, under any interpreter, and leaves nothing of it behind."""

import codecs
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from vllm_rocm import envs
from vllm_rocm.executor.child import ending_of

_POLL_SECONDS, _EXIT_SECONDS = 0.1, 5
Event = dict[str, Any]


@dataclass(frozen=True)
class Ending:
    status: int
    log: str  # all that was printed

    def __str__(self) -> str:
        return f"The process ended with {ending_of(self.status)}."


class _Follower:
    """Reads a file as it grows. Unlike a pipe, no grandchild can hold it open against us."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._offset = file.fileno(), 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.text = ""

    def news(self) -> str:
        size = os.fstat(self._descriptor).st_size
        data = os.pread(self._descriptor, size - self._offset, self._offset)
        self._offset += len(data)
        self.text += (text := self._decoder.decode(data))
        return text


def run(
    python: str | None,
    arguments: list[str],
    job: dict[str, Any],
    handle: Callable[[Event], None],
) -> Ending:
    """The child calls `workloads.serve`. Once done it has a short time to exit: engines hang."""
    with tempfile.TemporaryFile() as log_file, tempfile.TemporaryFile() as event_file:
        log, events = _Follower(log_file), _Follower(event_file)
        handled, deadline = 0, math.inf

        def catch_up() -> None:
            nonlocal handled, deadline
            print(log.news(), end="", file=sys.stderr, flush=True)
            events.news()
            for line in events.text.split("\n")[handled:-1]:
                if "done" in (event := json.loads(line)):
                    deadline = time.monotonic() + _EXIT_SECONDS
                else:
                    handle(event)
                handled += 1

        process = subprocess.Popen(
            [python or sys.executable, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[event_file.fileno()],
            env=_environment(python),
            start_new_session=True,  # so that an engine's own children can be ended with it
        )
        assert process.stdin is not None
        try:
            with suppress(BrokenPipeError):  # not as an argument: `ps` would show a hub token
                process.stdin.write(
                    f"{json.dumps(job | {'events': event_file.fileno()})}\n".encode()
                )
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                catch_up()
        finally:
            _end_group(process)
            process.stdin.close()
            catch_up()
        return Ending(process.returncode, log.text)


def _environment(python: str | None) -> dict[str, str]:
    env = envs.with_defaults({}) | {"PYTHONUNBUFFERED": "1"}
    if python is None:
        return env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # As if its virtualenv were active: vLLM runs tools from there when it compiles.
    return env | {"PATH": os.path.dirname(python) + os.pathsep + env.get("PATH", os.defpath)}


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """The next engine needs the memory, so this waits for the whole group to go."""
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        while time.monotonic() < deadline:
            os.killpg(process.pid, 0)
            time.sleep(_POLL_SECONDS)
    process.wait()
