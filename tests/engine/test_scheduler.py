import itertools
import random
import sys

import pytest

from tests.support.fake_executor import (
    VOCAB_SIZE,
    block_data,
    expected_output,
    random_states,
    random_windows,
)
from tests.support.harness import Harness
from vllm_rocm.cache_layout import CacheGroup, pages_for
from vllm_rocm.core import scheduler
from vllm_rocm.core.sequence import NEVER
from vllm_rocm.speculation import Speculation

either_way = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])


@pytest.mark.parametrize("seed", range(600))
def test_random_traffic_gives_right_tokens_and_leaks_no_block(seed, monkeypatch):
    """Half of the runs draft, and a third take KV from elsewhere, two blocks a step."""
    monkeypatch.setattr(scheduler, "_LOADED_BYTES_A_STEP", 16)
    rng = random.Random(seed)
    chunked, block_size = rng.random() < 0.8, rng.choice([1, 2, 4])
    harness = Harness(
        blocks=rng.randint(20, 70) // block_size,
        seqs=rng.randint(1, 6),
        budget=rng.randint(1, 24) if chunked else 50,
        block_size=block_size,
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=chunked,
        overlap=rng.random() < 0.7,
        speculation=Speculation("ngram", rng.randint(1, 4), 5) if seed % 2 else None,
        max_model_len=rng.choice([38, 99]),
    )
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(14)] for _ in range(2)]
    for index in range(25):
        stem = rng.choice(stems)[: rng.randint(1, 14)]
        stems.append(prompt := stem + rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 4)))
        stops = frozenset([0] if rng.random() < 0.5 else [])
        harness.add(
            str(index),
            prompt,
            rng.randint(1, 20),
            stop_token_ids=stops,
            priority=rng.randint(0, 2),
            received=seed % 3 == 0 and rng.random() < 0.6,
            exports_kv=True,
        )
        stems.append(prompt + expected_output(harness.requests[str(index)]))
        for _ in range(rng.randint(0, 4)):
            harness.step()
        if rng.random() < 0.2:
            harness.abort(str(rng.randint(0, index)))
        if rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()
    for name, update in harness.ended.items():
        if update and update.group.exported_kv is not None:
            expected = block_data(harness.requests[name].prompt, block_size)
            assert update.group.exported_kv.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(400))
@pytest.mark.parametrize("recurrent", [False, True], ids=["windows", "states"])
def test_random_traffic_over_mixed_groups_reads_only_the_pages_that_it_expects(
    recurrent, seed, monkeypatch
):
    """Half of the runs draft, and a quarter recompute as LongRoPE switches."""
    rng = random.Random(seed)
    chunked, block_size, windows = rng.random() < 0.85, rng.choice([1, 2, 4]), random_windows(rng)
    windows, state = ({0: 1}, random_states(rng, monkeypatch)) if recurrent else (windows, 0)
    groups = [CacheGroup(block_size, *each) for each in windows.items()]
    harness = Harness(
        blocks=pages_for(groups, 32) + state + rng.choice([0, 3, 20, 150]),
        seqs=rng.randint(1, 6),
        budget=rng.randint(1, 24) if chunked else 60,
        windows=windows,
        state=state,
        block_size=block_size,
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=chunked,
        overlap=rng.random() < 0.7,
        speculation=Speculation("ngram", rng.randint(1, 4), 5) if seed % 2 else None,
        max_model_len=50,
    )
    switch = harness.device.rescales_after = rng.randint(5, 25) if seed % 8 < 2 else NEVER
    stems = [rng.choices(range(VOCAB_SIZE), k=26) for _ in range(2)]
    for index in range(16):
        stem = rng.choice(stems)[: rng.randint(1, 26)]
        prompt = stem + rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 4))
        options = {"priority": rng.randint(0, 2), "rescales_after": switch}
        harness.add(str(index), prompt, rng.randint(1, 20), **options)
        stems.append(prompt + expected_output(harness.requests[str(index)]))
        for _ in range(rng.randint(0, 8)):
            harness.step()
        if rng.random() < 0.2:
            harness.abort(str(rng.randint(0, index)))
        if recurrent and rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()


@either_way
def test_a_window_gives_up_its_blocks_during_a_prompt_whose_chunks_shrink_to_fit(overlap):
    harness = Harness(blocks=50 + 5 * 6, budget=64, windows={0: 1, 10: 5}, overlap=overlap)
    harness.add("long", [1, 2, 3] * 60, 20)
    harness.finish()
    assert len(harness.tokens["long"]) == 20
    assert [plan.num_new for plan in harness.device.plans[:3]] == [[28], [16], [16]]
    assert harness.scheduler.num_preemptions == 0


