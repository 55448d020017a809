"""The launch shapes of the Triton attention kernels, as a pure function of device and model."""

from dataclasses import dataclass

from vllm_rocm.config import DTYPE_BYTES, ModelShape
from vllm_rocm.device_spec import DeviceSpec

MAX_HEAD_SIZE = 256
MAX_HEADS_PER_KV_HEAD = 64


@dataclass(frozen=True)
class Tiles:
    queries: int  # (token, head) pairs of a program
    keys: int  # of one turn of its loop
    warps: int
    stages: int


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def prefill_tiles(device: DeviceSpec, shape: ModelShape) -> Tiles:
    row_bytes = _row_bytes(shape)
    if shape.dtype == "float32":
        return Tiles(queries=32, keys=16, warps=4, stages=1)
    if row_bytes > 256:
        return Tiles(queries=64, keys=32, warps=4, stages=1)
    if device.matrix_instructions == "mma" and device.lds_bytes >= 160 * 1024:
        return Tiles(queries=128, keys=64, warps=8, stages=3)
    if device.wave_width == 64:
        return Tiles(queries=128, keys=64, warps=4, stages=1)
    if device.matrix_instructions == "wmma":  # more keys spill registers on RDNA 3
        return Tiles(queries=128, keys=16, warps=8, stages=1)
    return Tiles(queries=64, keys=32, warps=4, stages=2)


def decode_tiles(device: DeviceSpec, shape: ModelShape) -> Tiles:
    queries = padded(shape.num_heads // shape.num_kv_heads)
    tile_bytes = 8192 if device.matrix_instructions == "wmma" else 16384
    keys = min(64, max(16, tile_bytes // _row_bytes(shape)))
    return Tiles(queries, keys, warps=4, stages=3 if device.matrix_instructions == "mma" else 1)


def _row_bytes(shape: ModelShape) -> int:
    return padded(shape.head_size) * DTYPE_BYTES[shape.dtype]
