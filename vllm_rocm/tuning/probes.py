"""The inputs on which a site's kernels are checked and timed, in the model's real shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import TOLERANCE, AttentionCase, attention_case, exact_linear
from vllm_rocm.kernels.decode_split import MAX_PARTS_PER_ROW, parts_to_fill
from vllm_rocm.kernels.interface import HeadNorm, KernelUse, encode_settings
from vllm_rocm.plan import Sampling
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.platforms.dispatch import Site

Calls = list[Callable[[], object]]
_LONGEST_WINDOW = 32768  # whose edge is checked
_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.7, seed=1),
    Sampling(temperature=1.0, top_p=0.5, seed=2**63),
    Sampling(temperature=1.5, top_k=20, top_p=0.9, min_p=0.01, seed=3),
)


@dataclass(frozen=True)
class Probe:
    outputs: Callable[[Kernel], list[Tensor]]  # compared, a row at a time, with the reference's
    timed: Callable[[Kernel], tuple[Calls, int]]  # calls, and the bytes that each must move
    tolerance: float
    reference: Kernel | None = None  # if not the operation's own


class Probes:
    def __init__(self, device: DeviceSpec, use: KernelUse, cache_blocks: int) -> None:
        """`cache_blocks` is at least the number that the real cache will have."""
        self._use, self._shape, self._cache_blocks = use, use.shape, cache_blocks
        self._fill = parts_to_fill(device, use.shape.num_kv_heads)
        self._device, self._dtype = (
            torch.device(device.torch_device),
            getattr(torch, use.shape.dtype),
        )
        self._tolerance = TOLERANCE[use.shape.dtype]

    def of(self, site: Site) -> Probe:
        probe: Probe = getattr(self, f"_{site.operation}")(site)
        return probe

    def _random(self, *size: int, seed: int = 0) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(seed)
        return torch.randn(size, generator=generator, device=self._device, dtype=self._dtype)

    def _cache(self, blocks: int) -> Tensor:
        size = (2, blocks, self._shape.num_kv_heads, self._use.block_size, self._shape.head_size)
        return torch.empty(size, device=self._device, dtype=self._dtype)

    def _linear(self, site: Site) -> Probe:
        assert site.weight is not None
        (n, k), (fewest, most) = site.weight, site.rows
        weight, x = self._random(n, k).mul_(k**-0.5), self._random(most, k, seed=1)

        def outputs(kernel: Kernel) -> list[Tensor]:
            results = kernel(x[:fewest], weight, self._random(n, seed=2)), kernel(x, weight, None)
            # In short runs, so that one wrong number among many shows.
            runs = (torch.cat([y, y[:, : -n % 64]], dim=1) for y in results)
            return [y.view(-1, 64) if n >= 64 else y for y in runs]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            copies = [weight.clone() for _ in range(copies_to_outlast_caches(weight.nbytes) - 1)]
            return [partial(kernel, x, w, None) for w in (weight, *copies)], weight.nbytes

        return Probe(outputs, timed, self._tolerance, exact_linear)

    def _rms_norm(self, site: Site) -> Probe:
        size = self._shape.hidden_size
        weight, x = self._random(size), self._random(3, size, seed=1)

        def outputs(kernel: Kernel) -> list[Tensor]:
            residual = self._random(3, size, seed=2)
            return [kernel(x, weight, 1e-5, None), kernel(x, weight, 1e-5, residual), residual]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many, residual = self._random(8192, size), self._random(8192, size, seed=1)
            return [partial(kernel, many, weight, 1e-5, residual)], 4 * many.nbytes

        return Probe(outputs, timed, self._tolerance)

    def _silu_and_mul(self, site: Site) -> Probe:
        size = 2 * self._use.mlp_size

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            many = self._random(4096, size)
            return [partial(kernel, many)], many.nbytes * 3 // 2

        return Probe(lambda kernel: [kernel(self._random(3, size))], timed, self._tolerance)

    def _rope_and_cache(self, site: Site) -> Probe:
        shape, block_size = self._shape, self._use.block_size
        weights = self._random(shape.head_size, seed=1), self._random(shape.head_size, seed=2)
        norm = HeadNorm(*weights, 1e-6) if self._use.head_norm else None

        def arguments(cache: Tensor, places: Tensor) -> tuple[Tensor, ...]:
            qkv = self._random(
                len(places), shape.num_heads + 2 * shape.num_kv_heads, shape.head_size
            )
            angles = self._random(len(places), shape.head_size // 2, seed=3).float() * 3
            return qkv, angles.cos(), angles.sin(), cache, places

        def outputs(kernel: Kernel) -> list[Tensor]:
            cache, last = self._cache(self._cache_blocks), self._cache_blocks * block_size - 1
            places = torch.tensor([0, last // 2, last], device=self._device).unique()
            cache[:, places // block_size] = math.nan
            qkv, *rest = arguments(cache, places)
            kernel(qkv, *rest, norm)
            return [
                qkv[:, : shape.num_heads],
                cache[:, places // block_size, :, places % block_size],
            ]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            qkv, *rest = arguments(
                self._cache(8192 // block_size), torch.arange(8192, device=self._device)
            )
            return [partial(kernel, qkv, *rest, norm)], 2 * qkv.nbytes

        return Probe(outputs, timed, self._tolerance)

    def _decode_attention(self, site: Site) -> Probe:
        typical = [2048] * 4 if site.rows[1] else list(range(1536, 0, -12))
        return self._attention([1100, 130, 33, 17, 15, *[1] * site.rows[0]], None, (typical, None))

    def _prefill_attention(self, site: Site) -> Probe:
        typical = [4096, 1024, 512, 512]
        return self._attention([300, 70, 17], [140, 70, 2], (typical, typical))

    def _attention(
        self,
        lens: list[int],
        query_lens: list[int] | None,
        typical: tuple[list[int], list[int] | None],
    ) -> Probe:
        heads, block_size = self._shape.num_heads, self._use.block_size

        def blocks_for(lens: list[int]) -> int:
            return sum(-(-length // block_size) for length in lens)

        def cases_for(window: int) -> list[AttentionCase]:
            past_window = [lens[0] + min(window, _LONGEST_WINDOW), *lens[1:]]
            needed = blocks_for(past_window)
            cache = self._cache(max(self._cache_blocks, needed))
            blocks = np.linspace(cache.shape[1] - 1, 0, needed).round().astype(int).tolist()
            case = attention_case(
                cache, heads, past_window, query_lens, window=window, fill=self._fill, blocks=blocks
            )
            if query_lens:
                return [case]
            # A large card cuts such short contexts so finely that no loop would repeat. So also
            # unsplit, and in the most parts that a row can have.
            return [
                case,
                case.split(past_window, 1),
                case.split([2**20, *lens[1:]], MAX_PARTS_PER_ROW),
            ]

        cases = [case for window in sorted(self._use.windows) for case in cases_for(window)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            cache = self._cache(blocks_for(typical[0]))
            case = attention_case(
                cache, heads, *typical, window=min(self._use.windows), fill=self._fill
            )
            out = case.query.new_empty(case.query.shape)
            copies = [cache.clone() for _ in range(copies_to_outlast_caches(cache.nbytes, 16) - 1)]
            calls: Calls = [
                partial(kernel, case.query, c, case.batch, case.params, out)
                for c in (cache, *copies)
            ]
            return calls, cache.nbytes + 2 * out.nbytes

        return Probe(lambda kernel: [case.run(kernel) for case in cases], timed, self._tolerance)

    def _sample(self, site: Site) -> Probe:
        table = np.zeros((len(_SAMPLINGS), 16), np.int32)  # aligned like the slot tables
        for row, values in zip(table, map(encode_settings, _SAMPLINGS), strict=True):
            row[: len(values)] = values
        settings = torch.from_numpy(table).to(self._device)

        def arguments(rows: int) -> tuple[Tensor, ...]:
            positions = torch.arange(rows, dtype=torch.int32, device=self._device)
            logits = self._random(rows, self._shape.vocab_size) * 3
            return logits, settings, positions % len(_SAMPLINGS), positions

        def outputs(kernel: Kernel) -> list[Tensor]:
            logits, *rest = arguments(8)
            logits[-1, -1] = math.nan
            return [kernel(x, *rest)[:, None] for x in (logits, logits.float())]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            logits, *rest = arguments(128)
            return [partial(kernel, logits, *rest)], logits.nbytes

        return Probe(outputs, timed, tolerance=0.0)
