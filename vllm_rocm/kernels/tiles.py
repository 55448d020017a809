"""The launch shapes of the Triton attention kernels, as a pure function of device and model."""

import itertools
from dataclasses import astuple, dataclass, replace

from vllm_rocm.config import DTYPE_BYTES, ModelShape
from vllm_rocm.device_spec import DeviceSpec

MAX_HEAD_SIZE = 256
MAX_HEADS_PER_KV_HEAD = 64
PREFIX_QUERIES = 64  # (row, head) pairs that share one read of a prefix


@dataclass(frozen=True)
class Tiles:
    queries: int  # (token, head) pairs of a program
    keys: int  # of one turn of its loop
    warps: int
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, astuple(self)))


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def default_tiles(operation: str, device: DeviceSpec, shape: ModelShape) -> Tiles:
    row_bytes = padded(shape.head_size) * DTYPE_BYTES[shape.dtype]
    hopper_class = device.matrix_instructions == "mma" and device.lds_bytes >= 160 * 1024
    radeon = device.matrix_instructions == "wmma"  # larger tiles spill registers on RDNA 3
    if operation == "shared_prefix":
        prefill = default_tiles("prefill_attention", device, shape)
        return replace(prefill, queries=PREFIX_QUERIES, warps=4)
    if operation == "decode_attention":
        tile_bytes = 32768 if hopper_class else 8192 if radeon else 16384
        keys = min(128, max(16, tile_bytes // row_bytes)) if shape.dtype != "float32" else 16
        stages = 3 if device.matrix_instructions == "mma" else 1
        return Tiles(padded(shape.num_heads // shape.num_kv_heads), keys, warps=4, stages=stages)
    if shape.dtype == "float32":
        return Tiles(queries=32, keys=16, warps=4, stages=1)
    if row_bytes > 256:
        return Tiles(queries=64, keys=32, warps=4, stages=1)
    if radeon:
        return Tiles(queries=128, keys=16, warps=8, stages=1)
    if hopper_class or device.wave_width == 64:
        return Tiles(queries=128, keys=64, warps=4, stages=3 if hopper_class else 1)
    return Tiles(queries=64, keys=32, warps=4, stages=3)


def searched_tiles(operation: str, device: DeviceSpec, shape: ModelShape) -> list[Tiles]:
    """Those that `vllm-rocm tune` tries. One that overflows the LDS just loses."""
    default = default_tiles(operation, device, shape)
    stages = (3, 5) if device.matrix_instructions == "mma" else (1, 2)
    programs = [(default.queries, 2), (default.queries, 4)]
    if operation == "prefill_attention":
        programs = [(64, 4), (128, 4), (128, 8)]
    options = itertools.product(programs, (32, 64, 128), stages)
    return [Tiles(queries, keys, warps, depth) for (queries, warps), keys, depth in options]
