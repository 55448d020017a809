"""One model on one rank: what it needs, its kernels and its weights."""

from functools import cache, partial

import torch

from vllm_rocm.cache_layout import CacheLayout
from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.loading.context import dialect_for, layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.loading.survey import Survey, cache_layout, survey
from vllm_rocm.logger import logger
from vllm_rocm.models.registry import family_of
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.dispatch import Choices, Kernels, Wrap
from vllm_rocm.plan import SCRATCH_PAGE
from vllm_rocm.tuning.selector import Selector
from vllm_rocm.worker.memory import most_pages


def selector_for(
    config: EngineConfig, needs: Survey, layout: CacheLayout | None = None, pages: int = 0
) -> Selector:
    """By default for a cache that has only this model's layers, and all the memory left."""
    layout = layout or cache_layout(config, needs)
    pages = pages or most_pages(config, needs.weight_bytes, layout)
    return Selector(config, needs.operations, SCRATCH_PAGE + 1 + pages, layout.lanes[0])


class RankModel:
    def __init__(self, config: EngineConfig) -> None:
        """Takes no memory yet."""
        self._config = config
        # Encoded weights say what they need. Others are downloaded once they are known to fit.
        self._checkpoint = cache(partial(open_checkpoint, config))
        self.needs = survey(config, self._checkpoint() if dialect_for(config).is_stored else None)
        fewest_heads_last = sorted(self.needs.caches, key=lambda c: (-c.need.kv_heads, c.groups))
        self.target_parts = {
            layer.window: parts_to_fill(config.device, layer.need.kv_heads * layer.groups)
            for layer in fewest_heads_last
        }

    def load(
        self, group: Group, layout: CacheLayout, max_pages: int, wrap: Wrap | None = None
    ) -> None:
        config, spec = self._config, self._config.device
        # One verdict for all: ranks with different kernels could pick different experts.
        choices = Choices({}, {})
        if group.rank == 0:
            choices = selector_for(config, self.needs, layout, max_pages).choose()
        self.choices = group.exchange(choices)[0]
        waits = family_of(config.model).WAITS_FOR_DEVICE
        self.has_graphs = can_capture_graphs(config, self.choices) and not waits
        self._log_kernels()
        kernels = Kernels(Setup(spec, config.env), self.choices, wrap)
        sharers = group if config.args.tensor_parallel_size > 1 else Group()
        device, checkpoint = torch.device(spec.torch_device), self._checkpoint()
        ctx = layer_context(config, sharers, device, checkpoint, kernels)
        self.model, self.weights = load_model(config.model, checkpoint, ctx), ctx.weights
        assert {*ctx.declared.operations} == {*self.needs.operations}, "ranks declare alike"
        self._checkpoint.cache_clear()
        del ctx, checkpoint  # they keep files mapped
        self.weights.finish()
        group.exchange(None)  # loading takes each rank its own time, more than a collective waits

    def _log_kernels(self) -> None:
        config, spec = self._config, self._config.device
        for warning in self.choices.warnings() if spec.is_gpu else ():
            logger.warning("%s", warning)
        if config.is_crowded:
            step = config.scheduler.max_num_batched_tokens, config.scheduler.max_num_seqs
            logger.info(
                "The card is nearly full. A step has up to %d tokens and %d sequences", *step
            )
        used = self.choices.summary() | {
            "graphs": "on" if self.has_graphs else "off",
            "overlap": "on" if config.scheduler.overlap else "off",
        }
        listed = ", ".join(f"{name}={value}" for name, value in used.items())
        dtype = config.model.shape.dtype
        logger.info("Kernels on %s (%s) in %s: %s", spec.name, spec.arch, dtype, listed)


def can_capture_graphs(config: EngineConfig, choices: Choices) -> bool:
    return config.wants_graphs and choices.allow_graphs()
