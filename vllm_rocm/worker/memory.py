"""How many KV blocks there are."""

from collections.abc import Callable

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.logger import logger

GIB = 2**30
_DEFAULT_UTILIZATION = 0.9


class GpuBudget:
    """Made before the weights load. It counts what the driver counts, libraries' memory too."""

    def __init__(self, utilization: float | None) -> None:
        torch.cuda.empty_cache()
        self._free_at_start, self._total = torch.cuda.mem_get_info()
        self.allowed = int(self._total * (utilization or _DEFAULT_UTILIZATION))
        self._must_be_free = utilization is not None
        self._utilization = utilization or _DEFAULT_UTILIZATION

    def left_for_cache(self, run_largest_step: Callable[[], None]) -> int:
        # This process's own context was there before the first reading, and counts as used.
        shortfall = self.allowed - self._free_at_start
        if shortfall > 0.02 * self._total:
            message = (
                f"gpu_memory_utilization={self._utilization} means {self.allowed / GIB:.1f} GiB, "
                f"but only {self._free_at_start / GIB:.1f} GiB of the GPU were free"
            )
            if self._must_be_free:
                raise ValueError(f"{message}. Lower it, or stop what else uses the GPU.")
            logger.warning("%s. Using those.", message)
        torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved()
        run_largest_step()
        scratch = torch.cuda.memory_reserved() - idle
        used = self._free_at_start - torch.cuda.mem_get_info()[0]
        # For graphs, kernels that load later, and the fragments that steps of other sizes leave.
        margin = min(GIB // 2, self._total // 50) + scratch // 4
        return min(self.allowed, self._free_at_start) - used - margin


def count_blocks(config: EngineConfig, bytes_per_token: int, measure: Callable[[], int]) -> int:
    """`measure` gives the bytes that a GPU has left. It is called only if no option decides."""
    args, block_size = config.args, config.scheduler.block_size
    if args.num_gpu_blocks_override:
        blocks, remedy = args.num_gpu_blocks_override, "raise num_gpu_blocks_override"
    else:
        if args.kv_cache_memory_bytes:
            size, remedy = args.kv_cache_memory_bytes, "raise kv_cache_memory_bytes"
        elif config.device.is_gpu:
            size, remedy = (
                measure(),
                "raise gpu_memory_utilization, or lower max_num_batched_tokens",
            )
        else:
            size, remedy = int(config.env.cpu_kv_cache_gib * GIB), "raise VLLM_CPU_KVCACHE_SPACE"
        blocks = size // (bytes_per_token * block_size)
    tokens, wanted = blocks * block_size, config.model.max_model_len
    if blocks < 1:
        raise ValueError(f"No memory is left for the KV cache: {remedy}")
    if tokens < wanted:
        message = f"The KV cache holds {tokens} tokens, fewer than max_model_len ({wanted})"
        if args.max_model_len:
            raise ValueError(f"{message}: lower that, or {remedy}")
        logger.warning("%s. Longer requests will fail; for them, %s.", message, remedy)
    return blocks
