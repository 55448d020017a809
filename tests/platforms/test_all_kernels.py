"""The report's check of every kernel, whichever the model has."""

import importlib
import pkgutil

from tests.support.engines import force_triton
from vllm_rocm import envs, ops
from vllm_rocm.entrypoints.diagnostics.report import all_kernels
from vllm_rocm.entrypoints.diagnostics.report.specimens import specimens
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.dispatch import sites_of
from vllm_rocm.platforms import cards
from vllm_rocm.weights.dialects.base import Destination


def every_operation():
    for found in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        for each in vars(importlib.import_module(found.name)).values():
            if isinstance(each, type) and issubclass(each, Operation):
                yield from [each] if each.__module__ == found.name else []


def sites_on(card):
    device, env = cards.find(card).device, envs.read()
    for group in specimens(Destination("bfloat16", device, env)).values():
        yield from sites_of(group, Setup(device, env)).items()


def test_every_operation_has_a_specimen_that_reaches_a_kernel():
    """If this fails, add a use of the new operation to specimens.py."""
    covered = {type(use) for site, uses in sites_on("gfx942") if site.rivals for use in uses}
    assert covered == set(every_operation())


def test_a_warning_leaves_its_full_stop_to_the_doctor():
    warnings = {use.reference_warning for _, uses in sites_on("gfx942") for use in uses} - {None}
    assert warnings
    assert [each for each in warnings if each.endswith(".")] == []


def test_the_child_judges_the_groups_that_are_left(monkeypatch):
    def two_groups(place):
        small = specimens(Destination("float16", place.device, place.env))
        gates = [each for group in small.values() for each in group if each.name == "sigmoid_gate"]
        return {"Done": [], "Gates": gates}

    force_triton(monkeypatch, "ACTIVATION")
    monkeypatch.setattr(all_kernels, "specimens", two_groups)
    events = []
    all_kernels.check({"finished": ["Done"]}, lambda **event: events.append(event))
    begins, found, through = events
    assert (begins, through) == ({"begins": "Gates"}, {"is_through": True})
    (row,) = found["found"]["Gates"]["kernels"]
    assert (row["verdicts"]["triton"]["status"], found["found"]["Gates"]["faults"]) == ("ok", [])
