"""The methods for training loops that `LLM` and `LLMEngine` share. See docs/training.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from vllm_rocm.engine.control import check_sleep
from vllm_rocm.engine.text_engine import TextEngine


class Trainable(ABC):
    @abstractmethod
    def _in_turn(self) -> AbstractContextManager[TextEngine]:
        """The engine, while no other thread uses it."""

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Each worker's result of one of its methods, or of a function that gets the worker."""
        with self._in_turn() as engine:
            return engine.control.collective_rpc(method, timeout, args, kwargs)

    def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        return self.collective_rpc("apply_model", args=(func,))

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Frees the KV cache and the weights. Level 1 keeps a copy of these on the host."""
        with self._in_turn() as engine:
            check_sleep(engine.config.args, level, mode)
            engine.control.sleep(level)
            if mode == "abort":
                engine.abort(list(engine.open_requests))

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Brings back `weights`, `kv_cache` or both. Returns whether it is fully awake."""
        with self._in_turn() as engine:
            return engine.control.wake_up(tags)

    def is_sleeping(self) -> bool:
        with self._in_turn() as engine:
            return engine.control.is_sleeping()

    def reset_encoder_cache(self) -> None:
        """Forgets the features of images, as new weights do by themselves."""
        with self._in_turn() as engine:
            engine.control.call("forget_images")

    reset_mm_cache = reset_encoder_cache

    def update_weights(self, request: Mapping[str, Any]) -> None:
        """vLLM's `inproc` transfer: `{"update_info": {"weights": pairs of name and tensor}}`."""
        try:
            weights = request["update_info"]["weights"]
            pairs = iter(weights.items() if isinstance(weights, Mapping) else weights)
        except (KeyError, TypeError):
            raise ValueError('update_weights takes {"update_info": {"weights": pairs}}') from None
        self.collective_rpc("reload_weights", args=(pairs,))

    # That transfer's other steps have nothing to do: the next step sees to what follows.

    def init_weight_transfer_engine(self, request: Any = None) -> None: ...  # noqa: B027

    def shutdown_weight_transfer_engine(self) -> None: ...  # noqa: B027

    def start_weight_update(self) -> None: ...  # noqa: B027

    def finish_weight_update(self, weight_version: str | None = None) -> None: ...  # noqa: B027


class ModelExecutor:
    """vLLM's path to the workers: `llm_engine.model_executor`."""

    def __init__(self, engine: TextEngine) -> None:
        self.collective_rpc = engine.control.collective_rpc
        if (worker := getattr(engine.executor, "worker", None)) is not None:
            self.driver_worker = worker.handle

    def __getattr__(self, name: str) -> Any:
        advice = ": the workers are other processes. Use collective_rpc" * (name == "driver_worker")
        raise AttributeError(f"model_executor has no {name}{advice}")
