"""Runs a prompt with every kernel beside its reference, to find the first at which they part."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.cases import FP8_TOLERANCE, relative_error, tolerance_for
from vllm_rocm.kernels.fp8 import Matrix, Scaled, address_of
from vllm_rocm.kernels.interface import Kernels
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.plan import SCRATCH_BLOCK, Admission, Plan, Sampling
from vllm_rocm.platforms.binding import REFERENCES, Kernel
from vllm_rocm.platforms.site import Site, serving, size_of
from vllm_rocm.worker.worker import Worker

NEW_TOKENS = 4


@dataclass(frozen=True)
class Difference:
    step: int  # 0 is the prompt
    layer: str  # the weight that was used last
    operation: str
    kernel: str
    error: float


@dataclass(frozen=True)
class Comparison:
    calls: int
    tolerance: float
    largest: Difference
    first_beyond_tolerance: Difference | None


def compare_with_references(config: EngineConfig, prompt: list[int]) -> Comparison:
    """Both get the same inputs at every call, so an error is blamed where it starts."""
    length, budget = len(prompt) + NEW_TOKENS, max(config.scheduler.max_num_batched_tokens, 8192)
    if not prompt or length > config.model.max_model_len or len(prompt) > budget:
        most = min(budget, config.model.max_model_len - NEW_TOKENS)
        raise ValueError(f"The prompt has {len(prompt)} tokens; it must have 1 to {most}")
    blocks = -(-length // config.scheduler.block_size)
    config = replace(
        config,
        args=replace(config.args, enforce_eager=True, num_gpu_blocks_override=blocks),
        model=replace(config.model, max_model_len=length),
        scheduler=replace(config.scheduler, max_num_seqs=1, max_num_batched_tokens=len(prompt)),
    )
    witness = _Witness()
    worker = Worker(config, Group(), witness.wrap)
    worker.runner.kv_cache.zero_()
    witness.chosen = worker.by_site
    plan = Plan(
        admissions=[Admission(0, prompt, len(prompt), 0, Sampling())],
        new_blocks=[(0, 0, [SCRATCH_BLOCK + 1 + index for index in range(blocks)])],
    )
    for witness.step in range(NEW_TOKENS):
        new, context = 1 if witness.step else len(prompt), len(prompt) + witness.step
        step = replace(
            plan, tickets=[0], slots=[0], num_new=[new], max_lens=[context], samples=[True]
        )
        worker.runner.forward(step)
        worker.runner.sample(None)()
        plan = Plan()
    seen = witness.differences
    shape = config.model.shape
    tolerance = tolerance_for(shape)
    if shape.activations_fp8 or shape.cache_format:
        tolerance = 2 * FP8_TOLERANCE  # the kernel and its reference each round
    beyond = (d for d in seen if d.error > (0 if d.operation == "sample" else tolerance))
    return Comparison(len(seen), tolerance, max(seen, key=lambda d: d.error), next(beyond, None))


class _Witness:
    def __init__(self) -> None:
        self.step = -1  # warming up
        self.differences: list[Difference] = []
        self.chosen: dict[Site, str] = {}
        self._layer = ""

    def wrap(self, ctx: LayerContext) -> Kernels:
        self._names = ctx.names
        names = (field.name for field in fields(Kernels))
        return Kernels(
            **{name: partial(self._run, name, getattr(ctx.kernels, name)) for name in names}
        )

    def _run(self, operation: str, kernel: Kernel, *arguments: Any) -> Any:
        if self.step < 0:
            return kernel(*arguments)
        for argument in arguments[1:3]:
            if isinstance(argument, Tensor | Scaled):
                self._layer = self._names.get(address_of(argument), self._layer)
        changed = _CHANGED_IN_PLACE.get(operation, ())
        copies = [
            a.clone() if i in changed and a is not None else a for i, a in enumerate(arguments)
        ]
        if operation == "folded_linear" and (norm := arguments[3]):
            copies[3] = replace(norm, stream=norm.stream.clone())
        expected = _results(operation, getattr(REFERENCES, operation)(*copies), copies)
        returned = kernel(*arguments)
        error = max(map(relative_error, _results(operation, returned, list(arguments)), expected))
        served_by = self.chosen[
            serving(list(self.chosen), operation, size_of(operation, arguments))
        ]
        self.differences.append(Difference(self.step, self._layer, operation, served_by, error))
        return returned


_CHANGED_IN_PLACE = {
    "rms_norm": (3,),
    "rope_and_cache": (0, 2),
    "prefill_attention": (4,),
    "decode_attention": (4,),
}


def _results(operation: str, returned: Any, arguments: list[Any]) -> list[Matrix]:
    if operation == "rope_and_cache":
        qkv, cache = arguments[0], arguments[2]
        return [qkv[:, : -2 * cache.shape[2]], cache.float().transpose(2, 3).flatten(0, 2)]
    if operation == "folded_linear" and arguments[3]:
        return [returned, arguments[3].stream]
    if operation == "route":
        return [returned[1]]  # the experts could differ by rounding only where the weights tie
    outputs = [returned, *(arguments[index] for index in _CHANGED_IN_PLACE.get(operation, ()))]
    return [o[:, None] if operation == "sample" else o for o in outputs if o is not None]