def test_windows_let_more_sequences_run_at_once_than_their_whole_contexts_would():
    harness = Harness(blocks=4 * (25 + 5 * 8), budget=16, windows={0: 1, 10: 5})
    for name in range(4):
        harness.add(str(name), [name] * 60, 40)
    harness.finish()
    assert max(len(plan.tickets) for plan in harness.device.plans) == 4
    assert harness.scheduler.num_preemptions == 0


def test_the_window_at_the_end_of_a_prompt_outlasts_those_in_its_middle():
    harness = Harness(blocks=300, budget=16, windows={0: 1, 10: 5})
    first, other = [1, 2, 3] * 30, [4, 5] * 100
    prompts = {"first": first, "other": other, "again": [*first, 6], "middle": [*first[:50], 6]}
    for name, prompt in prompts.items():
        harness.add(name, prompt, 30)
        harness.finish()
    assert [update.group.num_cached_tokens for update in harness.ended.values()] == [0, 0, 88, 0]


def test_a_shared_prefix_whose_window_was_evicted_is_kept_once_it_has_been_missed():
    harness, system = Harness(blocks=400, budget=16, windows={0: 1, 10: 5}), [1, 2, 3] * 14
    for turn in range(3):
        harness.add(f"talk {turn}", system + [4 + turn] * 40, 1)
        harness.finish()
        harness.add(f"other {turn}", [4 + turn] * 260, 1)
        harness.finish()
    assert [harness.ended[f"talk {n}"].group.num_cached_tokens for n in range(3)] == [0, 0, 40]


def test_a_model_with_only_windows_keeps_a_shared_prefix_ahead_of_older_blocks():
    harness, system = Harness(blocks=100, budget=16, windows={10: 1}), [1, 2, 3] * 8
    for old in range(60):
        harness.add(f"old {old}", [6, *divmod(old, 7), *[0] * 6], 1)
    for turn in range(3):
        for name, prompt in (("other", [4 + turn] * 60), ("talk", system + [4 + turn] * 40)):
            harness.finish()
            harness.add(f"{name} {turn}", prompt, 1)
    harness.finish()
    assert [harness.ended[f"talk {n}"].group.num_cached_tokens for n in range(3)] == [0, 24, 24]


@either_way
def test_drafts_pause_while_they_fail_and_while_the_batch_is_large(overlap):
    def drafting_share(accuracy, requests):
        speculation = Speculation("ngram", 4, disable_by_batch_size=2)
        harness = Harness(blocks=999, overlap=overlap, speculation=speculation)
        harness.device.accuracy = accuracy
        for name in range(requests):
            harness.add(str(name), [name], 200)
        harness.finish()
        return sum(bool(plan.drafting) for plan in harness.device.plans) / len(harness.device.plans)

    assert drafting_share(1, 2) > 0.95
    assert drafting_share(0.3, 1) > 0.9
    assert 0.05 < drafting_share(0, 1) < 0.12
    assert drafting_share(1, 3) == 0


def test_drafts_never_crowd_a_running_sequence_out_of_a_step():
    harness = Harness(blocks=999, budget=12, speculation=Speculation("ngram", 4, 99))
    harness.device.accuracy = 1
    for name in range(8):
        harness.add(str(name), [name], 30)
    harness.finish()
    assert {len(plan.tickets) for plan in harness.device.plans} == {8}


