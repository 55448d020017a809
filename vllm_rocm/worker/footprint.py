"""What a start would leave for the KV cache. It estimates what `GpuBudget` measures."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_rocm.cache_layout import CacheLayout
from vllm_rocm.config import DTYPE_BYTES, EngineConfig, scheduler_config
from vllm_rocm.loading.survey import Survey, cache_layout, survey
from vllm_rocm.worker.images import kept_tokens
from vllm_rocm.worker.memory import GIB, GpuMemory, asked_pages, useful_pages
from vllm_rocm.worker.scoring import slices

_LIBRARIES_BYTES = GIB // 2  # the code and workspaces of BLAS and of our kernels: an allowance
_RULING_BYTES = 11  # for each logit: its float32 copy, its mask, and their sum
_SCORING_BYTES = 10  # for each logit of the rows that are scored at once
_TOWER_WIDTHS = 24  # a tower holds about so many times the features that it is making
_SMALL_CARD_BYTES, _AMPLE_CACHE_BYTES = 32 * GIB, 3 * GIB


@dataclass(frozen=True)
class Fit:
    allowed_bytes: int
    weight_bytes: int
    working_bytes: int
    kv_cache_tokens: int
    max_model_len: int
    longest_sequence: int
    fits: bool
    state_tokens: int  # the room that each sequence's recurrent state takes, in tokens of KV

    @property
    def context(self) -> int:
        return min(self.max_model_len, self.longest_sequence)


@dataclass(frozen=True)
class Footprint:
    """The part that is slow to find. The context and the limits of a step do not change it."""

    model: Survey
    weight_bytes: int  # with a draft model's
    layout: CacheLayout

    @staticmethod
    def of(config: EngineConfig, model: Survey | None = None) -> "Footprint":
        """`model` is the config's survey, if that is at hand."""
        models = [model or survey(config), *([survey(config.draft)] if config.draft else [])]
        weights = sum(each.weight_bytes for each in models)
        return Footprint(models[0], weights, cache_layout(config, *models))

    def fit(self, config: EngineConfig, memory: GpuMemory) -> Fit:
        layout, allowed = self.layout, memory.allowed(config)
        scratch = _forward_bytes(config, self.model) + _sampling_bytes(config)
        working = _LIBRARIES_BYTES + self._slot_table_bytes(config, memory)
        if vision := config.model.vision:
            tokens = kept_tokens(config) + _TOWER_WIDTHS * vision.largest_tokens
            working += tokens * vision.width * DTYPE_BYTES[config.model.shape.dtype]
        working += scratch + memory.margin(scratch)
        asked, taken = asked_pages(config, layout), self.weight_bytes + working
        room = allowed - taken if asked else memory.for_cache(config, taken, layout)
        room = max(0, room)
        pages = min(room // layout.page_bytes, asked or useful_pages(config, layout, room))
        return Fit(
            allowed_bytes=allowed,
            weight_bytes=self.weight_bytes,
            working_bytes=working,
            kv_cache_tokens=layout.tokens_in(pages),
            max_model_len=config.model.max_model_len,
            longest_sequence=layout.pool_of(pages).longest,
            fits=pages >= max(asked, layout.pages_for(config.args.max_model_len or 1)),
            state_tokens=layout.state_pages * config.scheduler.block_size // layout.num_tables,
        )

    def _slot_table_bytes(self, config: EngineConfig, memory: GpuMemory) -> int:
        """Each sequence's tokens and pages, sized before the rest is measured."""
        layout, limits = self.layout, config.scheduler
        unused = max(0, memory.for_cache(config, self.model.weight_bytes, layout))
        pages = asked_pages(config, layout) or unused // layout.page_bytes
        longest = min(config.model.max_model_len, layout.pool_of(pages).longest)
        cells = longest + layout.num_tables * longest // limits.block_size + layout.state_pages
        return 4 * cells * (limits.max_num_seqs + 1)


def with_default_steps(
    config: EngineConfig, footprint_of: Callable[[EngineConfig], Footprint]
) -> EngineConfig:
    """Small ones where the usual ones would leave a small card too little for its KV cache."""
    usual, device = _with_steps(config, is_crowded=False), config.device
    if device.is_gpu and 0 < device.memory_bytes <= _SMALL_CARD_BYTES:
        with suppress(ValueError):  # a model that cannot be built gets its error later
            fit = footprint_of(usual).fit(usual, GpuMemory.expected(device, present=False))
            room = fit.allowed_bytes - fit.weight_bytes - fit.working_bytes
            if room < _AMPLE_CACHE_BYTES or not fit.fits:
                return _with_steps(config, is_crowded=True)
    return usual


def _with_steps(config: EngineConfig, *, is_crowded: bool) -> EngineConfig:
    limits = scheduler_config(config.args, config.env, config.device, config.model, is_crowded)
    draft = config.draft and replace(config.draft, scheduler=replace(limits, speculation=None))
    return replace(config, scheduler=limits, draft=draft, is_crowded=is_crowded)


def _forward_bytes(config: EngineConfig, model: Survey) -> int:
    """Of the largest step."""
    shape, tokens = config.model.shape, config.scheduler.max_num_batched_tokens
    activations = (3 * model.widest_mlp + 6 * shape.hidden_size) * tokens * DTYPE_BYTES[shape.dtype]
    return activations + max(each.scratch_bytes(tokens) for each in model.operations)


def _sampling_bytes(config: EngineConfig) -> int:
    """It adds to the forward pass, whose blocks torch keeps and which are mostly too small."""
    shape, rows = config.model.shape, config.scheduler.max_num_seqs
    scored = min(rows, next(slices(rows, shape.vocab_size)).stop)
    column_bytes = rows * (DTYPE_BYTES[shape.dtype] + _RULING_BYTES) + scored * _SCORING_BYTES
    return 0 if config.model.pooling else column_bytes * shape.vocab_size
