import random

import pytest

from tests.support.fake_executor import VOCAB_SIZE
from tests.support.harness import Harness
from vllm_rocm.core.adapter_turns import AdapterTurns
from vllm_rocm.plan import NO_ADAPTER, Adapter, Sampling


class Adapting(Harness):
    """A request's `top_k` names its adapter, so that the device can tell whether it got that."""

    def __init__(self, **options):
        super().__init__(**options)
        self.loads, places, slots, forward = 0, {NO_ADAPTER: 0}, {}, self.device.forward

        def checked(plan):
            assert all(0 <= each < self.scheduler.config.max_loras for each in plan.adapter_loads)
            self.loads += len(plan.adapter_loads)
            places.update({place: each.factors for place, each in plan.adapter_loads.items()})
            slots.update({new.slot: new for new in plan.admissions})
            assert all(places[slots[s].adapter] == slots[s].sampling.top_k for s in plan.slots)
            forward(plan)

        self.device.forward = checked

    def ask(self, name, number, new_tokens, prompt=(1, 2, 3), **options):
        adapter = Adapter(bytes([number]), number) if number else None
        self.add(
            name, prompt, new_tokens, adapter=adapter, sampling=Sampling(top_k=number), **options
        )


@pytest.mark.parametrize("seed", range(200))
def test_in_random_traffic_each_sequence_runs_with_its_own_adapter(seed):
    rng = random.Random(seed)
    sizes = {"blocks": rng.randint(8, 40), "seqs": rng.randint(1, 8), "budget": rng.randint(1, 24)}
    harness = Adapting(**sizes, overlap=rng.random() < 0.7, max_loras=rng.randint(1, 3))
    for index in range(30):
        prompt = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 12))
        options = {"priority": rng.randint(0, 2)}
        harness.ask(str(index), rng.randint(0, 5), rng.randint(1, 16), prompt, **options)
        for _ in range(rng.randint(0, 3)):
            harness.step()
        if rng.random() < 0.2:
            harness.abort(str(rng.randint(0, index)))
        if rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()


def test_a_stream_of_requests_for_one_adapter_starves_no_other():
    harness = Adapting(max_loras=1)
    for step in range(60):
        harness.ask(f"busy {step}", 1, 6)
        if step == 5:
            harness.ask("second", 2, 6)
            harness.ask("third", 3, 6)
            harness.ask("base", 0, 2)
        harness.step()
        assert step != 7 or "base" in harness.ended
    assert {"second", "third"} <= harness.ended.keys()
    harness.finish()


def test_a_large_job_loads_each_adapter_once_and_looks_at_each_request_a_few_times(monkeypatch):
    looks, may_run = [], AdapterTurns._may_run
    monkeypatch.setattr(AdapterTurns, "_may_run", lambda *a: looks.append(1) or may_run(*a))
    harness = Adapting(max_loras=2)
    for index in range(1000):
        harness.ask(str(index), 1 + index % 4, 2 + index % 7)
    harness.finish()
    assert harness.loads < 12
    assert len(looks) < 8000


def test_an_urgent_request_waits_for_no_backlog_of_another_adapter():
    harness = Adapting(max_loras=1, seqs=4)
    for index in range(100):
        harness.ask(str(index), 1, 4, priority=1)
    harness.step()
    harness.ask("urgent", 2, 2, priority=0)
    harness.finish()
    assert list(harness.ended).index("urgent") <= 4


@pytest.mark.parametrize("is_aborted", [False, True], ids=["less urgent", "aborted"])
def test_a_waiting_request_that_does_not_count_holds_up_no_other(is_aborted):
    harness = Adapting(max_loras=1)
    harness.ask("long", 1, 50)
    harness.ask("waiting", 2, 2, priority=0 if is_aborted else 1)
    harness.step()
    if is_aborted:
        harness.abort("waiting")
    harness.ask("short", 1, 2)
    harness.finish()
    assert list(harness.ended).index("short") < list(harness.ended).index("long")


def test_beside_a_stream_of_urgent_requests_the_others_take_turns():
    harness = Adapting(max_loras=2, seqs=32, blocks=128)
    for step in range(40):
        harness.ask(f"urgent {step}", 1, 6)
        harness.ask(f"busy {step}", 2, 6, priority=1)
        if step == 5:
            harness.ask("third", 3, 2, priority=1)
        harness.step()
    assert "third" in harness.ended
    harness.finish()
