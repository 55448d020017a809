"""Where recurrent states are copied, and so which requests hit."""

import random

import pytest

from tests.engine import test_forks
from tests.engine.test_scheduler import either_way
from tests.support.harness import Harness
from vllm_rocm.core.beam_search import BeamSettings
from vllm_rocm.core.cache import states
from vllm_rocm.speculation import Speculation


def text(length, seed):
    return random.Random(seed).choices(range(7), k=length)


def recurrent(**options):
    return Harness(**{"blocks": 2000, "budget": 999, "state": 20, "block_size": 16} | options)


def cached(harness):
    harness.finish()
    return [harness.ended[name].group.num_cached_tokens for name in harness.requests]


def snapshots(harness):
    return [each.length for plan in harness.device.plans for each in plan.snapshots]


@either_way
def test_a_snapshot_costs_a_prompt_no_step_and_the_next_turn_hits_without_its_last_tokens(overlap):
    harness, prompt = recurrent(overlap=overlap), text(130, 0)
    harness.add("first", prompt, 1)
    harness.finish()
    harness.add("second", prompt[:-4] + text(50, 1), 1)
    assert cached(harness) == [0, 112]
    assert [plan.num_new for plan in harness.device.plans] == [[130], [64]]


@either_way
def test_a_system_prompt_that_many_share_is_computed_twice_and_its_kv_is_held_once(overlap):
    harness, system = recurrent(overlap=overlap), text(100, 0)
    for name in range(5):
        harness.add(str(name), [*system, name, *text(60, name)], 2)
    assert cached(harness) == [0, 0, 96, 96, 96]
    first_pages = {pages[0] for plan in harness.device.plans[:2] for *_, pages in plan.new_pages}
    assert len(first_pages) == 1


@either_way
@pytest.mark.parametrize("drafts", [None, Speculation("ngram", 5, 9)], ids=["plain", "drafting"])
def test_a_long_answer_is_resumed_from_its_last_rolling_snapshot(drafts, overlap):
    harness, prompt = recurrent(overlap=overlap, speculation=drafts), text(40, 0)
    harness.add("first", prompt, 600)
    harness.finish()
    assert snapshots(harness) == [32, 288, 544]
    assert not drafts or sum(bool(plan.drafting) for plan in harness.device.plans) > 150
    harness.add("second", prompt + harness.tokens["first"] + [1], 1)
    assert cached(harness) == [0, 544]


def test_a_second_question_about_a_long_text_resumes_within_it(monkeypatch):
    monkeypatch.setattr(states, "_PROMPT_STRIDE", 128)
    harness = recurrent()
    for name in range(3):
        harness.add(str(name), [*text(300, 9), name, *text(40, name)], 1)
        harness.finish()
    assert cached(harness) == [0, 256, 288]


@pytest.mark.parametrize("states_that_fit", [4, 12])
def test_a_system_prompt_goes_on_hitting_when_the_pool_limits_the_batch(states_that_fit):
    harness, system = recurrent(blocks=30 + 24 * states_that_fit, seqs=32), text(320, 0)
    for name in range(40):
        harness.add(str(name), [*system, *divmod(name, 7), *text(20, name)], 5 + name % 20)
    assert cached(harness)[2:] == [320] * 38


def test_prompts_that_each_part_elsewhere_leave_most_of_the_pool_to_the_batch():
    harness, story = recurrent(blocks=400, seqs=32), text(480, 0)
    harness.add("whole", story, 60)
    for name in range(1, 30):
        harness.add(str(name), [*story[: 16 * name], *text(8, name)], 30)
    harness.finish()
    assert max(len(plan.tickets) for plan in harness.device.plans) >= 13


def test_samples_that_come_late_do_not_each_compute_the_prompt():
    harness = test_forks.Harness(blocks=200, seqs=32, state=20, budget=999)
    harness.add("samples", text(200, 0), 6, num_samples=30)
    harness.finish()
    assert harness.computed < 2 * 200 + 30 * 12


def test_snapshots_give_way_to_running_sequences():
    harness = recurrent(blocks=3 * (20 + 4))
    for name in range(3):
        harness.add(str(name), text(50, name), 14)
    harness.finish()
    assert (snapshots(harness), harness.scheduler.num_preemptions) == ([], 0)
    assert len(harness.device.plans[0].tickets) == 3


def test_the_snapshot_of_a_prompt_outlasts_those_taken_while_it_was_answered():
    harness, prompt = recurrent(blocks=200, seqs=2), text(40, 0)
    harness.add("long", prompt, 200)
    for name in range(5):
        harness.add(f"short {name}", text(40, 1 + name), 5)
    harness.finish()
    for name in range(4):
        harness.add(f"later {name}", text(40, 11 + name), 5)
    harness.add("again", prompt, 1)
    assert cached(harness)[-1] == 32


def test_a_failed_sequence_takes_its_snapshots_with_it():
    harness, prompt = recurrent(), text(40, 0)
    harness.add("failing", prompt, 9)
    harness.step()
    harness.scheduler.kv.forget(harness.scheduler.running[0])
    harness.abort("failing")
    harness.add("next", prompt, 1)
    harness.finish()
    assert snapshots(harness) == [32, 32]


@either_way
@pytest.mark.parametrize("forks", [{"num_samples": 4}, {"beams": BeamSettings(4)}], ids=str)
def test_forks_copy_the_state_of_their_prompt_even_with_no_prefix_cache(forks, overlap):
    harness = test_forks.Harness(state=3, prefix_caching=False, overlap=overlap)
    harness.add("forks", [1, 2, 3] * 5, 9, **forks)
    harness.finish()
    assert harness.computed == (15 + 8 * 4 if "beams" in forks else 14 + 9 * 4)
