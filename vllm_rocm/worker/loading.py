"""One model on one rank: what it needs, its kernels and its weights."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.loading.survey import Survey, survey
from vllm_rocm.logger import logger
from vllm_rocm.plan import SCRATCH_BLOCK
from vllm_rocm.platforms import binding, dispatch
from vllm_rocm.platforms.site import TORCH
from vllm_rocm.tuning.selector import Selector
from vllm_rocm.worker.memory import most_blocks

Wrap = Callable[[LayerContext], Kernels]


def selector_for(config: EngineConfig, needs: Survey, blocks: int | None = None) -> Selector:
    return Selector(config, needs.use, SCRATCH_BLOCK + 1 + (blocks or most_blocks(config, needs)))


class ModelOnRank:
    def __init__(self, config: EngineConfig) -> None:
        """Takes no memory yet."""
        self._config = config
        # An FP8 checkpoint says what it needs. Others are downloaded once they are known to fit.
        self._checkpoint = cache(partial(open_checkpoint, config.args, config.model))
        stored_as_fp8 = config.model.quantization and not config.model.quantization.on_load
        self.needs = survey(config, self._checkpoint() if stored_as_fp8 else None)
        self.shape = self.needs.use.shape
        self.fill = parts_to_fill(config.device, self.shape.num_kv_heads)

    def load(self, group: Group, most: int, wrap: Wrap | None = None) -> None:
        """The cache will not exceed `most` blocks."""
        config, needs, spec = self._config, self.needs, self._config.device
        # One verdict for all: ranks with different kernels could pick different experts.
        own = selector_for(config, needs, most).choose() if group.rank == 0 else {}
        chosen = self.by_site = group.exchange(own)[0]
        self.chosen = dispatch.summary(chosen)
        if spec.is_gpu and TORCH in self.chosen.get("fp8_linear", ""):
            logger.warning("Some FP8 GEMMs have no kernel here, and slowly widen whole weights")
        self.has_graphs = (
            dispatch.can_capture_graphs(spec, chosen, config.env) and not config.args.enforce_eager
        )
        switches = {
            "graphs": "on" if self.has_graphs else "off",
            "overlap": "on" if config.scheduler.overlap else "off",
        }
        listed = ", ".join(f"{name}={value}" for name, value in (self.chosen | switches).items())
        logger.info("Kernels on %s (%s) in %s: %s", spec.name, spec.arch, self.shape.dtype, listed)

        kernels = binding.bind_all(chosen, spec, needs.use, config.env)
        sharers = group if config.args.tensor_parallel_size > 1 else Group()
        device = torch.device(spec.torch_device)
        ctx = LayerContext(kernels, needs.use, sharers, device, needs.is_fp8)
        ctx.folded = dispatch.folded_weights(chosen)
        if wrap is None:
            ctx.pack = binding.weight_packer(chosen)
        else:
            ctx.kernels = wrap(ctx)
        self.model, self.kernels = load_model(config.model, self._checkpoint(), ctx), ctx.kernels
        self._checkpoint.cache_clear()
        ctx.finish()
        group.exchange(None)  # loading takes each rank its own time, more than a collective waits

    def empty_cache(self, num_blocks: int, layers: int | None = None) -> Tensor:
        shape, blocks = self.shape, SCRATCH_BLOCK + 1 + num_blocks
        block = (shape.num_kv_heads, self._config.scheduler.block_size, shape.head_size)
        dtype, device = getattr(torch, shape.cache_dtype), self._config.device.torch_device
        return torch.empty(
            layers or shape.num_layers, 2, blocks, *block, dtype=dtype, device=device
        )
