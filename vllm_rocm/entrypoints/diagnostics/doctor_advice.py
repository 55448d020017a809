"""What would make a model fit. Each remedy is planned as the start that it describes."""

import bisect
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from vllm_rocm import envs
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.loading.context import dialect_for
from vllm_rocm.loading.survey import possible_splits
from vllm_rocm.worker.footprint import Fit, Footprint, with_default_steps
from vllm_rocm.worker.memory import GpuMemory

_USEFUL_CONTEXT = 4096  # a remedy that leaves less does not end the search
_LEAST_CONTEXT = 256  # and one that leaves less than this is none
_SMALL_STEPS = {"max_num_batched_tokens": 1024, "max_num_seqs": 16}
_MOST_UTILIZATION = 0.95
_MOST_REMEDIES = 5  # on the same cards


@dataclass(frozen=True)
class _Change:
    what: str
    options: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


_NO_PADDING = _Change(
    "no padding",
    variables=dict.fromkeys(
        ("VLLM_MOE_PADDING", "VLLM_FP8_PADDING", "VLLM_ROCM_LINEAR_PADDING"), "0"
    ),
)
_FP8_CACHE = _Change("an FP8 cache", {"kv_cache_dtype": "fp8"})
_NO_IMAGES = _Change("no images", {"language_model_only": True})
_FORMATS = (
    _Change("FP8 weights", {"quantization": "fp8"}),
    _Change("4-bit weights", {"quantization": "int4"}),
)


@dataclass(frozen=True)
class Remedy:
    changes: list[str]  # in words
    options: dict[str, Any]
    variables: dict[str, str]
    context: int


def fewest_ranks(
    config: EngineConfig, memory: GpuMemory, least_context: int = 0
) -> tuple[int, Fit] | None:
    for split, model in possible_splits(config, config.args.enable_expert_parallel):
        fit = _fit(split, Footprint.of(split, model), memory)
        if fit.fits and fit.context >= least_context:
            return split.args.tensor_parallel_size, fit
    return None


class Adviser:
    """For a config that does not fit."""

    def __init__(self, config: EngineConfig, memory: GpuMemory) -> None:
        self._config, self._memory = config, memory
        self._least_context = min(_LEAST_CONTEXT, config.model.max_model_len)
        self._formats = () if dialect_for(config).is_stored else _FORMATS
        self._footprints: dict[object, Footprint] = {}

    def remedies(self, split: tuple[int, Fit] | None) -> list[Remedy]:
        """`split` is the config's `fewest_ranks`."""
        return [*self._on_the_same_cards()[:_MOST_REMEDIES], *self._on_more_cards(split)]

    def _on_the_same_cards(self) -> list[Remedy]:
        """Those with the fewest changes. A shorter context counts as one."""
        changes, found = [*self._harmless_changes(), _FP8_CACHE, *self._formats], list[Remedy]()
        useful = min(_USEFUL_CONTEXT, self._config.model.max_model_len)
        for count in range(1, len(changes) + 1):
            tried = (
                *map(self._as_long_as_asked, combinations(changes, count)),
                *map(self._shortened, combinations(changes, count - 1)),
            )
            found = [
                each for each in tried if each and each.context >= self._least_context
            ] or found
            if any(remedy.context >= useful for remedy in found):
                break
        return sorted(found, key=lambda remedy: -remedy.context)

    def _harmless_changes(self) -> Iterator[_Change]:
        """They cost speed, images or other programs' room, but no precision."""
        config, memory = self._config, self._memory
        yield _NO_PADDING
        if config.model.vision:
            yield _NO_IMAGES
        limits = vars(config.scheduler)
        if smaller := {name: most for name, most in _SMALL_STEPS.items() if most < limits[name]}:
            yield _Change("smaller steps", smaller)
        if memory.spare is None and memory.allowed(config) < int(_MOST_UTILIZATION * memory.total):
            yield _Change("more of the card", {"gpu_memory_utilization": _MOST_UTILIZATION})

    def _on_more_cards(self, split: tuple[int, Fit] | None) -> Iterator[Remedy]:
        """With a narrower format too, where that takes fewer of them."""
        fewest = None
        for changes in ((), *((each,) for each in self._formats)):
            if fewest == 2:  # no split is smaller, and trying them all is slow
                return
            if changes or (split and split[1].context < self._least_context):
                planned = self._plan(changes)
                split = planned and fewest_ranks(planned[0], self._memory, self._least_context)
            if split is None or (fewest and split[0] >= fewest):
                continue
            fewest, fit = split
            if fewest <= self._config.args.tensor_parallel_size:
                return
            cards = _Change(f"{fewest} GPUs", {"tensor_parallel_size": fewest})
            yield _remedy((*changes, cards), fit.context)

    def _as_long_as_asked(self, changes: tuple[_Change, ...]) -> Remedy | None:
        if (planned := self._plan(changes)) is None:
            return None
        config, footprint = planned
        fit = footprint.fit(config, self._memory)
        return _remedy(changes, fit.context) if fit.fits else None

    def _shortened(self, changes: tuple[_Change, ...]) -> Remedy | None:
        """Without `max_model_len`, a start shortens the context by itself."""
        asked = self._config.args.max_model_len
        if asked is None or (planned := self._plan(changes)) is None:
            return None
        config, footprint = planned

        def is_too_long(length: int) -> bool:
            return not _fit(_with_context(config, length), footprint, self._memory).fits

        if not (longest := bisect.bisect(range(1, asked), False, key=is_too_long)):
            return None
        shorter = _Change("a shorter context", {"max_model_len": longest})
        return _remedy((*changes, shorter), longest)

    def _plan(self, changes: tuple[_Change, ...]) -> tuple[EngineConfig, Footprint] | None:
        """None if the engine would refuse them, as it does some formats for some models."""
        if sum(change in _FORMATS for change in changes) > 1:
            return None
        merged = _remedy(changes, 0)

        def footprint(config: EngineConfig) -> Footprint:
            args, unpadded = config.args, _NO_PADDING in changes
            key = args.quantization, args.kv_cache_dtype, args.language_model_only, unpadded
            if key not in self._footprints:
                self._footprints[key] = Footprint.of(config)
            return self._footprints[key]

        try:
            with envs.changed(merged.variables):
                args, device = replace(self._config.args, **merged.options), self._config.device
                config = resolve_config(args, device, footprint)
            return config, footprint(config)
        except ValueError:
            return None


def _with_context(config: EngineConfig, length: int) -> EngineConfig:
    args = copy(config.args)
    args.max_model_len = length
    return replace(config.fitted_to(length), args=args)


def _fit(config: EngineConfig, footprint: Footprint, memory: GpuMemory) -> Fit:
    return footprint.fit(with_default_steps(config, lambda _: footprint), memory)


def _remedy(changes: tuple[_Change, ...], context: int) -> Remedy:
    return Remedy(
        [change.what for change in changes],
        {name: value for change in changes for name, value in change.options.items()},
        {name: value for change in changes for name, value in change.variables.items()},
        context,
    )
