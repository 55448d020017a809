"""The child that checks and times every operation's kernels, whichever the model has."""

from collections.abc import Callable
from typing import Any

from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.diagnostics import doctor_report
from vllm_rocm.entrypoints.diagnostics.report.specimens import specimens
from vllm_rocm.entrypoints.diagnostics.report.workloads import serve
from vllm_rocm.tuning.selector import Selector
from vllm_rocm.weights.dialects.base import Destination

_PAGES = 128


def check(job: dict[str, Any], send: Callable[..., None]) -> None:
    """Names each group before it begins, so that the parent knows where a crash was."""
    with doctor_report.stand_in_model() as folder:
        # Crashes are remembered by the model's shape, so this must be no real model's.
        config = resolve_config(EngineArgs(folder, hf_overrides={"num_hidden_layers": 1}))
    config = doctor_report.lenient(config)
    groups = specimens(Destination(config.model.shape.dtype, config.device, config.env))
    for name, operations in groups.items():
        if name not in job["finished"]:
            send(begins=name)
            selector = Selector(config, operations, _PAGES, 0)
            rows = doctor_report.kernel_rows(selector, selector.choose())
            send(found={name: {"kernels": rows, "faults": list(doctor_report.dropped(rows))}})
    send(is_through=True)


if __name__ == "__main__":
    serve(check)
