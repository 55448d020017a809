"""How many pages the KV cache has."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from vllm_rocm.cache_layout import CacheLayout
from vllm_rocm.config import EngineConfig
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.logger import logger
from vllm_rocm.platforms import host_memory
from vllm_rocm.platforms.host_memory import HostMemory

GIB = 2**30
_DEFAULT_UTILIZATION = 0.9
_CROWDED_UTILIZATION = 0.92  # on 16 GiB, the rest still holds a desktop
_DEFAULT_CACHE_SHARE = 1 / 4  # where the GPU's memory is the host's


@dataclass(frozen=True)
class GpuMemory:
    """What one rank finds."""

    free: int
    total: int
    # If the memory is the host's: what the host can spare. The driver's `free` knows nothing of
    # other programs there, and taking too much ends in swapping or a kill, not in an error.
    spare: int | None

    @staticmethod
    def now(config: EngineConfig, ranks_on_host: int = 1) -> "GpuMemory":
        spare = None
        if config.device.shares_host_memory:
            whole = host_memory.read().spare
            spare = min(whole, config.env.host_memory_bytes or whole) // ranks_on_host
        return GpuMemory(*torch.cuda.mem_get_info(), spare)

    @staticmethod
    def expected(device: DeviceSpec, *, present: bool) -> "GpuMemory":
        """With nothing else on the card. One that is not present has an idle host of its size."""
        size, spare = device.memory_bytes, None
        if device.shares_host_memory:
            spare = (host_memory.read() if present else HostMemory(size, size)).spare
        return GpuMemory(size, size, spare)

    @property
    def usable(self) -> int:
        return self.free if self.spare is None else min(self.free, self.spare)

    def allowed(self, config: EngineConfig) -> int:
        return min(int(self.total * _utilization(config)), self.usable)

    def margin(self, scratch: int) -> int:
        """For graphs, kernels that load later, and the fragments that other steps leave."""
        return min(GIB // 2, self.total // 50) + scratch // 4

    def for_cache(self, config: EngineConfig, taken: int, layout: CacheLayout) -> int:
        """Once all else has `taken` its part. By default it does not fill the host's memory."""
        left, args = self.allowed(config) - taken, config.args
        if self.spare is None or args.gpu_memory_utilization:
            return left
        asked = layout.pages_for(args.max_model_len or 0) * layout.page_bytes
        return min(left, max(asked, int(self.spare * _DEFAULT_CACHE_SHARE)))


def _utilization(config: EngineConfig) -> float:
    default = _CROWDED_UTILIZATION if config.is_crowded else _DEFAULT_UTILIZATION
    return config.args.gpu_memory_utilization or default


def asked_pages(config: EngineConfig, layout: CacheLayout) -> int:
    """0 unless an option gives the cache an exact size. A user's block is one in every layer."""
    if blocks := config.args.num_gpu_blocks_override:
        return blocks * layout.num_tables + layout.state_pages
    return (config.args.kv_cache_memory_bytes or 0) // layout.page_bytes


