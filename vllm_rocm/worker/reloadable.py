"""A rank's sleep, and its new weights."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.loading.updates import WeightUpdates
from vllm_rocm.weights.offload import Offload
from vllm_rocm.worker.isolation import Isolation
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.rank_model import RankModel
from vllm_rocm.worker_state import KV_CACHE, MEMORY_TAGS, WEIGHTS, NotReadyError, WorkerState


class Reloadable(ABC):
    """The base of `Worker`. Its methods run between steps."""

    runner: ModelRunner  # missing while the cache sleeps

    def __init__(self, config: EngineConfig, group: Group, models: list[RankModel]) -> None:
        """`models` are loaded: the main one, and then any that drafts."""
        self._config, self._group, self._models = config, group, models
        self.weights, self.state = models[0].weights, WorkerState()
        self.isolated, is_gpu = Isolation(config.device), config.device.is_gpu
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if is_gpu else "cpu")
        self._offload = Offload(self._device)

    @abstractmethod
    def _make_runner(self) -> None: ...

    @abstractmethod
    def _capture_graphs(self) -> None: ...

    def _wait_for_device(self) -> None:
        if self._device.type != "cpu":
            torch.cuda.synchronize(self._device)

    def forget_images(self) -> None:
        if KV_CACHE not in self.state.asleep and self.runner.images:
            self.runner.images.forget()

    def load_weight(self, name: str, tensor: torch.Tensor) -> None:
        with self._changing_weights():
            self._updates.load(name, tensor)

    def load_files(self, folder: str | None) -> None:
        with self._changing_weights():
            self._updates.load_files(folder)

    @cached_property
    def _updates(self) -> WeightUpdates:
        return WeightUpdates(self._config, self.weights)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        if WEIGHTS in self.state.asleep:
            raise NotReadyError('The weights are asleep. Call wake_up(tags=["weights"]) first.')
        try:
            with self.isolated.in_order(), torch.inference_mode():
                yield
        finally:
            self._note(self.state.asleep)

    def _note(self, asleep: frozenset[str]) -> None:
        lack = None
        if names := self.weights.discarded:
            lack = (
                f"Sleep at level 2 discarded the weights, and {len(names)} have not been loaded "
                f"again, such as {next(iter(names))}. Load them, or call "
                'collective_rpc("reload_weights").'
            )
        self.state = WorkerState(asleep, True, lack)

    @torch.inference_mode()
    def sleep(self, level: int) -> None:
        """Level 2 discards what trainers send. Any other parameter is kept on the host."""
        names, asleep = self._updates.sent_by_trainers(), self.state.asleep
        if WEIGHTS not in asleep:
            self._note(asleep)  # saving unpacks a CPU's weights
            targets = self.weights.targets
            needed = {id(targets[name].parameter) for name in targets.keys() - names}
            sent = {id(targets[name].parameter) for name in names} - needed
            every = [each for model in self._models for each in model.weights.parameters]
            kept, others = ([p for p in every if (id(p) in sent) == is_sent] for is_sent in (0, 1))
            self._together(lambda: self._offload.save(kept, others, whole=level == 1))
        if level == 2:
            self._offload.discard_others()
            self.weights.discarded |= names
        self._free(MEMORY_TAGS)

    def _free(self, tags: Collection[str]) -> None:
        self._wait_for_device()
        if "runner" in vars(self):
            self.runner.drop_graphs()  # they hold the addresses of both
            if KV_CACHE in tags:
                for stack in self.runner.cache.stacks:  # even if a traceback holds the runner
                    stack.untyped_storage().resize_(0)
                del self.runner
        if WEIGHTS in tags:
            self._offload.free()
        self._note(self.state.asleep | {*tags})
        torch.cuda.empty_cache()

    def wake_up(self, tags: frozenset[str]) -> None:
        """Those must be asleep. If memory is short, they stay so."""
        torch.cuda.empty_cache()  # a small block in a trainer's large one would pin all of that
        with self._or_asleep(tags):
            if WEIGHTS in tags:
                self._together(torch.inference_mode()(self._offload.restore))
            if KV_CACHE in tags:
                self._together(self._make_runner)
            self._note(self.state.asleep - tags)
            if not (self.state.asleep or self._group.first_of(self.state.lack)):
                self._settle()
        if WEIGHTS in tags:
            self._offload.forget()

    def refresh(self) -> None:
        """Before the first step with new weights."""
        if lack := self._group.first_of(self.state.lack):
            raise NotReadyError(lack)
        with self._or_asleep([KV_CACHE]):
            if self._config.model.shape.cache_format and self.runner.graphs:  # they hold its scales
                self._free([KV_CACHE])
                self._together(self._make_runner)
            self._settle()

    def _settle(self) -> None:
        with torch.inference_mode():
            for model in self._models:
                model.weights.finish()
        self._capture_graphs()
        self._wait_for_device()
        self.state = WorkerState()
        self._updates.tied_samples.clear()
        self.forget_images()

    def _together(self, allocate: Callable[[], object]) -> None:
        """If one rank runs out of memory, all raise."""
        trouble = None
        try:
            allocate()
        except RuntimeError as error:
            trouble = str(error)
        if trouble := self._group.first_of(trouble):
            raise NotReadyError(trouble)

    @contextmanager
    def _or_asleep(self, tags: Collection[str]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they may hold half a runner
            self._free(tags)
            if not isinstance(error, NotReadyError | torch.OutOfMemoryError):
                raise
            raise NotReadyError(
                f"The engine stays asleep. Free some memory, and call wake_up again. {error}"
            ) from None
