"""The gated GEMM for a card with a copy engine that fetches whole tiles, given their descriptors.

Only with that engine does Triton keep up with cuBLAS. Elsewhere gemm.py applies the gate.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_rocm.kernels.arguments import Gate
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton.activation import gated
from vllm_rocm.kernels.triton.early import EARLY, wait_for_inputs

_BAND = tl.constexpr(16)  # rows of tiles that run together, and so share weights in the L2


@triton.jit(do_not_specialize=["last_start", "rows", "columns", "turns"])
def _gated_gemm(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,  # [gate and up, outputs, k]
    out_tiles: tl.tensor_descriptor,
    last_start: int,
    rows: int,
    columns: int,
    turns: int,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    # As one loop with that over k, it fetches a tile's first inputs while it stores the last one.
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        band, within = tile // (columns * _BAND), tile % (columns * _BAND)
        height = tl.minimum(rows - band * _BAND, _BAND)
        token, output = (band * _BAND + within % height) * TOKENS, within // height * OUTPUTS
        token = tl.minimum(token, last_start)  # repeating tokens is quicker than passing the edge
        sums = tl.zeros([TOKENS, 2 * OUTPUTS], tl.float32)
        for turn in range(turns):
            weight = weight_tiles.load([0, output, turn * DEPTH]).reshape(2 * OUTPUTS, DEPTH)
            sums = tl.dot(x_tiles.load([token, turn * DEPTH]), weight.T, sums)
        gate, up = tl.split(sums.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1))
        out_tiles.store([token, output], gated(gate, up, GATE).to(out_tiles.dtype))


def gated_linear(x: Tensor, weight: Tensor, gate: Gate, tiles: GemmTiles) -> Tensor:
    """The engine reads zeros past an edge, and writes nothing there."""
    (tokens, k), size, outputs = x.shape, len(weight) // 2, tiles.outputs // 2
    out, rows, columns = x.new_empty(tokens, size), -(-tokens // tiles.tokens), -(-size // outputs)
    _gated_gemm[(min(rows * columns, tiles.resident),)](
        TensorDescriptor.from_tensor(x, [tiles.tokens, tiles.depth]),
        TensorDescriptor.from_tensor(weight.unflatten(0, (2, size)), [2, outputs, tiles.depth]),
        TensorDescriptor.from_tensor(out, [tiles.tokens, outputs]),
        max(0, tokens - tiles.tokens),
        *(rows, columns, -(-k // tiles.depth), gate, tiles.tokens, outputs, tiles.depth),
        **tiles.launch_options,
        **EARLY,
    )
    return out
