"""Every environment variable, as one typed table. It is read when an engine starts."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.logger import warn_once

# None: the engine chooses. True: use the path wherever it is eligible. False: never use it.
Switch = bool | None

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def _boolean(value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise ValueError("expected 1 or 0")
    return _BOOLEANS[value.lower()]


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        raise ValueError("expected one of " + ", ".join(choices))

    return parse


def _gibibytes(value: str) -> float:
    return checks.number("the size in GiB", float(value), 0, 2**20, above_low=True)


def _seconds(value: str) -> float:
    return checks.number("the time in seconds", float(value), 0, 10**6, above_low=True)


def _count(value: str) -> int:
    return checks.integer("the count", int(value), 1)


def _path(value: str) -> Path:
    return Path(os.path.expanduser(value))


def _archs(value: str) -> tuple[str, ...]:
    archs = tuple(value.replace(";", " ").replace(",", " ").split())
    if not all(re.fullmatch(r"gfx[\w:+-]+", arch) for arch in archs):
        raise ValueError("expected targets like gfx942;gfx1100")
    return archs


def _variable(*names: str, parse: Callable[[str], Any], default: Any = None, doc: str) -> Any:
    return field(default=default, metadata={"names": names, "parse": parse, "doc": doc})


def _switch(*names: str, doc: str) -> Any:
    return _variable(*names, parse=_boolean, doc=doc)


@dataclass(frozen=True)
class Env:
    native_attention: Switch = _switch(
        "VLLM_USE_ROCM_CUSTOM_PAGED_ATTN",
        "VLLM_ROCM_CUSTOM_PAGED_ATTN",
        doc="Native paged attention on matrix cores, for decoding.",
    )
    skinny_gemm: Switch = _switch(
        "VLLM_USE_ROCM_SKINNY_GEMM",
        "VLLM_ROCM_USE_SKINNY_GEMM",
        doc="Native GEMMs for 1 to 16 tokens, FP8 ones too.",
    )
    folded_gemm: Switch = _switch(
        "VLLM_ROCM_FOLDED_GEMM",
        doc="For one token, a native GEMM that includes the norm and the activation, and does not "
        "quantize its input. Unset: unless a flag names a kernel that it would stand in for.",
    )
    triton_prefill_attention: Switch = _switch(
        "VLLM_USE_TRITON_FLASH_ATTN", doc="Triton paged flash attention for prompts."
    )
    triton_decode_attention: Switch = _switch(
        "VLLM_ROCM_TRITON_DECODE_ATTN", doc="Triton split attention for decoding."
    )
    shared_prefix: Switch = _switch(
        "VLLM_ROCM_SHARED_PREFIX_ATTN",
        doc="Rows that share leading blocks read them once. It needs a decode kernel other "
        "than the reference. Unset: in the steps where that pays.",
    )
    triton_norm: Switch = _switch("VLLM_ROCM_TRITON_NORM", doc="Fused residual add and RMS norm.")
    triton_rope: Switch = _switch(
        "VLLM_ROCM_TRITON_ROPE", doc="Fused query and key norm, rotary and cache write."
    )
    triton_activation: Switch = _switch(
        "VLLM_ROCM_TRITON_ACTIVATION", doc="Fused SiLU and multiply, and quantizing to FP8."
    )
    triton_sampler: Switch = _switch(
        "VLLM_ROCM_TRITON_SAMPLER", doc="The one-kernel sampler, with no sort and no host sync."
    )
    triton_moe: Switch = _switch(
        "VLLM_ROCM_TRITON_MOE", doc="Fused routing and grouped GEMMs for experts."
    )
    triton_gemm: Switch = _switch(
        "VLLM_ROCM_TRITON_GEMM", doc="The Triton GEMM for 17 to 64 tokens."
    )
    triton_fp8_gemm: Switch = _switch("VLLM_ROCM_TRITON_FP8_GEMM", doc="The Triton FP8 GEMM.")
    scaled_mm: Switch = _switch(
        "VLLM_ROCM_SCALED_MM", doc="The vendor's FP8 GEMM, wherever it takes the scales."
    )
    fp8_activations: Switch = _switch(
        "VLLM_ROCM_FP8_ACTIVATIONS",
        doc="FP8 layers quantize their inputs. With 0, the GEMMs widen the weights instead.",
    )
    moe_padding: Switch = _switch(
        "VLLM_MOE_PADDING", "VLLM_ROCM_MOE_PADDING", doc="Pad the rows of experts. Unset: on AMD."
    )
    fp8_padding: Switch = _switch(
        "VLLM_FP8_PADDING",
        "VLLM_ROCM_FP8_PADDING",
        doc="Pad the rows of dense FP8 weights. Unset: on AMD.",
    )
    onednn_linear: Switch = _switch(
        "VLLM_ROCM_ONEDNN_LINEAR", doc="On an x86 CPU, GEMMs go through oneDNN, on packed weights."
    )
    custom_all_reduce: Switch = _switch(
        "VLLM_ROCM_CUSTOM_ALL_REDUCE",
        doc="The native all-reduce, up to 32 MiB. Unset: at the sizes where it beats RCCL, and "
        "on AMD only over xGMI.",
    )
    early_launch: Switch = _switch(
        "VLLM_ROCM_EARLY_LAUNCH",
        doc="On NVIDIA cards from the H100 on, a kernel starts before the last one has ended. "
        "It holds for all engines of a process.",
    )
    graphs: Switch = _switch("VLLM_ROCM_GRAPHS", doc="Decode steps replay captured graphs.")
    overlap: Switch = _switch(
        "VLLM_ROCM_OVERLAP", doc="A step is queued before the last one's tokens reach the host."
    )
    reference_kernels: bool = _variable(
        "VLLM_ROCM_REFERENCE_KERNELS",
        parse=_boolean,
        default=False,
        doc="Run every operation's torch reference, whatever the other flags say.",
    )
    strict_kernels: bool = _variable(
        "VLLM_ROCM_STRICT_KERNELS",
        parse=_boolean,
        default=False,
        doc="A kernel or graph that fails its check, or a kernel that does not build, is an error "
        "instead of a warning.",
    )
    tuning_file: Path | None = _variable(
        "VLLM_ROCM_TUNING_FILE",
        parse=_path,
        doc="Pin the kernels that this file chose, wherever they pass their check.",
    )
    target_device: str | None = _variable(
        "VLLM_TARGET_DEVICE",
        parse=_choice("rocm", "cuda", "cpu"),
        doc="`rocm`, `cuda` or `cpu`. Unset: the GPU if torch sees one, else the CPU.",
    )
    cache_root: Path = _variable(
        "VLLM_CACHE_ROOT",
        parse=_path,
        default=Path("~/.cache/vllm"),
        doc="Kernels and verdicts go in `vllm_rocm/` below it. It may be shared or read-only.",
    )
    cpu_kv_cache_gib: float = _variable(
        "VLLM_CPU_KVCACHE_SPACE",
        parse=_gibibytes,
        default=2.0,
        doc="The size of the KV cache on a CPU, in GiB.",
    )
    host_memory_bytes: int | None = _variable(
        "VLLM_ROCM_HOST_MEMORY_BYTES",
        parse=_count,
        doc="The most that an engine takes of the host's memory, on GPUs that use it. Unset: what "
        "the host can spare, or a replica's part of that.",
    )
    allow_long_max_model_len: bool = _variable(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        parse=_boolean,
        default=False,
        doc="Accept a `max_model_len` beyond what the model was trained for.",
    )
    logging_level: str = _variable(
        "VLLM_LOGGING_LEVEL",
        parse=_choice("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"),
        default="INFO",
        doc="`DEBUG`, `INFO`, `WARNING`, `ERROR` or `CRITICAL`.",
    )
    profiler_dir: Path = _variable(
        "VLLM_TORCH_PROFILER_DIR",
        parse=_path,
        default=Path("vllm_profile"),
        doc="Where `--profile` and `stop_profile` write traces.",
    )
    api_key: str | None = _variable(
        "VLLM_API_KEY", parse=str, doc="The server's key, if `--api-key` gives none."
    )
    kv_transfer_secret: str | None = _variable(
        "VLLM_ROCM_KV_TRANSFER_SECRET",
        parse=str,
        doc="Shared by the servers that hand each other KV: at least 16 characters.",
    )
    host: str = _variable(
        "VLLM_ROCM_HOST",
        parse=str,
        default="127.0.0.1",
        doc="Where the server listens without `--host`. The Docker image sets `0.0.0.0`.",
    )
    accumulated_requests: int = _variable(
        "VLLM_SYNC_SERVER_ACCUM_REQUESTS",
        parse=_count,
        default=1,
        doc="A server's busy engine takes in new requests once this many wait.",
    )
    steps_between_polls: int = _variable(
        "VLLM_SYNC_SERVER_ENGINE_STEPS_BETWEEN_POLLS",
        parse=_count,
        default=1,
        doc="After this many steps it takes them in anyway.",
    )
    step_timeout: float = _variable(
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
        parse=_seconds,
        default=300,
        doc="Ranks that take longer over a step, or to connect, count as hung.",
    )
    ready_timeout: float = _variable(
        "VLLM_ENGINE_READY_TIMEOUT_S",
        parse=_seconds,
        default=3600,
        doc="The same for downloading, loading and warming up.",
    )
    host_ip: str | None = _variable(
        "VLLM_HOST_IP", parse=str, doc="This host's address for other hosts' ranks. Unset: Ray's."
    )
    nccl_path: Path | None = _variable(
        "VLLM_NCCL_SO_PATH", parse=_path, doc="RCCL's library. Unset: the one that torch loads."
    )
    ray_address: str | None = _variable(
        "RAY_ADDRESS", parse=str, doc="Ray's own: the cluster to join, or `local` for a new one."
    )
    rocm_archs: tuple[str, ...] | None = _variable(
        "PYTORCH_ROCM_ARCH",
        parse=_archs,
        doc="The targets that installing builds for. Unset: the cards present, or else all.",
    )
    rocm_path: Path | None = _variable(
        "ROCM_PATH",
        parse=_path,
        doc="Where `bin/hipcc` is. Unset: AMD's wheels, the PATH, then `/opt/rocm`.",
    )
    cuda_home: Path | None = _variable(
        "CUDA_HOME",
        parse=_path,
        doc="Where `bin/nvcc` is. Unset: the PATH, then `/usr/local/cuda`.",
    )
    triton_cache_dir: Path | None = _variable(
        "TRITON_CACHE_DIR", parse=_path, doc="Triton's own. It overrides `VLLM_CACHE_ROOT`."
    )
    triton_interpret: bool = _variable(
        "TRITON_INTERPRET",
        parse=_boolean,
        default=False,
        doc="Triton's own. On a CPU, it lets a flag set to 1 run its Triton kernel, slowly.",
    )


NAMES = [name for variable in fields(Env) for name in variable.metadata["names"]]
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def visibility(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The drivers' own variables. For them, empty is not the same as unset."""
    return {name: environ[name] for name in _VISIBILITY if name in environ}


