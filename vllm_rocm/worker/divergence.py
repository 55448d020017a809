"""Runs a prompt with every kernel beside its reference, to find the first at which they part."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.cases import FP8_TOLERANCE, TOLERANCE, relative_error
from vllm_rocm.kernels.encodings.base import Encoded, address_of
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Kernel
from vllm_rocm.ops.common.site import site_for
from vllm_rocm.ops.dispatch import Choices
from vllm_rocm.plan import SCRATCH_PAGE, Admission, Plan, Sampling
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
        longest = min(budget, config.model.max_model_len - NEW_TOKENS)
        raise ValueError(f"The prompt has {len(prompt)} tokens; it must have 1 to {longest}")
    blocks = -(-length // config.scheduler.block_size)
    config = replace(
        config,
        args=replace(config.args, enforce_eager=True, num_gpu_blocks_override=blocks),
        model=replace(config.model, max_model_len=length),
        scheduler=replace(config.scheduler, max_num_seqs=1, max_num_batched_tokens=len(prompt)),
    )
    witness = _Witness()
    worker = Worker(config, Group(), witness.wrap)
    for stack in worker.runner.cache.stacks:
        stack.zero_()
    witness.choices, witness.names = worker.choices, worker.weights.names_by_address()
    last_page = SCRATCH_PAGE + worker.pool.num_pages
    state = [last_page - index for index in range(worker.pool.state_pages)]
    plan = Plan(
        admissions=[Admission(0, prompt, len(prompt), 0, Sampling(), state_pages=state)],
        new_pages=[
            (0, table, 0, [SCRATCH_PAGE + 1 + table * blocks + index for index in range(blocks)])
            for table in range(len(worker.runner.tables.pages))
        ],
    )
    for witness.step in range(1 if config.model.pooling else NEW_TOKENS):
        new, context = 1 if witness.step else len(prompt), len(prompt) + witness.step
        step = replace(
            plan, tickets=[0], slots=[0], num_new=[new], max_lens=[context], samples=[True]
        )
        worker.runner.forward(step)
        worker.runner.sample(None)()
        plan = Plan()
    seen, shape = witness.differences, config.model.shape
    tolerance = TOLERANCE[shape.dtype]
    if shape.cache_format or witness.quantizes:
        tolerance = 2 * FP8_TOLERANCE  # the kernel and its reference each round
    beyond = (d for d in seen if d.error > (0 if d.operation in witness.exact else tolerance))
    return Comparison(len(seen), tolerance, max(seen, key=lambda d: d.error), next(beyond, None))


class _Witness:
    def __init__(self) -> None:
        self.step = -1  # warming up
        self.differences: list[Difference] = []
        self.choices = Choices({}, {})
        self.names: dict[int, str] = {}  # of the weights, by address
        self.exact: set[str] = set()  # operations that may not differ at all
        self.quantizes = False
        self._layer = ""

    def wrap(self, operation: Operation, kernel: Kernel) -> Kernel:
        self.quantizes |= operation.quantizes
        if operation.EXACT:
            self.exact.add(operation.name)
        return partial(self._run, operation, kernel)

    def _run(self, operation: Operation, kernel: Kernel, *arguments: Any) -> Any:
        if self.step < 0:
            return kernel(*arguments)
        for argument in arguments[1:3]:
            if isinstance(argument, Tensor | Encoded):
                self._layer = self.names.get(address_of(argument), self._layer)
        copies = operation.scratch_copy(arguments)
        expected = operation.results(operation.reference(*copies), copies)
        returned = kernel(*arguments)
        error = max(map(relative_error, operation.results(returned, arguments), expected))
        chosen, layer = self.choices.of(operation), self._layer.removesuffix(".weight")
        served_by = chosen[site_for(operation.rows_of(arguments), list(chosen))]
        self.differences.append(Difference(self.step, layer, operation.name, served_by, error))
        return returned
