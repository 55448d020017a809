"""Brings one rank up: kernels, weights, the KV cache, warm-up and graphs."""

import time

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.logger import logger
from vllm_rocm.models.loader import load_model
from vllm_rocm.plan import SCRATCH_BLOCK
from vllm_rocm.platforms import binding, dispatch
from vllm_rocm.worker.graphs import graph_sizes
from vllm_rocm.worker.memory import GIB, GpuBudget, count_blocks
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up


class Worker:
    def __init__(self, config: EngineConfig, group: Group) -> None:
        started = time.perf_counter()
        spec, shape, limits = config.device, config.model.shape, config.scheduler
        self._is_gpu = spec.is_gpu
        device, dtype = torch.device(spec.torch_device), getattr(torch, shape.dtype)
        ranked = dispatch.candidates(spec, shape, config.env)
        self.chosen = {operation: names[0] for operation, names in ranked.items()}
        kernels = Kernels(
            **{
                op: binding.bind(op, name, spec, shape, config.env)
                for op, name in self.chosen.items()
            }
        )
        graphs = dispatch.can_capture_graphs(spec, self.chosen, config.env)
        graphs &= not config.args.enforce_eager
        logger.info(
            "Kernels on %s (%s) in %s: %s, graphs=%s, overlap=%s",
            spec.name,
            spec.arch,
            shape.dtype,
            ", ".join(f"{operation}={name}" for operation, name in self.chosen.items()),
            "on" if graphs else "off",
            "on" if limits.overlap else "off",
        )

        budget = GpuBudget(config.args.gpu_memory_utilization) if spec.is_gpu else None
        ctx = LayerContext(kernels, group, dtype, device)
        model = load_model(config.args, config.model, ctx)
        self.weight_bytes = sum(weight.target.nbytes for weight in ctx.weights.values())
        tables = SlotTables(
            limits.max_num_seqs, config.model.max_model_len, limits.block_size, device
        )
        kv_heads = max(1, shape.num_kv_heads // group.size)

        def runner_with(num_blocks: int) -> ModelRunner:
            blocks = (SCRATCH_BLOCK + 1 + num_blocks, kv_heads, limits.block_size, shape.head_size)
            cache = ctx.empty(shape.num_layers, 2, *blocks)
            return ModelRunner(model, kernels, tables, cache, parts_to_fill(spec, kv_heads))

        def measure() -> int:
            assert budget is not None
            return budget.left_for_cache(lambda: warm_up(runner_with(0), config))

        bytes_per_token = shape.kv_bytes_per_token * kv_heads // shape.num_kv_heads
        self.num_blocks = count_blocks(config, bytes_per_token, measure)
        self.runner = runner_with(self.num_blocks)
        if graphs:
            self.runner.capture_graphs(graph_sizes(limits.max_num_seqs))
            torch.cuda.empty_cache()  # what the capture stream cached is of no use to the others
        if spec.is_gpu:
            warm_up(self.runner, config)
        logger.info(
            "Ready in %.1f s: weights %.2f GiB, KV cache %.2f GiB for %d tokens",
            time.perf_counter() - started,
            self.weight_bytes / GIB,
            self.runner.kv_cache.nbytes / GIB,
            self.num_blocks * limits.block_size,
        )

    def close(self) -> None:
        """Give the memory back to the driver, not only to torch's allocator."""
        if self._is_gpu:
            torch.cuda.synchronize()
        del self.runner
        if self._is_gpu:
            torch.cuda.empty_cache()
