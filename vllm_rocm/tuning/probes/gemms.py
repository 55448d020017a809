"""Probes of the operations that read large weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import (
    FP8_TOLERANCE,
    copy_of,
    exact_linear,
    on_fp8_grid,
    random_weight,
    tolerance_for,
)
from vllm_rocm.kernels.fp8 import Matrix, Scaled
from vllm_rocm.kernels.interface import FoldedNorm, Routes, Routing
from vllm_rocm.kernels.reference import experts as reference
from vllm_rocm.kernels.reference.dense import quantized
from vllm_rocm.platforms.binding import Kernel
from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning.probes.inputs import Calls, Inputs, Probe, unquantized


def linear(site: Site, inputs: Inputs) -> Probe:
    assert site.weight is not None
    x = inputs.random(site.rows[1], site.weight[1], seed=1)
    weight = random_weight(site.weight, x)
    return _gemm(inputs, weight, x[: site.rows[0]], x, x, inputs.tolerance, exact_linear)


def fp8_linear(site: Site, inputs: Inputs) -> Probe:
    assert site.weight is not None
    use, fp8, fewest = inputs.use, inputs.shape.activations_fp8, site.rows[0]
    x = inputs.random(site.typical_rows, site.weight[1], seed=1)
    block_rows = use.fp8_weights[site.weight]
    weight = random_weight(site.weight, x, inputs.shape.fp8, block_rows, padded=use.pads_fp8)
    few, more, many = (quantized(part, fp8) for part in (x[:fewest], x[: fewest + 15], x))
    return _gemm(inputs, weight, few, more, many, tolerance_for(inputs.shape), None)


def folded_linear(site: Site, inputs: Inputs) -> Probe:
    assert site.weight is not None
    use, (n, k) = inputs.use, site.weight
    x, residual, norm_weight = inputs.random(3, 1, k, seed=1)
    weights = [random_weight(site.weight, x)] if site.weight in use.weights else []
    if block_rows := use.fp8_weights.get(site.weight):
        stored = inputs.shape.fp8
        weights.append(random_weight(site.weight, x, stored, block_rows, padded=use.pads_fp8))

    def outputs(kernel: Kernel) -> list[Tensor]:
        results = []
        for weight in weights:
            norm = FoldedNorm(norm_weight[0], 1e-5, residual, torch.zeros_like(x))
            results += [kernel(x, weight, inputs.random(n, seed=2), norm, True), norm.stream]
            results.append(kernel(x, weight, None, replace(norm, residual=None), False))
            if isinstance(weight, Scaled):
                results.append(kernel(x, weight, None, None, False))
        return _in_short_runs(results)

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        norm = FoldedNorm(norm_weight[0], 1e-5, residual, torch.empty_like(x))
        calls: Calls = [partial(kernel, x, w, None, norm, False) for w in _copies(weights[-1], 64)]
        return calls, weights[-1].nbytes

    return Probe(outputs, timed, inputs.tolerance)


def _in_short_runs(results: Sequence[Tensor]) -> list[Tensor]:
    """So that one wrong number among many shows."""
    runs = (torch.cat([y, y[:, : -y.shape[1] % 64]], dim=1) for y in results)
    return [y.view(-1, 64) if y.shape[1] >= 64 else y for y in runs]


def _copies(weight: Matrix, most: int) -> list[Matrix]:
    more = copies_to_outlast_caches(weight.nbytes, most) - 1
    return [weight, *(copy_of(weight) for _ in range(more))]


def _gemm(
    inputs: Inputs,
    weight: Matrix,
    few: Matrix,
    more: Matrix,
    typical: Matrix,
    tolerance: float,
    exact: Kernel | None,
) -> Probe:
    def outputs(kernel: Kernel) -> list[Tensor]:
        bias = inputs.random(weight.shape[0], seed=2)
        return _in_short_runs([kernel(few, weight, bias), kernel(more, weight, None)])

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        most = max(1, min(64, 2**14 // typical.shape[0]))  # with many tokens, arithmetic decides
        return [partial(kernel, typical, w, None) for w in _copies(weight, most)], weight.nbytes

    return Probe(outputs, timed, tolerance, exact)


def experts(site: Site, inputs: Inputs) -> Probe:
    use, sizes, hidden = inputs.use, inputs.use.experts[site.operation], inputs.shape.hidden_size
    stored = inputs.shape.fp8 if site.operation == "fp8_experts" else None
    fp8 = stored and inputs.shape.activations_fp8
    x = on_fp8_grid(inputs.random(site.typical_rows, hidden, seed=1), fp8)
    weight = partial(random_weight, like=x, fp8=stored, padded=use.pads_experts)
    gate_up = weight((sizes.held, 2 * sizes.inner, hidden), block_rows=sizes.block_rows)
    down = weight((sizes.held, hidden, sizes.inner), seed=2)
    held = (sizes.count - sizes.held, sizes.count)

    def routes(tokens: int, seed: int, favour: float = 0.0) -> Routes:
        logits = inputs.random(tokens, sizes.count, seed=seed).float()
        logits[:, -1] += favour
        return reference.route(logits, Routing(sizes.top_k, 0.0, held=held))

    def outputs(kernel: Kernel) -> list[Tensor]:
        # Nearly every token visits the last expert, which so fills several tiles.
        tokens = min(site.rows[0] + 2, len(x))
        return [kernel(x[:tokens], routes(tokens, 3, favour=4), gate_up, down, fp8)]

    def timed(kernel: Kernel) -> tuple[Calls, int]:
        expert_bytes = (gate_up.nbytes + down.nbytes) // sizes.held
        moved = expert_bytes * max(1, int((routes(len(x), 0)[0].unique() < sizes.held).sum()))
        varied = [routes(len(x), seed) for seed in range(copies_to_outlast_caches(moved, 16))]
        return [partial(kernel, x, each, gate_up, down, fp8) for each in varied], moved

    tolerance = FP8_TOLERANCE if fp8 else inputs.tolerance
    return Probe(outputs, timed, tolerance, unquantized(reference.experts))
