"""Which kernels may serve each operation: a pure function of device, model and flags."""

from dataclasses import dataclass

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env, Switch
from vllm_rocm.kernels import tiles
from vllm_rocm.kernels.interface import KernelUse

NATIVE, STREAM, MATRIX = "native", "native_stream", "native_matrix"
TRITON, ONEDNN, TORCH = "triton", "onednn", "torch"
_SKINNY_ROWS = ((1, 1), (2, 2), (3, 4), (5, 8), (9, 16))
_DECODE_ROWS = ((1, 16), (17, 0))


@dataclass(frozen=True)
class Site:
    """An operation, at the sizes for which one kernel is chosen."""

    operation: str
    rivals: tuple[str, ...]  # the default first. If none is left, the reference runs.
    rows: tuple[int, int] = (1, 0)  # fewest and most tokens; 0: no limit
    weight: tuple[int, int] | None = None

    @property
    def default(self) -> str:
        return self.rivals[0] if self.rivals else TORCH

    def covers(self, operation: str, rows: int, weight: tuple[int, ...] | None = None) -> bool:
        within = self.rows[0] <= rows <= (self.rows[1] or rows)
        return operation == self.operation and within and self.weight in (None, weight)

    def __str__(self) -> str:
        weight = f" {self.weight[0]}x{self.weight[1]}" if self.weight else ""
        rows = "" if self.rows == (1, 0) else f" rows {self.rows[0]}-{self.rows[1] or ''}"
        return self.operation + weight + rows


def sites(device: DeviceSpec, use: KernelUse, env: Env) -> list[Site]:
    """Where two cover a call, the later one serves it."""
    shape, group = use.shape, use.shape.num_heads // use.shape.num_kv_heads
    native = device.runs_native and shape.dtype != "float32"
    matrix = native and device.matrix_instructions is not None
    native_attention = (
        matrix and shape.head_size in (64, 128) and group <= 16 and use.block_size >= 16
    )
    # Triton's interpreter gets bfloat16 wrong.
    triton = device.runs_triton and (device.is_gpu or shape.dtype != "bfloat16")
    triton_attention = (
        triton and shape.head_size <= tiles.MAX_HEAD_SIZE and group <= tiles.MAX_HEADS_PER_KV_HEAD
    )
    onednn = device.runs_onednn and (
        shape.dtype == "float32" or (shape.dtype == "bfloat16" and device.has_bfloat16)
    )

    def rank(*rivals: tuple[str, bool, Switch]) -> tuple[str, ...]:
        """A forced kernel has no rival that is not forced too."""
        eligible = [(n, flag) for n, fits, flag in rivals if fits and not env.reference_kernels]
        forced = [name for name, flag in eligible if flag]
        # The interpreter is only for tests, so it has to be asked for.
        free = [n for n, flag in eligible if flag is None and (device.is_gpu or n != TRITON)]
        return tuple(forced or free)

    result = [Site("linear", rank((ONEDNN, onednn, env.onednn_linear)))]
    for weight in sorted(weight for weight in use.weights if weight[1] % 8 == 0):
        for rows in _SKINNY_ROWS:
            skinny = (
                (STREAM, native and rows[1] <= 4, env.skinny_gemm),
                (MATRIX, matrix, env.skinny_gemm),
            )
            if rank(*skinny):
                result.append(Site("linear", rank(*skinny, (TORCH, True, None)), rows, weight))
    decode = rank(
        (NATIVE, native_attention, env.native_attention),
        (TRITON, triton_attention, env.triton_decode_attention),
    )
    return [
        *result,
        Site("rms_norm", rank((TRITON, triton, env.triton_norm))),
        Site("rope_and_cache", rank((TRITON, triton, env.triton_rope))),
        Site("prefill_attention", rank((TRITON, triton_attention, env.triton_prefill_attention))),
        *(Site("decode_attention", decode, rows) for rows in _DECODE_ROWS),
        Site("silu_and_mul", rank((TRITON, triton, env.triton_activation))),
        Site("sample", rank((TRITON, triton, env.triton_sampler))),
    ]


def summary(chosen: dict[Site, str]) -> dict[str, str]:
    """By operation, the kernels that serve it at any size, joined by +."""
    names: dict[str, set[str]] = {}
    for site, name in chosen.items():
        names.setdefault(site.operation, set()).add(name)
    return {operation: "+".join(sorted(used)) for operation, used in names.items()}


def can_capture_graphs(device: DeviceSpec, chosen: dict[Site, str], env: Env) -> bool:
    # The reference attention reads the lengths on the host.
    decoders = {name for site, name in chosen.items() if site.operation == "decode_attention"}
    return device.is_gpu and env.graphs is not False and TORCH not in decoders
