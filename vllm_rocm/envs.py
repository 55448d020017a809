"""Every environment variable, as one typed table. It is read when an engine starts."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from vllm_rocm import env_values

# None: the engine chooses. True: use the path wherever it is eligible. False: never use it.
Switch = bool | None


def _variable(*names: str, parse: Callable[[str], Any], default: Any = None, doc: str) -> Any:
    return field(default=default, metadata={"names": names, "parse": parse, "doc": doc})


def _switch(*names: str, doc: str) -> Any:
    return _variable(*names, parse=env_values.boolean, doc=doc)


@dataclass(frozen=True)
class Env:
    native_attention: Switch = _switch(
        "VLLM_USE_ROCM_CUSTOM_PAGED_ATTN",
        "VLLM_ROCM_CUSTOM_PAGED_ATTN",
        doc="Decode with the native paged attention kernel, which runs on matrix cores.",
    )
    skinny_gemm: Switch = _switch(
        "VLLM_USE_ROCM_SKINNY_GEMM",
        "VLLM_ROCM_USE_SKINNY_GEMM",
        doc="Use the native GEMMs in steps of 1 to 16 tokens, for FP8 weights too, and for the "
        "experts of a few tokens.",
    )
    folded_gemm: Switch = _switch(
        "VLLM_ROCM_FOLDED_GEMM",
        doc="In a step of one token, use a native GEMM that includes the norm and the activation, "
        "and does not quantize its input. On by default, unless you set the flag of a kernel "
        "that it replaces.",
    )
    triton_prefill_attention: Switch = _switch(
        "VLLM_USE_TRITON_FLASH_ATTN",
        doc="Compute prompts with Triton's paged flash attention. With 0, the vendor's attention "
        "runs instead. Triton's then still runs the layers that the vendor's cannot, unless "
        "`VLLM_ROCM_FUSED_ATTN` is 0 too.",
    )
    fused_attention: Switch = _switch(
        "VLLM_ROCM_FUSED_ATTN",
        doc="Compute prompts with the GPU vendor's flash attention, which comes with torch. It "
        "takes no sliding window, ALiBi, sinks or score cap. With 1, prompts never run in graphs.",
    )
    triton_decode_attention: Switch = _switch(
        "VLLM_ROCM_TRITON_DECODE_ATTN",
        doc="Decode with Triton's attention, which splits a long context into parts.",
    )
    shared_prefix: Switch = _switch(
        "VLLM_ROCM_SHARED_PREFIX_ATTN",
        doc="Read the blocks that several sequences begin with only once for all of them. It needs "
        "the native or the Triton decode kernel. By default it is used in the steps where it "
        "saves time.",
    )
    triton_norm: Switch = _switch(
        "VLLM_ROCM_TRITON_NORM",
        doc="Apply RMS norm in Triton, fused with the adding or mixing of residuals before it.",
    )
    triton_rope: Switch = _switch(
        "VLLM_ROCM_TRITON_ROPE",
        doc="Normalize and rotate queries and keys, and write the KV cache, in one Triton kernel. "
        "Look up each token's position and place in the cache in another.",
    )
    triton_delta_step: Switch = _switch(
        "VLLM_ROCM_TRITON_DELTA_STEP",
        doc="Decode a recurrent layer in one Triton kernel, and apply accepted drafts to its state "
        "in another.",
    )
    triton_delta_chunks: Switch = _switch(
        "VLLM_ROCM_TRITON_DELTA_CHUNKS",
        doc="Run a recurrent layer over prompts in Triton kernels, a chunk of tokens at a time.",
    )
    triton_indexer: Switch = _switch(
        "VLLM_ROCM_TRITON_INDEXER",
        doc="Use Triton kernels to cache, score and choose the keys of sparse attention.",
    )
    triton_activation: Switch = _switch(
        "VLLM_ROCM_TRITON_ACTIVATION",
        doc="Use Triton kernels for gates, activations, the cap on logits, and quantizing to FP8.",
    )
    triton_sampler: Switch = _switch(
        "VLLM_ROCM_TRITON_SAMPLER",
        doc="Sample in one Triton kernel, which neither sorts nor waits for the host.",
    )
    triton_moe: Switch = _switch(
        "VLLM_ROCM_TRITON_MOE",
        doc="Use Triton kernels to route tokens to experts, and for the experts' GEMMs.",
    )
    triton_lora: Switch = _switch("VLLM_ROCM_TRITON_LORA", doc="Apply adapters in Triton kernels.")
    triton_gemm: Switch = _switch(
        "VLLM_ROCM_TRITON_GEMM",
        doc="Use Triton's GEMM in steps of 17 to 64 tokens. With 0, it is also off in larger "
        "steps, where it otherwise competes for the first GEMM of a gated MLP.",
    )
    other_blas: Switch = _switch(
        "VLLM_ROCM_OTHER_BLAS",
        doc="Of rocBLAS and hipBLASLt, use the one that torch does not prefer. By default it is "
        "used on AMD GPUs where it is faster, unless you have chosen a library in torch.",
    )
    triton_fp8_gemm: Switch = _switch(
        "VLLM_ROCM_TRITON_FP8_GEMM", doc="Use the Triton GEMM for FP8 weights."
    )
    scaled_mm: Switch = _switch(
        "VLLM_ROCM_SCALED_MM",
        doc="Use the GPU vendor's FP8 GEMM for the weights whose scales it supports.",
    )
    fp8_activations: Switch = _switch(
        "VLLM_ROCM_FP8_ACTIVATIONS",
        doc="FP8 layers quantize their inputs too. With 0, the inputs keep the model's type, and "
        "the GEMMs convert the weights to it.",
    )
    packed_gemm: Switch = _switch(
        "VLLM_ROCM_PACKED_GEMM",
        doc="Use the native GEMMs for integer, FP4 and MXFP8 weights, in steps of 1 to 16 "
        "tokens, and for experts while each gets 8 tokens or fewer on average.",
    )
    triton_packed_gemm: Switch = _switch(
        "VLLM_ROCM_TRITON_PACKED_GEMM",
        doc="Use the Triton GEMM for integer, FP4 and MXFP8 weights, other than those of experts.",
    )
    widened_gemm: Switch = _switch(
        "VLLM_ROCM_WIDENED_GEMM",
        doc="In steps of 17 tokens or more, convert an integer, FP4 or MXFP8 weight to the "
        "model's type in scratch memory, and use the vendor's GEMM.",
    )
    moe_padding: Switch = _switch(
        "VLLM_MOE_PADDING",
        "VLLM_ROCM_MOE_PADDING",
        doc="Pad the rows of the experts' weights. On by default on AMD GPUs.",
    )
    fp8_padding: Switch = _switch(
        "VLLM_FP8_PADDING",
        "VLLM_ROCM_FP8_PADDING",
        doc="Pad the rows of dense FP8 weights. On by default on AMD GPUs.",
    )
    linear_padding: Switch = _switch(
        "VLLM_ROCM_LINEAR_PADDING",
        doc="Pad the rows of dense, unquantized weights. On by default on RDNA 3 and 3.5.",
    )
    onednn_linear: Switch = _switch(
        "VLLM_ROCM_ONEDNN_LINEAR",
        doc="On an x86 CPU, pack the weights and run GEMMs through oneDNN.",
    )
    custom_all_reduce: Switch = _switch(
        "VLLM_ROCM_CUSTOM_ALL_REDUCE",
        doc="Sum tensors of up to 32 MiB across GPUs with the native all-reduce. By default it is "
        "used at the sizes where it is faster than RCCL, and on AMD only between GPUs that "
        "xGMI links.",
    )
    early_launch: Switch = _switch(
        "VLLM_ROCM_EARLY_LAUNCH",
        doc="On NVIDIA cards from the H100 on, start a kernel before the previous one has ended. "
        "The setting applies to all engines of a process.",
    )
    graphs: Switch = _switch(
        "VLLM_ROCM_GRAPHS",
        doc="Replay captured graphs in steps that only decode, and in steps with short prompts.",
    )
    overlap: Switch = _switch(
        "VLLM_ROCM_OVERLAP",
        doc="Queue each step before the previous step's tokens have reached the host.",
    )
    reference_kernels: bool = _variable(
        "VLLM_ROCM_REFERENCE_KERNELS",
        parse=env_values.boolean,
        default=False,
        doc="Run every operation's torch reference, whatever the other flags say.",
    )
    strict_kernels: bool = _variable(
        "VLLM_ROCM_STRICT_KERNELS",
        parse=env_values.boolean,
        default=False,
        doc="Raise an error, instead of a warning, if a kernel does not build or if a kernel or "
        "graph fails its check.",
    )
    tuning_file: Path | None = _variable(
        "VLLM_ROCM_TUNING_FILE",
        parse=env_values.path,
        doc="A file that `vllm-rocm tune` wrote. The kernels that it names are used, as long as "
        "they pass their check.",
    )
    target_device: str | None = _variable(
        "VLLM_TARGET_DEVICE",
        parse=env_values.choice("rocm", "cuda", "cpu"),
        doc="`rocm`, `cuda` or `cpu`. The default is the GPU if torch sees one, and otherwise the "
        "CPU.",
    )
    cache_root: Path = _variable(
        "VLLM_CACHE_ROOT",
        parse=env_values.path,
        default=Path("~/.cache/vllm"),
        doc="Compiled kernels and the results of their checks are kept in `vllm_rocm/` in this "
        "folder. It may be shared or read-only.",
    )
    cpu_kv_cache_gib: float = _variable(
        "VLLM_CPU_KVCACHE_SPACE",
        parse=env_values.gibibytes,
        default=2.0,
        doc="The size of the KV cache on a CPU, in GiB.",
    )
    host_memory_bytes: int | None = _variable(
        "VLLM_ROCM_HOST_MEMORY_BYTES",
        parse=env_values.count,
        doc="On a GPU that uses the host's memory, an engine takes at most this many bytes of it. "
        "The default is what the host can spare, divided among the replicas.",
    )
    allow_long_max_model_len: bool = _variable(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        parse=env_values.boolean,
        default=False,
        doc="Accept a `max_model_len` beyond what the model was trained for.",
    )
    logging_level: str = _variable(
        "VLLM_LOGGING_LEVEL",
        parse=env_values.choice("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"),
        default="INFO",
        doc="`DEBUG`, `INFO`, `WARNING`, `ERROR` or `CRITICAL`.",
    )
    profiler_dir: Path = _variable(
        "VLLM_TORCH_PROFILER_DIR",
        parse=env_values.path,
        default=Path("vllm_profile"),
        doc="Where `--profile` and `stop_profile` write traces.",
    )
    api_key: str | None = _variable(
        "VLLM_API_KEY", parse=str, doc="The server's API key, unless you give `--api-key`."
    )
    server_dev_mode: bool = _variable(
        "VLLM_SERVER_DEV_MODE",
        parse=env_values.boolean,
        default=False,
        doc="Adds the server's routes for development, such as `/reset_prefix_cache`.",
    )
    kv_transfer_secret: str | None = _variable(
        "VLLM_ROCM_KV_TRANSFER_SECRET",
        parse=str,
        doc="A secret of at least 16 characters. Servers that send each other KV need the same "
        "one.",
    )
    host: str = _variable(
        "VLLM_ROCM_HOST",
        parse=str,
        default="127.0.0.1",
        doc="The address that the server listens on, unless you give `--host`. The Docker image "
        "sets `0.0.0.0`.",
    )
    accumulated_requests: int = _variable(
        "VLLM_SYNC_SERVER_ACCUM_REQUESTS",
        parse=env_values.count,
        default=1,
        doc="While a server's engine is busy, it takes in new requests once this many are waiting.",
    )
    steps_between_polls: int = _variable(
        "VLLM_SYNC_SERVER_ENGINE_STEPS_BETWEEN_POLLS",
        parse=env_values.count,
        default=1,
        doc="After this many steps, a busy engine takes in new requests however few are waiting.",
    )
    step_timeout: float = _variable(
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
        parse=env_values.seconds,
        default=300,
        doc="A rank counts as hung if it takes more seconds than this for a step, or to connect.",
    )
    ready_timeout: float = _variable(
        "VLLM_ENGINE_READY_TIMEOUT_S",
        parse=env_values.seconds,
        default=3600,
        doc="A rank counts as hung if it takes more seconds than this to download, load and warm "
        "up the model.",
    )
    host_ip: str | None = _variable(
        "VLLM_HOST_IP",
        parse=str,
        doc="The address at which ranks on other hosts reach this one. The default is the address "
        "that Ray uses.",
    )
    nccl_path: Path | None = _variable(
        "VLLM_NCCL_SO_PATH",
        parse=env_values.path,
        doc="The path of the RCCL library. The default is the one that torch loads.",
    )
    ray_address: str | None = _variable(
        "RAY_ADDRESS",
        parse=str,
        doc="Ray's variable for the cluster to join. `local` starts a new one.",
    )
    rocm_archs: tuple[str, ...] | None = _variable(
        "PYTORCH_ROCM_ARCH",
        parse=env_values.archs,
        doc="The GPU targets that kernels are built for when you install. The default is the cards "
        "that are present, or all targets if there are none.",
    )
    rocm_path: Path | None = _variable(
        "ROCM_PATH",
        parse=env_values.path,
        doc="The folder that has `bin/hipcc`. By default it is looked for in AMD's wheels, on the "
        "PATH, and then in `/opt/rocm`.",
    )
    cuda_home: Path | None = _variable(
        "CUDA_HOME",
        parse=env_values.path,
        doc="The folder that has `bin/nvcc`. By default it is looked for on the PATH, and then in "
        "`/usr/local/cuda`.",
    )
    blas_preference: str | None = _variable(
        "TORCH_BLAS_PREFER_HIPBLASLT",
        "TORCH_BLAS_PREFER_CUBLASLT",
        parse=str,
        doc="torch's variable for its GEMM library. If it is set, the other library is not tried.",
    )
    triton_cache_dir: Path | None = _variable(
        "TRITON_CACHE_DIR",
        parse=env_values.path,
        doc="Triton's variable for its cache. If it is set, Triton's kernels go there instead of "
        "under `VLLM_CACHE_ROOT`.",
    )
    triton_interpret: bool = _variable(
        "TRITON_INTERPRET",
        parse=env_values.boolean,
        default=False,
        doc="Triton's variable for its interpreter. With it, a CPU runs the Triton kernels whose "
        "flags you set to 1, slowly.",
    )


NAMES = [name for variable in fields(Env) for name in variable.metadata["names"]]
SWITCHES = [variable.name for variable in fields(Env) if variable.type == Switch]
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
    local = ("VLLM_HOST_IP", "VLLM_API_KEY", "VLLM_ROCM_KV_TRANSFER_SECRET")
    prefixes = ("VLLM_", "HF_", "NCCL_", "RCCL_", "TORCH_BLAS_", "HSA_NO_SCRATCH_RECLAIM")
    return {n: v for n, v in os.environ.items() if n.startswith(prefixes) and n not in local}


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
    return Env(**values)


def warn_of_unread(environ: Mapping[str, str] = os.environ) -> None:
    """Not a part of `read`, which each process of an engine calls."""
    env_values.warn_of_others(environ, NAMES)
