"""Brings one rank up: kernels, weights, the KV cache, warm-up and graphs."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.logger import logger
from vllm_rocm.models.loader import load_model, open_checkpoint
from vllm_rocm.models.survey import Survey, survey
from vllm_rocm.plan import SCRATCH_BLOCK
from vllm_rocm.platforms import binding, dispatch
from vllm_rocm.platforms.site import TORCH
from vllm_rocm.tuning.selector import Selector
from vllm_rocm.worker.memory import GIB, GpuBudget, count_blocks, most_blocks
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import PrefixFinder
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up


def selector_for(config: EngineConfig, needs: Survey) -> Selector:
    blocks = SCRATCH_BLOCK + 1 + most_blocks(config, needs)
    return Selector(config, needs.use, blocks)


class Worker:
    def __init__(
        self,
        config: EngineConfig,
        group: Group,
        wrap: Callable[[LayerContext], Kernels] | None = None,
    ) -> None:
        """`wrap` may put kernels of its own around the chosen ones. Weights then stay plain."""
        started = time.perf_counter()
        spec, limits = config.device, config.scheduler
        self._gpu = torch.cuda.current_device() if spec.is_gpu else None
        # An FP8 checkpoint says what it needs. Others are downloaded once they are known to fit.
        checkpoint = cache(partial(open_checkpoint, config.args, config.model))
        stored_as_fp8 = config.model.quantization and not config.model.quantization.on_load
        needs = survey(config, checkpoint() if stored_as_fp8 else None)
        shape, self.weight_bytes = needs.use.shape, needs.weight_bytes
        budget = (
            GpuBudget(config.args.gpu_memory_utilization, needs.weight_bytes)
            if spec.is_gpu
            else None
        )

        most = min(group.exchange(most_blocks(config, needs)))
        longest = min(config.model.max_model_len, most * limits.block_size)
        # One verdict for all: ranks with different kernels could pick different experts.
        own = selector_for(config, needs).choose() if group.rank == 0 else {}
        chosen = self.by_site = group.exchange(own)[0]
        self.chosen = dispatch.summary(chosen)
        if spec.is_gpu and TORCH in self.chosen.get("fp8_linear", ""):
            logger.warning("Some FP8 GEMMs have no kernel here, and slowly widen whole weights")
        graphs = (
            dispatch.can_capture_graphs(spec, chosen, config.env) and not config.args.enforce_eager
        )
        switches = {
            "graphs": "on" if graphs else "off",
            "overlap": "on" if limits.overlap else "off",
        }
        listed = ", ".join(f"{name}={value}" for name, value in (self.chosen | switches).items())
        logger.info("Kernels on %s (%s) in %s: %s", spec.name, spec.arch, shape.dtype, listed)

        kernels = binding.bind_all(chosen, spec, needs.use, config.env)
        device = torch.device(spec.torch_device)
        ctx = LayerContext(kernels, needs.use, group, device, needs.is_fp8)
        if wrap is None:
            ctx.pack = binding.weight_packer(chosen)
        else:
            ctx.kernels = wrap(ctx)
        model = load_model(config.model, checkpoint(), ctx)
        ctx.finish()
        group.exchange(None)  # loading takes each rank its own time, more than a collective waits
        tables = SlotTables(limits.max_num_seqs, longest, limits.block_size, device)

        finder = None
        if dispatch.can_share_prefixes(chosen):
            finder = PrefixFinder(tables, needs.use, forced=bool(config.env.shared_prefix))

        def runner_with(num_blocks: int) -> ModelRunner:
            blocks = SCRATCH_BLOCK + 1 + num_blocks
            size = (shape.num_layers, 2, blocks, shape.num_kv_heads, limits.block_size)
            dtype = getattr(torch, shape.cache_dtype)
            kv_cache = torch.empty(*size, shape.head_size, dtype=dtype, device=device)
            fill = parts_to_fill(spec, shape.num_kv_heads)
            return ModelRunner(model, ctx.kernels, tables, kv_cache, fill, finder, group)

        def measure() -> int:
            assert budget is not None
            return budget.left_for_cache(lambda: warm_up(runner_with(0), limits, ()))

        # Memory that others freed meanwhile must not take the cache past what was planned for.
        counted = count_blocks(config, shape.kv_bytes_per_token, measure)
        self.num_blocks = min(most, *group.exchange(counted))
        self.runner = runner_with(self.num_blocks)
        if graphs:
            self.runner.capture_graphs(limits.max_num_seqs)
            torch.cuda.empty_cache()  # what the capture stream cached is of no use to the others
        if spec.is_gpu:
            warm_up(self.runner, limits, chosen)
        logger.info(
            "Ready in %.1f s: weights %.2f GiB, KV cache %.2f GiB for %d tokens",
            time.perf_counter() - started,
            self.weight_bytes / GIB,
            self.runner.kv_cache.nbytes / GIB,
            self.num_blocks * limits.block_size,
        )

    def close(self) -> None:
        """Give the memory back to the driver, not only to torch's allocator."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        del self.runner
        if self._gpu is not None:
            torch.cuda.empty_cache()
