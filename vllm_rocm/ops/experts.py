"""The gated experts of a layer, in any encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vllm_rocm.config import DTYPE_BYTES, Fp8Config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.kernels.arguments import PLAIN_EXPERTS, SILU, ExpertParams, Gate, Routes, Routing
from vllm_rocm.kernels.capture import copies_to_outlast_caches
from vllm_rocm.kernels.cases import on_fp8_grid
from vllm_rocm.kernels.encodings.base import Encoding, Matrix
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.kernels.experts import (
    SCRATCH_BYTES,
    Steps,
    experts,
    scratch_numbers,
    weighted_sum_in_torch,
)
from vllm_rocm.kernels.gemm_tiles import GemmTiles, most_ungrouped_tokens
from vllm_rocm.kernels.native import packed, skinny_experts
from vllm_rocm.ops.common.gemm import Gemm, gemm_shapes, gemm_size
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Calls, Inputs, Kernel, Probe
from vllm_rocm.ops.common.setup import Rival, Setup
from vllm_rocm.ops.common.site import NATIVE, STREAM, TRITON, RowRange, Site, ranges_ending_at
from vllm_rocm.ops.gated import activated
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.ops.packed_linear import runs_natively
from vllm_rocm.ops.quantize import quantized
from vllm_rocm.ops.route import Route

_TOKENS_PER_EXPERT_ENDS = (8, 16, 32)
_MOST_NATIVE_LOAD = 8  # tokens for an expert, which then seldom overflow a tile


def _linear(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
    is_plain = isinstance(weight, Tensor) and weight.dtype == x.dtype
    return (PlainLinear if is_plain else Gemm).reference(x, weight, bias)


@dataclass(frozen=True)
class Experts(Operation):
    count: int
    top_k: int
    held: int  # how many of them a rank has
    hidden: int
    inner: int  # of one rank
    gate_up: Encoding
    down: Encoding
    gate: Gate = SILU
    biased: bool = False
    ordered: bool = False  # `ExpertParams` has an order

    REFERENCE_WAITS = True

    @property
    def name(self) -> str:
        return f"{self.down.PREFIX}experts"

    @property
    def variant(self) -> str:
        return f"{self.top_k}of{self.count}x{self.inner}"

    @property
    def quantizes(self) -> bool:
        return self.down.input_form is not None

    @property
    def reference_warning(self) -> str | None:
        slow = f"The {self.down.label} experts have no kernel here, and slowly widen whole weights"
        return None if isinstance(self.down, Plain) else slow

    @staticmethod
    def reference(
        x: Tensor,
        routes: Routes,
        gate_up: Matrix,
        down: Matrix,
        form: Fp8Config | None,
        params: ExpertParams = PLAIN_EXPERTS,
    ) -> Tensor:
        """The weighted sum of each token's experts. Both GEMMs get their inputs in that form."""
        ids, weights = routes[0].flatten(), routes[1].flatten()
        out = torch.zeros_like(x, dtype=torch.float32)
        biases = params.gate_up_bias, params.down_bias
        groups = ids.argsort().split(ids.bincount().tolist())
        for expert, pairs in enumerate(groups[: down.shape[0]]):
            if len(pairs):
                tokens = pairs // routes[0].shape[1]
                first, second = (each if each is None else each[expert] for each in biases)
                own = x[tokens] if params.order is None else x[tokens][:, params.order[expert]]
                inner = _linear(quantized(own, form), gate_up[expert], first)
                result = _linear(activated(params.gate, inner, form), down[expert], second)
                out.index_add_(0, tokens, result * weights[pairs, None])
        return out.to(x.dtype)

    def row_ranges(self) -> list[RowRange]:
        ends = (load * self.count // self.top_k for load in _TOKENS_PER_EXPERT_ENDS)
        few = [packed.MOST_TOKENS] if isinstance(self.down, Grouped) else []
        return ranges_ending_at([most_ungrouped_tokens(self.count, self.top_k), *few, *ends])

    def rivals(self, setup: Setup, rows: RowRange) -> list[Rival]:
        stacks = (self.gate_up, self.hidden), (self.down, self.inner)
        native = all(runs_natively(each, inputs, setup) for each, inputs in stacks)
        native &= max(self.hidden, self.inner) <= packed.MOST_STREAMED
        few = 0 < rows[1] <= max(packed.MOST_TOKENS, _MOST_NATIVE_LOAD * self.count // self.top_k)
        readable = all(each.triton_bytes for each, _ in stacks)
        readable &= setup.multiplies(self.down.input_form)
        in_triton = Rival(TRITON, setup.runs_triton(self.dtype) and readable, setup.env.triton_moe)
        is_needed = few or not setup.rank(in_triton)
        return [
            Rival(NATIVE, native and is_needed, setup.env.packed_gemm),
            Rival(STREAM, self._streams(setup, rows), setup.env.skinny_gemm),
            in_triton,
        ]

    def _streams(self, setup: Setup, rows: RowRange) -> bool:
        return (
            setup.runs_native(self.dtype)
            and 0 < rows[1] <= most_ungrouped_tokens(self.count, self.top_k)
            and all(isinstance(each, Plain | Fp8) for each in (self.gate_up, self.down))
            and self.hidden % 16 == self.inner % 16 == 0
            and self.top_k <= skinny_experts.MOST_ROUTES
            and not (self.biased or self.ordered or (self.quantizes and setup.env.fp8_activations))
        )

    def kernel(self, name: str, setup: Setup) -> Kernel:
        shares = self.count // self.held
        if name == NATIVE:
            return partial(experts, steps=self._native_steps(setup), shares=shares)
        if name == STREAM:
            return partial(skinny_experts.experts, library=setup.library())
        from vllm_rocm.kernels.triton.experts import experts as in_triton

        return partial(in_triton, shares=shares)

    def _native_steps(self, setup: Setup) -> Steps:
        gemm = partial(packed.experts_gemm, library=setup.library())
        if not setup.rank(Rival(TRITON, setup.runs_triton(self.dtype), setup.env.triton_moe)):
            return Steps(gemm, weighted_sum_in_torch)
        setup.prepare_triton()
        from vllm_rocm.kernels.triton.routing import group_pairs
        from vllm_rocm.kernels.triton.weighted_sum import weighted_sum

        group = partial(group_pairs, tile_size=packed.MOST_TOKENS)
        return Steps(gemm, weighted_sum, group if setup.device.matrix_instructions else None)

    def scratch_bytes(self, tokens: int) -> int:
        numbers = scratch_numbers(self.hidden, self.inner, self.quantizes, self.ordered)
        return min(tokens * self.top_k * numbers * DTYPE_BYTES[self.dtype], SCRATCH_BYTES)

    def warm_up_tokens(self, site: Site) -> Sequence[int]:
        return [site.rows[0]] if site.rivals else []

    def launch_shapes(self, site: Site, device: DeviceSpec, *, search: bool) -> list[GemmTiles]:
        # Routing is uneven, and an expert that overflows its tile has its weights read again.
        tokens = -(-2 * site.typical_rows * self.top_k // self.count)
        wider = max(
            self.gate_up,
            self.down,
            key=lambda each: (not isinstance(each, Grouped), each.triton_bytes),
        )
        size = gemm_size(wider, tokens, (2 * self.inner, self.hidden), may_split=False)
        visited = min(self.held, -(-site.typical_rows * self.top_k * self.held // self.count))
        return gemm_shapes(replace(size, weights=visited), device, search=search)

    def probe(self, site: Site, inputs: Inputs) -> Probe:
        count, held, form = self.count, self.held, self.down.input_form
        x = on_fp8_grid(inputs.random(site.typical_rows, self.hidden, seed=1), form)
        gate_up = self.gate_up.for_probes((held, 2 * self.inner, self.hidden), inputs.device)
        down = self.down.for_probes((held, self.hidden, self.inner), inputs.device, seed=2)
        params = ExpertParams(self.gate)
        if self.biased:  # large enough to reach the limit of a clamped gate
            biases = inputs.random(held, 2 * self.inner) * 4, inputs.random(held, self.hidden)
            params = ExpertParams(self.gate, *biases)
        if self.ordered:
            params = replace(params, order=inputs.random(held, self.hidden).argsort().int())

        def routes(tokens: int, seed: int, favour: float = 0.0) -> Routes:
            logits = inputs.random(tokens, count, seed=seed).float()
            logits[:, -1] += favour
            return Route.reference(logits, Routing(self.top_k, 0.0, held=(count - held, count)))

        def outputs(kernel: Kernel) -> list[Tensor]:
            # Nearly every token visits the last expert, which so fills several tiles.
            tokens = min(site.rows[0] + 2, len(x))
            return [kernel(x[:tokens], routes(tokens, 3, favour=4), gate_up, down, form, params)]

        def timed(kernel: Kernel) -> tuple[Calls, int]:
            visited = max(1, int((routes(len(x), 0)[0].unique() < held).sum()))
            moved = (gate_up.nbytes + down.nbytes) // held * visited
            varied = [routes(len(x), seed) for seed in range(copies_to_outlast_caches(moved, 16))]
            return [partial(kernel, x, each, gate_up, down, form, params) for each in varied], moved

        def exact(x: Tensor, routes: Routes, *_: object) -> Tensor:
            """The reference's own roundings would add more error than a kernel has."""
            return self.reference(x.float(), routes, gate_up, down, None, params)

        return Probe(outputs, timed, inputs.tolerance_in(form), exact)