def given(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that are set, unparsed. Reports hold these, so secrets are left out."""
    shown = (n for n in NAMES if environ.get(n) and not n.endswith(("_KEY", "_SECRET")))
    return {name: environ[name] for name in shown} | visibility(environ)


def for_other_hosts() -> dict[str, str]:
    """What a process that Ray starts for this one should inherit."""
    own = ("VLLM_HOST_IP", "VLLM_API_KEY", "VLLM_ROCM_KV_TRANSFER_SECRET")
    prefixes = ("VLLM_", "HF_", "NCCL_", "RCCL_", "HSA_NO_SCRATCH_RECLAIM")
    return {n: value for n, value in os.environ.items() if n.startswith(prefixes) and n not in own}


def with_defaults(defaults: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child process."""
    return {**defaults, **os.environ}


def change(values: Mapping[str, str | None]) -> None:
    """None unsets."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def changed(values: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    change(values)
    try:
        yield
    finally:
        change(before)


def read(environ: Mapping[str, str] = os.environ) -> Env:
    """Parse the table. An empty value counts as unset, and a bad one is an error."""
    values: dict[str, Any] = {}
    for variable in fields(Env):
        for name in variable.metadata["names"]:
            if not (raw := environ.get(name, "").strip()):
                continue
            try:
                value = variable.metadata["parse"](raw)
            except ValueError as error:
                raise ValueError(f"{name}={raw!r} is not valid: {error}") from None
            if values.setdefault(variable.name, value) != value:
                names = " and ".join(variable.metadata["names"])
                raise ValueError(f"{names} name the same setting, but their values differ")
    for name in environ:
        if name.startswith("VLLM_ROCM_") and name not in NAMES:
            warn_once(f"{name} has no effect in vllm_rocm.{checks.suggestion(name, NAMES)}")
    return Env(**values)
