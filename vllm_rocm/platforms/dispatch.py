"""Which kernels may serve each operation: a pure function of device, model and flags."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env, Switch
from vllm_rocm.kernels import tiles
from vllm_rocm.kernels.fp8 import BLOCK
from vllm_rocm.kernels.gemm_tiles import most_ungrouped_tokens
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.platforms.launch_shapes import launch_shapes
from vllm_rocm.platforms.site import MATRIX, NATIVE, ONEDNN, SCALED_MM, STREAM, TORCH, TRITON, Site

# Each ends a range of tokens that has a kernel of its own.
_SKINNY_ENDS = (1, 2, 4, 8, 16)
_MIDDLE_ENDS = (16, 32, 64)  # past these, the vendor's library has no rival
_FP8_ENDS = (1, 4, 16, 32, 64, 128, 256, 512, 1024)
_DECODE_ENDS = (16,)
_TOKENS_PER_EXPERT_ENDS = (8, 16, 32)
# Their references read lengths or routes on the host.
_REFERENCES_THAT_WAIT = ("decode_attention", "experts", "fp8_experts")


def sites(device: DeviceSpec, use: KernelUse, env: Env) -> list[Site]:
    rules = _Rules(device, use, env)
    gemms = [*rules.gemms(), *rules.fp8_gemms(), *rules.folded_gemms()]
    return [*gemms, *rules.experts(), *rules.others()]


def summary(chosen: dict[Site, str]) -> dict[str, str]:
    """By operation, the kernels that serve it at any size, joined by +."""
    names: dict[str, set[str]] = {}
    for site, name in chosen.items():
        names.setdefault(site.operation, set()).add(name.partition("/")[0])
    return {operation: "+".join(sorted(used)) for operation, used in names.items()}


def can_capture_graphs(device: DeviceSpec, chosen: dict[Site, str], env: Env) -> bool:
    names = {name for site, name in chosen.items() if site.operation in _REFERENCES_THAT_WAIT}
    return device.is_gpu and env.graphs is not False and TORCH not in names


def may_reduce_over_pcie(device: DeviceSpec, env: Env) -> bool:
    """Between Radeons, a write over PCIe may linger in a buffer that RCCL flushes and we cannot.
    A stale sum would be too rare for the check to see.
    """
    return device.platform != "rocm" or bool(env.custom_all_reduce)


def can_share_prefixes(chosen: dict[Site, str]) -> bool:
    """The reference decoding could not take in the results."""
    used = summary(chosen)
    return used.get("shared_prefix") == TRITON and TORCH not in used["decode_attention"]


def folded_weights(chosen: dict[Site, str]) -> set[tuple[int, int] | None]:
    """The reference would be slower than the kernels that it stands in for."""
    return {
        s.weight for s, name in chosen.items() if (s.operation, name) == ("folded_linear", NATIVE)
    }


def weight_layout(device: DeviceSpec, use: KernelUse, env: Env) -> KernelUse:
    """Adds how the weights are to be held."""
    on_amd = device.platform == "rocm"
    # A CPU has no quick way to widen, so it does that once, unless a flag asks for FP8 kernels.
    asked = use.shape.activations_fp8 or env.triton_fp8_gemm
    return replace(
        use,
        pads_experts=on_amd if env.moe_padding is None else env.moe_padding,
        pads_fp8=on_amd if env.fp8_padding is None else env.fp8_padding,
        widens_on_load=not (device.is_gpu or asked),
    )


def _ranges(ends: Iterable[int]) -> list[tuple[int, int]]:
    """The last has no limit."""
    return [(before + 1, end) for before, end in itertools.pairwise([0, *sorted(set(ends)), 0])]


@dataclass(frozen=True)
class _Rules:
    device: DeviceSpec
    use: KernelUse
    env: Env

    @property
    def _native(self) -> bool:
        return self.device.runs_native and self.use.shape.dtype != "float32"

    @property
    def _matrix(self) -> bool:
        return self._native and self.device.matrix_instructions is not None

    @property
    def _triton(self) -> bool:
        """Triton's interpreter gets bfloat16 wrong."""
        device = self.device
        return device.runs_triton and (device.is_gpu or self.use.shape.dtype != "bfloat16")

    @property
    def _multiplies_fp8(self) -> bool:
        """False if a flag quantizes the activations on a card that cannot multiply them."""
        device = self.device
        return not (self.use.shape.activations_fp8 and device.is_gpu and device.fp8_format is None)

    def _rank(self, *rivals: tuple[str, bool, Switch]) -> tuple[str, ...]:
        """A forced kernel has no rival that is not forced too."""
        eligible = [
            (n, flag) for n, fits, flag in rivals if fits and not self.env.reference_kernels
        ]
        forced = [name for name, flag in eligible if flag]
        # The interpreter is only for tests, so it has to be asked for.
        free = [n for n, flag in eligible if flag is None and (self.device.is_gpu or n != TRITON)]
        return tuple(forced or free)

    def _with_launch_shapes(self, site: Site) -> Site:
        if TRITON not in site.rivals:
            return site
        shapes = launch_shapes(site, self.device, self.use, search=False)
        return replace(site, rivals=tuple(dict.fromkeys([*site.rivals, *shapes])))

    def gemms(self) -> Iterator[Site]:
        device, env, dtype = self.device, self.env, self.use.shape.dtype
        onednn = device.runs_onednn and (
            dtype == "float32" or (dtype == "bfloat16" and device.has_bfloat16)
        )
        yield Site("linear", self._rank((ONEDNN, onednn, env.onednn_linear)))
        for weight in sorted(weight for weight in self.use.weights if weight[1] % 8 == 0):
            for rows in _ranges(_SKINNY_ENDS)[:-1]:
                skinny = (
                    (STREAM, self._native and rows[1] <= 4, env.skinny_gemm),
                    (MATRIX, self._matrix, env.skinny_gemm),
                )
                if self._rank(*skinny):
                    yield Site("linear", self._rank(*skinny, (TORCH, True, None)), rows, weight)
            middle = (TRITON, self._triton and dtype != "float32", env.triton_gemm)
            for rows in _ranges(_MIDDLE_ENDS)[1:-1] if self._rank(middle) else ():
                rivals = self._rank(middle, (TORCH, True, None))
                yield self._with_launch_shapes(Site("linear", rivals, rows, weight))

    def fp8_gemms(self) -> Iterator[Site]:
        env, multiplies = self.env, self._multiplies_fp8
        for (n, k), block_rows in sorted(self.use.fp8_weights.items()):
            for rows in _ranges(_FP8_ENDS):
                skinny = self._native and 0 < rows[1] <= 16 and k % 16 == 0
                rivals = self._rank(
                    (STREAM, skinny and rows[1] == 1, env.skinny_gemm),
                    (MATRIX, skinny and self._matrix and multiplies, env.skinny_gemm),
                    (TRITON, self._triton and multiplies, env.triton_fp8_gemm),
                    (SCALED_MM, self._takes_scales(n, k, block_rows), env.scaled_mm),
                )
                yield self._with_launch_shapes(Site("fp8_linear", rivals, rows, (n, k)))

    def folded_gemms(self) -> Iterator[Site]:
        """They stand in for several kernels, and so give way to any flag that names one."""
        env, use = self.env, self.use
        named = (env.triton_norm, env.triton_activation, env.triton_fp8_gemm, env.scaled_mm)
        free = env.skinny_gemm is not False and all(flag is None for flag in named)
        for weight in sorted(use.foldable):
            quantizes = weight in use.fp8_weights and env.fp8_activations
            fits = self._native and weight[0] % 8 == weight[1] % 16 == 0 and not quantizes
            if rivals := self._rank(
                (NATIVE, fits and (free or bool(env.folded_gemm)), env.folded_gemm)
            ):
                yield Site("folded_linear", rivals, (1, 1), weight)

    def _takes_scales(self, n: int, k: int, block_rows: int) -> bool:
        shape, scales = self.use.shape, self.device.scaled_mm
        if not (shape.activations_fp8 and shape.dtype == "bfloat16"):
            return False
        if shape.activations_fp8.blockwise:
            return "block" in scales and block_rows == BLOCK and n % BLOCK == k % (4 * BLOCK) == 0
        return "channel" in scales and n % 16 == k % 16 == 0

    def experts(self) -> Iterator[Site]:
        flag = self.env.triton_moe
        if self.use.experts:
            yield Site("route", self._rank((TRITON, self._triton, flag)))
        for operation, experts in sorted(self.use.experts.items()):
            fits = self._triton and (operation == "experts" or self._multiplies_fp8)
            ends = (load * experts.count // experts.top_k for load in _TOKENS_PER_EXPERT_ENDS)
            for rows in _ranges([most_ungrouped_tokens(experts.count, experts.top_k), *ends]):
                yield self._with_launch_shapes(
                    Site(operation, self._rank((TRITON, fits, flag)), rows)
                )

    def others(self) -> Iterator[Site]:
        use, env, shape = self.use, self.env, self.use.shape
        size, group = shape.head_size, shape.num_heads // shape.num_kv_heads
        native = self._matrix and size in (64, 128) and group <= 16 and use.block_size >= 16
        flash = (
            self._triton and size <= tiles.MAX_HEAD_SIZE and group <= tiles.MAX_HEADS_PER_KV_HEAD
        )

        def triton(flag: Switch, fits: bool = self._triton) -> tuple[str, ...]:
            return self._rank((TRITON, fits, flag))

        if use.rms_norm:
            yield Site("rms_norm", triton(env.triton_norm))
        yield Site("rope_and_cache", triton(env.triton_rope, self._triton and size % 2 == 0))
        yield Site("prefill_attention", triton(env.triton_prefill_attention, flash))
        decode = self._rank(
            (NATIVE, native, env.native_attention), (TRITON, flash, env.triton_decode_attention)
        )
        yield from (Site("decode_attention", decode, rows) for rows in _ranges(_DECODE_ENDS))
        if rivals := triton(env.shared_prefix, flash and bool(decode) and use.may_share_prefixes):
            yield Site("shared_prefix", rivals)
        if use.gated:
            yield Site("silu_and_mul", triton(env.triton_activation))
        if use.fp8_weights and shape.activations_fp8:
            yield Site("quantize", triton(env.triton_activation))
        yield Site("sample", triton(env.triton_sampler))