class GpuBudget:
    """Made before anything loads. It counts what the driver counts, libraries' memory too."""

    def __init__(
        self, config: EngineConfig, weight_bytes: int, layout: CacheLayout, ranks_on_host: int
    ) -> None:
        torch.cuda.empty_cache()
        self._config, self._layout, self._ranks_on_host = config, layout, ranks_on_host
        start = self._start = GpuMemory.now(config, ranks_on_host)
        if weight_bytes >= start.free:
            raise ValueError(
                f"The weights take {weight_bytes / GIB:.1f} GiB, but only "
                f"{start.free / GIB:.1f} GiB of the GPU are free. `vllm-rocm doctor` "
                "says what would fit."
            )
        cache_bytes = asked_pages(config, layout) * layout.page_bytes
        if start.spare is not None and weight_bytes + cache_bytes >= start.spare:
            raise ValueError(
                f"The weights{' and the KV cache' if cache_bytes else ''} take "
                f"{(weight_bytes + cache_bytes) / GIB:.1f} GiB. This GPU uses the host's memory, "
                f"of which only {start.spare / GIB:.1f} GiB can be spared for it. Stop other "
                "programs, run fewer replicas, or raise the memory limit of the container or job."
            )

    def left_for_cache(self, run_largest_step: Callable[[], None]) -> int:
        config, start = self._config, self._start
        self._check_utilization()
        torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved()
        run_largest_step()
        scratch = torch.cuda.memory_reserved() - idle
        now = GpuMemory.now(config, self._ranks_on_host)
        margin = start.margin(scratch)
        left = start.for_cache(config, start.free - now.free + margin, self._layout)
        return min(left, now.usable - margin)  # the host's programs may have grown meanwhile

    def _check_utilization(self) -> None:
        start, share = self._start, _utilization(self._config)
        wanted, is_given = int(start.total * share), self._config.args.gpu_memory_utilization
        message = f"gpu_memory_utilization={share} means {wanted / GIB:.1f} GiB, but only "
        # The slack is for this process's own context, which was there before the first reading.
        if wanted - start.free > 0.02 * start.total:
            message += f"{start.free / GIB:.1f} GiB of the GPU were free"
            if is_given:
                raise ValueError(f"{message}. Lower it, or stop what else uses the GPU.")
            logger.warning("%s. Using those.", message)
        elif is_given and start.spare is not None and wanted > start.spare:
            spare = f"{start.spare / GIB:.1f} GiB"
            logger.warning("%s%s of the host's memory can be spared. Using those.", message, spare)


def most_pages(config: EngineConfig, weight_bytes: int, layout: CacheLayout) -> int:
    """A number that the cache will not exceed, known before anything is loaded."""

    def unused() -> int:
        return GpuMemory.now(config).for_cache(config, weight_bytes, layout)

    pages = max(layout.pages_for(1), _pages(config, layout, unused)[0])
    if (size := pages * layout.page_bytes) > (total := config.device.memory_bytes):
        raise ValueError(
            f"A KV cache of {size / GIB:.1f} GiB does not fit in {total / GIB:.1f} GiB. "
            "Lower kv_cache_memory_bytes, num_gpu_blocks_override or VLLM_CPU_KVCACHE_SPACE."
        )
    return pages


def count_pages(config: EngineConfig, layout: CacheLayout, measure: Callable[[], int]) -> int:
    """`measure` gives the bytes that a GPU has left. It is called only if no option decides."""
    pages, remedy = _pages(config, layout, measure)
    tokens, wanted = layout.pool_of(pages).longest, config.model.max_model_len
    if not tokens:
        raise ValueError(f"No memory is left for the KV cache: {remedy}")
    if tokens < wanted:
        message = (
            f"The KV cache holds {tokens} tokens of one sequence, "
            f"fewer than max_model_len ({wanted})"
        )
        if config.args.max_model_len:
            raise ValueError(f"{message}: lower that, or {remedy}")
        logger.warning("%s, so the context is cut to that many. For more, %s.", message, remedy)
    return pages


def _pages(
    config: EngineConfig, layout: CacheLayout, measure: Callable[[], int]
) -> tuple[int, str]:
    """The number, and how to get more."""
    for option in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
        if getattr(config.args, option):
            return asked_pages(config, layout), f"raise {option}"
    if config.device.is_gpu:
        remedy = "raise gpu_memory_utilization, or lower max_num_batched_tokens or max_num_seqs"
        return useful_pages(config, layout, measure()), remedy
    room = int(config.env.cpu_kv_cache_gib * GIB)
    return useful_pages(config, layout, room), "raise VLLM_CPU_KVCACHE_SPACE"


def useful_pages(config: EngineConfig, layout: CacheLayout, room: int) -> int:
    """Of those in so many bytes. Whole prompts keep theirs only for the two steps in flight."""
    pages, limits = room // layout.page_bytes, config.scheduler
    if not config.model.needs_whole_prompts:
        return pages
    slots = limits.max_num_seqs * layout.pages_for(1)
    return min(pages, 2 * layout.pages_for(limits.max_num_batched_tokens) + slots)
