"""Compiles and counts the Triton kernels, with whichever Triton this process imports."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from benchmarks.counts.count import Count, Kind, figures
from benchmarks.counts.launches import launch_everything
from benchmarks.counts.machine_code import kernels_in
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.tiles import shape_name

_DECODE_TOKENS = 64  # of a tile. Up to there, reading the weights takes longer than multiplying.
_RUN = JITFunction.run


@dataclass
class Binary:
    kernel: CompiledKernel
    arguments: dict  # by name, with its type in place of each tensor
    default: bool = False
    models: dict[str, None] = field(default_factory=dict)  # an ordered set


def compile_all(
    device: DeviceSpec,
    target: GPUTarget,
    models: Sequence[str],
    pattern: str,
    *,
    rivals: Collection[str],
) -> list[Binary]:
    """Those kernels whose names hold the pattern. What models share is compiled once.

    `rivals`: the models for which not only the default launches are compiled.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch,  # Triton keeps its binaries by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    found = {}

    def compile_only(model, function, arguments, options, is_default):
        if re.search(pattern, function.__name__):
            kernel = _RUN(function, *arguments, grid=None, warmup=True, **options)
            named = dict(zip(function.arg_names, arguments, strict=False)) | options
            types = {name: getattr(each, "dtype", each) for name, each in named.items()}
            binary = found.setdefault(kernel.hash, Binary(kernel, types))
            binary.default |= is_default
            binary.models[model] = None

    for model in models:
        launch_everything(device, model, partial(compile_only, model), rivals=model in rivals)
    return list(found.values())


def count_triton(
    card: DeviceSpec, models: Sequence[str], pattern: str, *, rivals: Collection[str]
) -> Iterator[Count]:
    target = GPUTarget("hip", card.arch, card.wave_width)
    binaries = compile_all(card, target, models, pattern, rivals=rivals)
    disassembled = kernels_in([binary.kernel.asm["hsaco"] for binary in binaries])
    for binary, by_symbol in zip(binaries, disassembled, strict=True):
        kernel, arguments = binary.kernel, binary.arguments
        (code,) = by_symbol.values()
        kind, streamed = _work(kernel.name, arguments)
        lane_bytes = streamed / (kernel.metadata.num_warps * card.wave_width)
        runs = _inner_turns(kernel.name, arguments)
        yield Count(
            compiler=f"Triton {triton.__version__}",
            kernel=kernel.name,
            variant="" if kind == "other" else _variant(kind, arguments),
            models=list(binary.models),
            kind=kind,
            head_size=arguments.get("SIZE") if kind == "attention" else None,
            default=binary.default,
            **figures(
                card.arch, code, lane_bytes, kernel.metadata.shared, runs, whole=kind == "state"
            ),
        )


def _work(kernel: str, arguments: dict) -> tuple[Kind, int]:
    """With the bytes of weights or cache that a turn of its loop takes, if memory bounds it.

    The machine code cannot tell these from activations, or from lanes that load the same bytes.
    """
    if kernel in ("_gemm", "_experts_gemm"):
        numbers = arguments["OUTPUTS"] * arguments["FORM"].depth
        decodes = arguments["TOKENS"] <= _DECODE_TOKENS
        if bits := arguments["FORM"].bits:
            return "packed", numbers * bits // 8 if decodes else 0
        return "gemm", numbers * arguments["weight_ptr"].itemsize if decodes else 0
    if kernel == "_decode_attention":
        numbers = 2 * arguments["KEYS"] * arguments["SIZE"]
        return "attention", numbers * arguments["cache_ptr"].itemsize
    if kernel in ("_latent_decode", "_compressed_attention"):  # all heads read the same latents
        numbers = 2 * arguments["KEYS"] * (arguments["HALF"] + arguments.get("ANGLES", 0))
        readers = -(-arguments["HEADS"] // arguments["QUERIES"])
        return "attention", numbers * arguments["cache_ptr"].itemsize // readers
    if kernel == "_index_scores":
        numbers = 0 if arguments["parts_ptr"] is None else arguments["KEYS"] * arguments["SIZE"]
        return "attention", numbers * arguments["cache_ptr"].itemsize
    if kernel == "_block_scores":
        numbers = 0 if arguments["OF_PROMPTS"] else arguments["KEYS"] * arguments["SIZE"]
        return "attention", numbers * arguments["cache_ptr"].itemsize
    # Their weights are too few to stream, and their loops may be unrolled.
    if kernel in ("_router_tiles", "_adapters_down", "_adapters_up"):
        return "gemm", 0
    if kernel in ("_delta_step", "_delta_keep"):  # all of a program reads and writes a matrix
        numbers = 2 * arguments["FORM"].key_size.value * arguments["FORM"].value_size.value
        return "state", numbers * arguments["cells_ptr"].itemsize
    if kernel in ("_delta_solve", "_delta_scan"):
        return "chunks", 0
    attends = kernel in ("_prefill_attention", "_shared_prefix", "_latent_prefill")
    return "attention" if attends else "other", 0


def _inner_turns(kernel: str, arguments: dict) -> int:
    """`_delta_step` is counted for a sequence of one row. Each draft takes another turn."""
    if kernel == "_delta_keep":  # with every draft accepted
        return arguments["FORM"].drafts.value + 1
    size = arguments.get("HALF") or arguments.get("SIZE")
    return -(-size // dims) if (dims := arguments.get("SCORE_DIMS")) else 1


def _variant(kind: Kind, arguments: dict) -> str:
    if kind == "state":
        return shape_name((arguments["num_warps"],), d=arguments["FORM"].drafts.value)
    if kind == "chunks":
        names = "CHUNK", "VALUES", "num_warps", "num_stages"
        sizes = [arguments[name] for name in names if name in arguments]
        shape = shape_name(sizes, m=arguments.get("matrix_instr_nonkdim"))
        return f"{shape} {str(arguments['qkv_ptr']).removeprefix('torch.')}"
    if "FORM" in arguments:
        sizes = arguments["TOKENS"], arguments["OUTPUTS"], arguments["FORM"].depth
    elif "places_ptr" in arguments and "RUNS" in arguments:
        return shape_name([arguments[name] for name in ("TOKENS", "COLUMNS", "RUNS")])
    elif "TILE" in arguments:
        return shape_name((arguments["TILE"], arguments["DEPTH"]))
    else:
        sizes = arguments.get("QUERIES") or arguments["TOKENS"], arguments["KEYS"]
    shape = shape_name(
        (*sizes, arguments["num_warps"], arguments["num_stages"]),
        m=arguments.get("matrix_instr_nonkdim"),
        k=arguments.get("kpack"),
        w=arguments.get("waves_per_eu"),
        s="FORM" in arguments and arguments["FORM"].streams,
        l=arguments.get("ONE_LOOP"),
        e=arguments.get("MASKS_EDGES"),
        t=arguments.get("TRACKS_TOP"),
        d=arguments.get("SCORE_DIMS"),
        v=dims if (dims := arguments.get("VALUE_DIMS")) != arguments.get("DIMS") else 0,
    )
    dtype = arguments.get("x_ptr") or arguments.get("cache_ptr") or arguments["query_ptr"]
    return f"{shape} {str(dtype).removeprefix('torch.')}"
