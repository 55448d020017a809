"""How many KV blocks there are."""

from collections.abc import Callable

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.logger import logger
from vllm_rocm.models.survey import Survey

GIB = 2**30
DEFAULT_UTILIZATION = 0.9


class GpuBudget:
    """Made before anything loads. It counts what the driver counts, libraries' memory too."""

    def __init__(self, utilization: float | None, weight_bytes: int) -> None:
        torch.cuda.empty_cache()
        self._free_at_start, self._total = torch.cuda.mem_get_info()
        self._utilization = utilization
        if weight_bytes >= self._free_at_start:
            raise ValueError(
                f"The weights take {weight_bytes / GIB:.1f} GiB, but only "
                f"{self._free_at_start / GIB:.1f} GiB of the GPU are free. `vllm-rocm doctor` "
                "names the tensor_parallel_size that fits."
            )

    def left_for_cache(self, run_largest_step: Callable[[], None]) -> int:
        share = self._utilization or DEFAULT_UTILIZATION
        allowed = int(self._total * share)
        # The slack is for this process's own context, which was there before the first reading.
        if allowed - self._free_at_start > 0.02 * self._total:
            message = (
                f"gpu_memory_utilization={share} means {allowed / GIB:.1f} GiB, "
                f"but only {self._free_at_start / GIB:.1f} GiB of the GPU were free"
            )
            if self._utilization is not None:
                raise ValueError(f"{message}. Lower it, or stop what else uses the GPU.")
            logger.warning("%s. Using those.", message)
        torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved()
        run_largest_step()
        scratch = torch.cuda.memory_reserved() - idle
        used = self._free_at_start - torch.cuda.mem_get_info()[0]
        # For graphs, kernels that load later, and the fragments that steps of other sizes leave.
        margin = min(GIB // 2, self._total // 50) + scratch // 4
        return min(allowed, self._free_at_start) - used - margin


def most_blocks(config: EngineConfig, needs: Survey) -> int:
    """A number that the cache will not exceed, known before anything is loaded."""

    def unused() -> int:
        free, total = torch.cuda.mem_get_info()
        share = config.args.gpu_memory_utilization or DEFAULT_UTILIZATION
        return min(int(total * share), free) - needs.weight_bytes

    token_bytes = needs.use.shape.kv_bytes_per_token
    blocks = max(1, _blocks(config, token_bytes, unused)[0])
    size = blocks * config.scheduler.block_size * token_bytes
    if size > (total := config.device.memory_bytes):
        raise ValueError(
            f"A KV cache of {size / GIB:.1f} GiB does not fit in {total / GIB:.1f} GiB. "
            "Lower kv_cache_memory_bytes, num_gpu_blocks_override or VLLM_CPU_KVCACHE_SPACE."
        )
    return blocks


def count_blocks(config: EngineConfig, bytes_per_token: int, measure: Callable[[], int]) -> int:
    """`measure` gives the bytes that a GPU has left. It is called only if no option decides."""
    blocks, remedy = _blocks(config, bytes_per_token, measure)
    tokens, wanted = blocks * config.scheduler.block_size, config.model.max_model_len
    if blocks < 1:
        raise ValueError(f"No memory is left for the KV cache: {remedy}")
    if tokens < wanted:
        message = f"The KV cache holds {tokens} tokens, fewer than max_model_len ({wanted})"
        if config.args.max_model_len:
            raise ValueError(f"{message}: lower that, or {remedy}")
        logger.warning("%s. Longer requests will fail; for them, %s.", message, remedy)
    return blocks


def _blocks(
    config: EngineConfig, bytes_per_token: int, measure: Callable[[], int]
) -> tuple[int, str]:
    """The number, and how to get more."""
    args, block_bytes = config.args, bytes_per_token * config.scheduler.block_size
    if args.num_gpu_blocks_override:
        return args.num_gpu_blocks_override, "raise num_gpu_blocks_override"
    if args.kv_cache_memory_bytes:
        return args.kv_cache_memory_bytes // block_bytes, "raise kv_cache_memory_bytes"
    if config.device.is_gpu:
        return (
            measure() // block_bytes,
            "raise gpu_memory_utilization, or lower max_num_batched_tokens",
        )
    return int(config.env.cpu_kv_cache_gib * GIB) // block_bytes, "raise VLLM_CPU_KVCACHE_SPACE"
