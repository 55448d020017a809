"""Commands to the workers between steps, and what the scheduler must do about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.core.step_loop import EngineCore
from vllm_rocm.engine.interrupts import uninterrupted
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.logger import logger
from vllm_rocm.worker_state import MEMORY_TAGS, NotReadyError

_SCHEDULING = "scheduling"


def check_sleep(args: EngineArgs, level: Any, mode: Any) -> None:
    checks.one_of("mode", mode, ("abort", "keep"))
    if checks.integer("level", level, 0, 2) and not args.enable_sleep_mode:
        raise ValueError("Sleep at level 1 or 2 needs an engine started with enable_sleep_mode")


class Control:
    def __init__(self, core: EngineCore) -> None:
        self._core, self._executor, self._is_paused = core, core.executor, False

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        """Of every `Worker`. A queued step is collected first, for it holds their memory."""
        with uninterrupted():
            self._core.collect_all()
            return self._executor.call(method, *arguments, timeout=timeout)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if not (isinstance(method, str) or callable(method)):
            raise checks.invalid("method", "a name or a function", method)
        if timeout is not None:
            timeout = checks.number("timeout", timeout, 0, 1e6)
        arguments = method, checks.items("args", args), dict(kwargs or {})
        return self.call("run_for_user", *arguments, timeout=timeout)

    def start_profile(self) -> None:
        self.call("start_profile")

    def stop_profile(self) -> Path:
        """Each rank writes a trace. This is rank 0's."""
        logger.info("Wrote the profile to %s", path := self.call("stop_profile")[0])
        return Path(path)

    def sleep(self, level: int) -> None:
        with uninterrupted():
            if level:
                self._core.collect_all()
                self._core.scheduler.restart()
                self.call("sleep", level)
            self._is_paused = True

    def wake_up(self, tags: Iterable[str] | None, reloads: bool = False) -> bool:
        """Returns whether it is fully awake. `reloads`: what level 2 discarded, from the files."""
        known = (*MEMORY_TAGS, _SCHEDULING)
        wanted = checks.items("tags", known if tags is None else tags) or known
        for tag in wanted:
            checks.one_of("each of tags", tag, known)
        if asleep := self._executor.state.asleep & {*wanted}:
            self.call("wake_up", asleep)
        self._is_paused = bool(self._executor.state.asleep)
        if reloads and self.refusal():
            self.call("load_files", None)
        return not self._is_paused

    def is_sleeping(self) -> bool:
        return self._is_paused or bool(self._executor.state.asleep)

    def refusal(self) -> str | None:
        """Why an engine that is awake cannot run."""
        return None if self.is_sleeping() else self._executor.state.lack

    def can_step(self) -> bool:
        return not (self.is_sleeping() or self._executor.state.lack)

    def prepare_step(self) -> None:
        """New weights may have come through a worker's handle, unseen by the engine."""
        state = self._executor.state
        if self._is_paused or state.asleep:
            parts = f" ({' and '.join(sorted(state.asleep))})" if state.asleep else ""
            raise NotReadyError(f"The engine is asleep{parts}. Call wake_up first.")
        if state.is_stale:
            self._core.collect_all()
            self._core.scheduler.restart()
            self.call("refresh")
