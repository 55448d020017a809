"""What the step loop needs from its workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from vllm_rocm.cache_layout import PoolShape
from vllm_rocm.plan import Plan, StepResult, TokenMasks
from vllm_rocm.worker_state import WorkerState

# Calling it waits for the device.
PendingResult = Callable[[], StepResult]


class Executor(Protocol):
    pool: PoolShape

    def forward(self, plan: Plan) -> None:
        """Queue the model. It is apart from `sample` so that the host can work in between."""

    def drafts(self) -> dict[int, list[int]]:
        """Those of the last `forward`, by ticket. It waits for them, but not for the model."""

    def sample(self, masks: TokenMasks | None) -> PendingResult:
        """Queue the sampler for the last `forward`."""

    def check_health(self) -> None:
        """Raises if a worker has died."""

    def span(self, name: str) -> AbstractContextManager[object]:
        """A named range of the profile, if one is being taken."""

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        """A method of every `Worker`, between steps. If one raises, so does this, and all live on.

        Workers in other processes may take `timeout` seconds, and by default any time.
        """

    @property
    def state(self) -> WorkerState: ...
