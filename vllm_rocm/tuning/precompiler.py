"""Has the Triton kernels that are about to be checked compiled first, and all at once."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Inputs, Kernel
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import TRITON, Site
from vllm_rocm.ops.dispatch import Sites, bind
from vllm_rocm.tuning.risks import COMPILING, Risks


class Precompiler:
    """It launches no kernel, and gives no verdict. So the check finds what it would without it."""

    def __init__(self, setup: Setup, inputs: Inputs, risks: Risks) -> None:
        self._setup, self._inputs, self._risks = setup, inputs, risks
        self._done: set[tuple[str, str]] = set()

    def compile(self, sites: Sites, kernels: Mapping[Site, Sequence[str]]) -> None:
        due = {
            site: [n for n in names if n.startswith(TRITON) and (str(site), n) not in self._done]
            for site, names in kernels.items()
        }
        if not (self._setup.device.is_gpu and any(due.values())):  # a CPU only interprets
            return
        if COMPILING in self._risks.crashes():
            return
        from vllm_rocm.kernels.triton.ahead import only_compiling

        with self._risks.taking(COMPILING), torch.inference_mode(), only_compiling():
            for site, names in due.items():
                self._done |= {(str(site), name) for name in names}
                for operation in sites[site] if names else ():
                    self._run_probe(operation, site, names)
        torch.cuda.empty_cache()

    def _run_probe(self, operation: Operation, site: Site, names: Sequence[str]) -> None:
        kernels = [bind(operation, site, name, self._setup) for name in names]
        probe = operation.probe(site, self._inputs)
        probe.outputs(partial(_call_all, kernels, probe.reference or operation.reference))


def _call_all(kernels: Sequence[Kernel], reference: Kernel, *arguments: Any) -> Any:
    """The kernels write nothing, so the probe goes on with the reference's result."""
    for kernel in kernels:
        with suppress(Exception):  # its trial will tell of it
            kernel(*arguments)
    return reference(*arguments)
