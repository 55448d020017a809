"""Probes of the operations that treat each token by itself."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_rocm.config import Fp8Config
from vllm_rocm.kernels.cases import FP8_TOLERANCE, TOLERANCE
from vllm_rocm.kernels.fp8 import Matrix
from vllm_rocm.kernels.interface import Routing, encode_settings
from vllm_rocm.kernels.reference import dense
from vllm_rocm.plan import Sampling
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning.probes.inputs import Calls, Inputs, Probe, unquantized

_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.7, seed=1),
    Sampling(temperature=1.0, top_p=0.5, seed=2**63),
    Sampling(temperature=1.5, top_k=20, top_p=0.9, min_p=0.01, seed=3),
)


def _forms(inputs: Inputs) -> dict[Fp8Config | None, float]:
    """The ways in which a result is wanted, with their tolerances."""
    fp8 = inputs.shape.activations_fp8
    return {None: inputs.tolerance} | ({fp8: FP8_TOLERANCE} if fp8 else {})


def rms_norm(site: Site, inputs: Inputs) -> Probe:
    size, forms = inputs.shape.hidden_size, _forms(inputs)
    weight, x = inputs.random(size), inputs.random(3, size, seed=1)

    def outputs(kernel: Kernel) -> list[Matrix]:
        results = []
        for fp8 in forms:
            residual = inputs.random(3, size, seed=2)
            results += [*(kernel(x, weight, 1e-5, r, fp8) for r in (None, residual)), residual]
        return results

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        many, residual = inputs.random(8192, size), inputs.random(8192, size, seed=1)
        return [partial(kernel, many, weight, 1e-5, residual, None)], 4 * many.nbytes

    tolerances = [t for tolerance in forms.values() for t in (tolerance, tolerance, forms[None])]
    return Probe(outputs, timed, tolerances, unquantized(dense.rms_norm))


def silu_and_mul(site: Site, inputs: Inputs) -> Probe:
    size, forms = 2 * inputs.use.mlp_size, _forms(inputs)

    def outputs(kernel: Kernel) -> list[Matrix]:
        return [kernel(inputs.random(3, size), fp8) for fp8 in forms]

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        many = inputs.random(4096, size)
        return [partial(kernel, many, None)], many.nbytes * 3 // 2

    return Probe(outputs, timed, list(forms.values()), unquantized(dense.silu_and_mul))


def quantize(site: Site, inputs: Inputs) -> Probe:
    fp8, size = inputs.shape.fp8, inputs.shape.num_heads * inputs.shape.head_size

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        many = inputs.random(8192, size)
        return [partial(kernel, many, fp8)], many.nbytes + many.numel()

    def outputs(kernel: Kernel) -> list[Matrix]:
        return [kernel(inputs.random(3, size), fp8)]

    return Probe(outputs, timed, FP8_TOLERANCE, unquantized(dense.quantized))


def route(site: Site, inputs: Inputs) -> Probe:
    sizes = next(iter(inputs.use.experts.values()))
    bias = inputs.random(sizes.count, seed=1).float() / sizes.count if sizes.biased else None
    routing = Routing(sizes.top_k, sizes.least_total, bias, (sizes.count - sizes.held, sizes.count))

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        many = inputs.random(8192, sizes.count)
        return [partial(kernel, many, routing)], many.nbytes

    def outputs(kernel: Kernel) -> list[Tensor]:
        return list(kernel(inputs.random(5, sizes.count), routing))

    return Probe(outputs, timed, (0.0, TOLERANCE["float32"]))


def sample(site: Site, inputs: Inputs) -> Probe:
    table = np.zeros((len(_SAMPLINGS), 16), np.int32)  # aligned like the slot tables
    for row, values in zip(table, map(encode_settings, _SAMPLINGS), strict=True):
        row[: len(values)] = values
    settings = torch.from_numpy(table).to(inputs.device)

    def arguments(rows: int) -> tuple[Tensor, ...]:
        positions = torch.arange(rows, dtype=torch.int32, device=inputs.device)
        logits = inputs.random(rows, inputs.shape.vocab_size) * 3
        return logits, settings, positions % len(_SAMPLINGS), positions

    def outputs(kernel: Kernel) -> list[Tensor]:
        logits, *rest = arguments(8)
        logits[-1, -1] = math.nan
        return [kernel(x, *rest)[:, None] for x in (logits, logits.float())]

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        logits, *rest = arguments(128)
        return [partial(kernel, logits, *rest)], logits.nbytes

    return Probe(outputs, timed, tolerance=0.0)
