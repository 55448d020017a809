"""Packed weights of every kind, beside the numbers that their codes stand for."""

import torch

from vllm_rocm.kernels.encodings.coded import BITS, Coded
from vllm_rocm.kernels.encodings.packed import Grouped

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The code, the group, and whether groups have zeros of their own.
KINDS = {
    "int4-128": ("int4", 128, True),
    "int4-32": ("int4", 32, False),
    "int4-64": ("int4", 64, True),
    "int8-row": ("int8", 0, False),
    "int8-32": ("int8", 32, True),
    "mxfp4": ("fp4", 32, False),
    "nvfp4": ("fp4", 16, False),
    "mxfp8": ("fp8", 32, False),
}


def coded_weight(kind, n, k, seed=0):
    """As a file holds it, and in float64. Only the first is made by the engine's rules."""
    (code, group, asymmetric), rng = KINDS[kind], torch.Generator().manual_seed(seed)
    bits, of_column = BITS[code], torch.arange(k) // (group or k)
    codes = torch.randint(2**bits, (n, k), generator=rng, dtype=torch.uint8)
    scales = torch.rand(n, int(of_column[-1]) + 1, generator=rng) ** 3 + 0.001
    zeros = None
    if code == "fp4":
        values = FP4[codes.long()]
    elif code == "fp8":
        codes[codes & 0x7F == 0x7F] = 0x80
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        if asymmetric:
            zeros = torch.randint(2**bits, scales.shape, generator=rng, dtype=torch.uint8)
        values = codes.float() - (zeros[:, of_column] if asymmetric else 2 ** (bits - 1))
        scales[::3] *= -1
    narrow = torch.float8_e4m3fn if kind == "nvfp4" else torch.float8_e8m0fnu
    scales = scales.to(torch.float16 if code.startswith("int") else narrow)
    exact = values.double() * scales.double()[:, of_column]
    factors = (1 / exact.norm(dim=1, keepdim=True).clamp(min=1e-3)).float()
    words = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    coded = Coded(words, scales, code, k, group, zeros, factors, dtype=torch.float32)
    return coded, exact * factors


def packed_weight(kind, shape, like, *, fnuz=False, seed=0):
    """In the type and on the device of `like`, and in float64. `shape` may be a stack's."""
    *stack, n, k = shape
    encoding = Grouped(
        str(like.dtype).removeprefix("torch."), *KINDS[kind], fnuz and kind == "mxfp8"
    )
    weight, exact = encoding.empty(shape, like.device), []
    for index in range(stack[0] if stack else 1):
        coded, numbers = coded_weight(kind, n, k, seed + index)
        share = encoding.share_of(coded, (slice(0, n), slice(0, k)), lambda x: x.to(like.device))
        for name, held in (weight[index] if stack else weight).tensors.items():
            held.copy_(getattr(share, name))
        exact.append(numbers)
    return weight, torch.stack(exact).view(shape).to(like.device)