def test_an_abort_drops_the_kv_that_was_yet_to_load(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOADED_BYTES_A_STEP", 64)
    harness = Harness()
    harness.add("moved", [2] * 23, 1, received=True)
    harness.step()
    harness.abort("moved")
    harness.add("next", [1], 1)
    harness.finish()
    assert [plan.block_loads for plan in harness.device.plans] == [[]]


def test_received_kv_loads_a_little_in_each_step_of_the_others(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOADED_BYTES_A_STEP", 64)
    harness = Harness()
    harness.add("running", [1], 9)
    harness.add("moved", [2] * 23, 1, received=True)
    harness.finish()
    plans = harness.device.plans[:3]
    assert [len(plan.block_loads[0][0]) for plan in plans] == [2, 2, 1]
    assert [plan.num_new for plan in plans] == [[1], [1], [1, 3]]


def test_decodes_and_prompt_chunks_share_one_budget():
    harness = Harness(budget=8)
    harness.add("short", [1, 2], 5)
    harness.add("long", [3] * 15, 1)
    harness.finish()
    assert [plan.num_new for plan in harness.device.plans[:3]] == [[2, 6], [1, 7], [1, 2]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    harness = Harness(budget=16, chunked_prefill=False)
    harness.add("short", [1, 2], 2)
    harness.add("long", [3] * 15, 1)
    harness.finish()
    assert [plan.num_new for plan in harness.device.plans] == [[2], [1, 15]]


def test_a_step_is_queued_before_the_last_one_is_collected_and_none_is_wasted():
    harness = Harness(overlap=True)
    harness.add("a", [1], 3)
    harness.finish()
    assert (
        ", ".join(harness.device.events)
        == "queue 1, queue 2, collect 1, queue 3, collect 2, collect 3"
    )


def test_a_decode_plan_carries_changes_only():
    harness = Harness(blocks=300, budget=1000)
    harness.add("a", [1] * 1000, 9)
    harness.finish()
    decodes = harness.device.plans[1:]
    assert not any(plan.admissions for plan in decodes)
    assert [len(blocks) for plan in decodes for *_, blocks in plan.new_pages] == [1, 1]


@either_way
def test_a_fully_cached_prompt_recomputes_its_last_block_and_still_extends(overlap):
    harness = Harness(overlap=overlap)
    for name, prompt in [("first", [1] * 8), ("again", [1] * 8), ("longer", [1] * 8 + [2])]:
        harness.add(name, prompt, 2)
        harness.finish()
    assert [update.group.num_cached_tokens for update in harness.ended.values()] == [0, 4, 8]


@either_way
def test_generated_tokens_are_cached(overlap):
    harness = Harness(overlap=overlap)
    harness.add("turn 1", [1, 2], 11)
    harness.finish()
    harness.add("turn 2", [1, 2, *harness.tokens["turn 1"], 3], 1)
    harness.finish()
    assert harness.ended["turn 2"].group.num_cached_tokens == 12


def test_requests_of_one_step_share_a_prefix_unless_their_salts_differ():
    harness = Harness()
    for name, salt in [("a", b""), ("b", b""), ("c", b"salt")]:
        harness.add(name, [1] * 9, 1, cache_salt=salt)
    harness.finish()
    assert harness.device.plans[0].num_new == [9, 1, 9]


def test_lower_priority_numbers_run_first():
    harness = Harness(seqs=1)
    for name, priority in [("late", 5), ("urgent", -1), ("first", 0), ("second", 0)]:
        harness.add(name, [1], 2, priority=priority)
    harness.finish()
    assert list(harness.ended) == ["urgent", "first", "second", "late"]


@either_way
def test_the_least_urgent_request_is_the_one_preempted(overlap):
    harness = Harness(blocks=6, overlap=overlap)
    harness.add("early", [1] * 4, 16, priority=1)
    harness.step()
    harness.add("urgent", [2] * 4, 16)
    harness.finish()
    assert harness.ended["early"].group.num_preemptions > 0
    assert harness.ended["urgent"].group.num_preemptions == 0


@either_way
def test_a_request_may_fill_the_whole_pool_and_the_next_runs(overlap):
    harness = Harness(blocks=4, overlap=overlap)
    harness.add("growing", [1] * 10, 50)
    harness.add("short", [2] * 7, 3)
    harness.finish()
    assert len(harness.tokens["growing"]) == 6
    assert [update.finish_reason for update in harness.ended.values()] == ["length"] * 2


def test_an_abort_that_meets_the_last_token_frees_once_and_its_id_can_be_reused():
    harness = Harness(seqs=1, overlap=True)
    harness.add("a", [1, 2, 3], 1)
    harness.step()
    harness.scheduler.abort("a")
    harness.add("a", [4, 5], 6)  # takes the same slot while the old result is on its way
    harness.finish()
    assert len(harness.tokens["a"]) == 6


@either_way
def test_requests_survive_a_step_that_raises(overlap, monkeypatch):
    harness = Harness(overlap=overlap)
    harness.add("a", [1] * 5, 8)
    harness.step()
    harness.add("b", [2] * 9, 8)
    with monkeypatch.context() as patch:
        patch.setattr(harness.device, "forward", lambda plan: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            harness.step()
    harness.finish()
    assert harness.ended["b"].finish_reason == "length"


@either_way
def test_no_block_leaks_wherever_a_step_is_cut_off(overlap):
    def cut_off(line):
        harness, lines = Harness(blocks=5, overlap=overlap), itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename.endswith(("scheduler.py", "manager.py", "pool.py")):
                if event == "line" and next(lines) == line:
                    raise KeyboardInterrupt
                return trace

        for name in "ab":
            harness.add(name, [1] * 5, 8)
        sys.settrace(trace)
        try:
            while len(harness.ended) < 2:
                harness.core.step()
                harness.ended |= {n: None for n in "ab" if n not in harness.scheduler._unfinished}
            return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
            for name in "ab":
                harness.scheduler.abort(name)
            assert harness.scheduler.kv.pool.num_free == 5

    assert sum(1 for _ in itertools.takewhile(cut_off, itertools.count())) > 300
