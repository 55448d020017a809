"""Samples and beams on a device that checks every read and write of the cache."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.support.fake_executor import (
    VOCAB_SIZE,
    FakeExecutor,
    as_seen,
    block_data,
    digests,
    expected_beams,
    expected_output,
    random_states,
    random_windows,
)
from vllm_rocm.cache_layout import CacheGroup, pages_for
from vllm_rocm.config import SchedulerConfig
from vllm_rocm.core import scheduler
from vllm_rocm.core.beam_search import BeamSettings
from vllm_rocm.core.sequence import NEVER, Request, SequenceGroup
from vllm_rocm.core.step_loop import EngineCore
from vllm_rocm.plan import Image, Sampling
from vllm_rocm.speculation import Speculation


class Harness:
    def __init__(self, blocks=64, seqs=8, budget=64, windows=None, state=0, **options):
        config = SchedulerConfig(seqs, budget, **{"block_size": 4} | options)
        self.device = FakeExecutor(config, blocks, windows, state)
        self.core = EngineCore(config, self.device)
        self.scheduler, self.requests = self.core.scheduler, {}
        self.tokens, self.ended, self.cut = defaultdict(list), set(), set()

    def add(self, name, prompt, new_tokens, received=False, **options):
        sampling = Sampling() if options.get("beams") else Sampling(temperature=1.0, seed=5)
        uncut = [each.end - each.start for each in options.get("images", ()) if each.two_way]
        capacity = self.device.pool.longest_in_steps_of(max(uncut, default=1))
        max_len = min(len(prompt) + new_tokens, capacity)
        request = Request(name, prompt, max_len, sampling, **options)
        self.requests[name] = replace(request, prompt=as_seen(prompt, request.images))
        data = block_data(prompt, self.scheduler.config.block_size)
        self.scheduler.add(request, data if received and len(data) else None)

    def step(self):
        for update in self.core.step():
            key, request = (update.request_id, update.index), self.requests[update.request_id]
            assert key not in self.ended
            self.tokens[key] += update.tokens
            if update.finish_reason:
                self.ended.add(key)
            assert update.error is None
            if search := update.group.search:
                self._expect_no_more_than(request, len(request.prompt) + search._max_tokens)
            if request.prompt_logprobs is not None:
                scores = [score.logprob for score in update.group.prompt_scores]
                assert scores == digests(request.prompt)[:-1]

    def _expect_no_more_than(self, request, max_len):
        """A search may end early only if its beams could fill the cache."""
        if max_len < request.max_len:
            size, groups = self.scheduler.config.block_size, self.device.pool.groups
            shared = len(request.prompt) // size
            most = shared + (-(-max_len // size) - shared) * request.beams.width
            left = [group.first_block(len(request.prompt) - 1) for group in groups]
            pages = sum(g.pages * (most - gone) for g, gone in zip(groups, left, strict=True))
            pages += self.device.pool.state_pages * request.beams.width
            assert pages > self.device.pool.num_pages
            self.requests[request.request_id] = replace(request, max_len=max_len)

    def abort(self, name, index=None):
        self.scheduler.abort(name, index)
        self.cut.add(name if index is None else (name, index))

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.num_running + self.scheduler.num_waiting:
                break
            self.step()
        assert not self.scheduler.num_running + self.scheduler.num_waiting, "it is stuck"
        assert self.scheduler.kv.pool.num_free == self.device.pool.num_pages
        for name, request in self.requests.items():
            seeds = (seq.sampling.seed for seq in SequenceGroup(request, 0).seqs.values())
            outputs = [expected_output(request, seed) for seed in seeds]
            for index, expected in enumerate(expected_beams(request) if request.beams else outputs):
                tokens, whole = self.tokens[name, index], not self.cut & {name, (name, index)}
                assert tokens == (expected if whole else expected[: len(tokens)])
                assert not whole or (name, index) in self.ended

    @property
    def computed(self):
        return sum(sum(plan.num_new) for plan in self.device.plans)


@pytest.mark.parametrize("seed", range(300))
def test_random_forks_aborts_and_preemptions_leak_no_block_and_write_no_shared_one(
    seed, monkeypatch
):
    """In half of the runs the cache is tight. Some requests take KV from elsewhere."""
    monkeypatch.setattr(scheduler, "_LOADED_BYTES_A_STEP", 2**25 if seed % 3 else 16)
    rng = random.Random(seed)
    chunked, block_size, seqs = rng.random() < 0.8, rng.choice([1, 2, 4]), rng.randint(1, 8)
    harness = Harness(
        blocks=rng.randint(*(20, 32) if seed % 2 else (32, 120)) // block_size,
        seqs=seqs,
        budget=rng.randint(seqs, 24) if chunked else 50,
        block_size=block_size,
        prefix_caching=rng.random() < 0.7,
        chunked_prefill=chunked,
        overlap=rng.random() < 0.7,
    )
    stems = [rng.choices(range(VOCAB_SIZE), k=14) for _ in range(2)]
    for index in range(15):
        prompt = rng.choice(stems)[: rng.randint(1, 14)] + [index % VOCAB_SIZE] * rng.randint(0, 2)
        beams = BeamSettings(rng.randint(1, seqs), rng.choice([-1, 0, 1, 2]))
        scored = {"prompt_logprobs": 0 if rng.random() < 0.3 else None}
        forks = rng.choice([{}, {"num_samples": rng.randint(2, 10)}, {"beams": beams}])
        harness.add(
            str(index),
            prompt,
            rng.randint(1, 14),
            stop_token_ids=frozenset([0] if rng.random() < 0.5 else []),
            priority=rng.randint(0, 2),
            **forks,
            **scored if "beams" in forks or rng.random() < 0.5 else {"received": True},
        )
        for _ in range(rng.randint(0, 8)):
            harness.step()
        if rng.random() < 0.3:
            name = str(rng.randint(0, index))
            one = None if harness.requests[name].beams else rng.choice([None, 0, 1])
            harness.abort(name, one)
        if rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.parametrize("recurrent", [False, True], ids=["windows", "states"])
def test_random_forks_over_mixed_groups_read_only_the_pages_that_they_expect(
    recurrent, seed, monkeypatch
):
    """A quarter of the runs recompute as LongRoPE switches. With states, a third draft."""
    rng = random.Random(seed)
    block_size, seqs, windows = rng.choice([1, 2, 4]), rng.randint(1, 8), random_windows(rng)
    windows, state = ({0: 1}, random_states(rng, monkeypatch)) if recurrent else (windows, 0)
    groups = [CacheGroup(block_size, *each) for each in windows.items()]
    harness = Harness(
        blocks=pages_for(groups, 24) + state + rng.choice([0, 5, 30, 300]),
        seqs=seqs,
        budget=rng.randint(seqs, 24),
        windows=windows,
        state=state,
        speculation=Speculation("ngram", 2, 99) if recurrent and seed % 3 == 0 else None,
        block_size=block_size,
        prefix_caching=rng.random() < 0.7,
        overlap=rng.random() < 0.7,
    )
    switch = harness.device.rescales_after = NEVER if seed % 4 else rng.randint(5, 25)
    stems = [rng.choices(range(VOCAB_SIZE), k=20) for _ in range(2)]
    for index in range(10):
        if not index or rng.random() < 0.6:  # else it repeats the last, and so its output too
            prompt = rng.choice(stems)[: rng.randint(1, 20)]
            prompt += [index % VOCAB_SIZE] * rng.randint(0, 2)
            beams = BeamSettings(rng.randint(1, seqs), rng.choice([-1, 0, 1, 2]))
            forks = rng.choice([{}, {"num_samples": rng.randint(2, 10)}, {"beams": beams}])
        harness.add(
            str(index),
            prompt[:],
            rng.randint(1, 14),
            priority=rng.randint(0, 2),
            prompt_logprobs=0 if rng.random() < 0.3 else None,
            rescales_after=switch,
            **forks,
        )
        for _ in range(rng.randint(0, 8)):
            harness.step()
        if rng.random() < 0.2:
            harness.abort(str(rng.randint(0, index)))
        if rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()


@pytest.mark.parametrize("seed", range(400))
def test_random_images_are_never_confused_and_two_way_ones_never_cut(seed, monkeypatch):
    """Prompts have the same tokens. Steps and caches may be the smallest that the door admits."""
    rng, two_way, size = random.Random(seed), seed % 4 > 0, 7
    block_size, seqs, windows = rng.choice([1, 2, 4]), rng.randint(1, 7), random_windows(rng)
    windows, state = (windows, 0) if two_way else ({0: 1}, random_states(rng, monkeypatch))
    groups = [CacheGroup(block_size, *each) for each in windows.items()]
    harness = Harness(
        blocks=pages_for(groups, 24, size) + state + rng.choice([0, 0, 5, 30, 300]),
        seqs=seqs,
        budget=rng.choice([size, size + 3, 24]),
        windows=windows,
        state=state,
        speculation=Speculation("ngram", 2, 99) if seed % 3 == 0 else None,
        block_size=block_size,
        prefix_caching=rng.random() < 0.8,
        overlap=rng.random() < 0.7,
    )
    stem = rng.choices(range(VOCAB_SIZE), k=22)
    starts = sorted(rng.sample(range(4), 1) + rng.sample(range(10, 14), 1))
    for index in range(10):
        prompt = stem[: rng.randint(1, 22)]
        images = [
            Image(at, at + size, bytes([rng.randint(1, 2)]), None, two_way, pixels="some")
            for at in starts
            if at + size < len(prompt) and rng.random() < 0.9
        ]
        beams = BeamSettings(rng.randint(1, seqs), 1)
        forks = rng.choice([{}, {"num_samples": rng.randint(2, 10)}, {"beams": beams}])
        options = {"priority": rng.randint(0, 2), "images": tuple(images), **forks}
        harness.add(str(index), prompt, rng.randint(1, 9), **options)
        for _ in range(rng.randint(0, 8)):
            harness.step()
        if rng.random() < 0.2:
            harness.abort(str(rng.randint(0, index)))
        if rng.random() < 0.03:
            harness.scheduler.restart()
    harness.finish()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("windows", [None, {0: 1, 30: 2}], ids=str)
def test_a_sample_does_not_copy_a_block_that_the_same_step_has_yet_to_write(overlap, windows):
    """The second request's first sample hits its twin's output while that is only queued."""
    harness = Harness(blocks=200, overlap=overlap, windows=windows)
    harness.add("other", [4] * 50, 1)
    for name in "ab":
        harness.add(name, [1, 2, 3] * 2, 20, num_samples=2)
    for _ in range(12):
        harness.step()
    harness.scheduler.restart()
    harness.finish()


def test_samples_fork_with_the_window_of_their_prompt():
    harness = Harness(windows={0: 1, 6: 2}, prefix_caching=False)
    harness.add("samples", [1, 2, 3] * 9, 5, num_samples=4)
    harness.finish()
    assert harness.computed == 26 + 4 * 5


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("new_tokens", [1, 5])
def test_the_prompt_is_computed_once_even_with_no_prefix_cache(overlap, new_tokens):
    harness = Harness(prefix_caching=False, overlap=overlap)
    for name in "abc":  # the third must leave the others' slots alone
        harness.add(name, [1, 2, 3] * 5, new_tokens, num_samples=4)
    harness.finish()
    assert harness.computed == 3 * (14 + 4 * new_tokens)
    assert len(harness.device.plans[1].page_copies) == 2 * 3


def test_beams_compute_one_token_each_and_batch_with_other_requests():
    harness = Harness(prefix_caching=False)
    harness.add("beams", [1, 2, 3] * 5, 9, beams=BeamSettings(4))
    harness.add("plain", [4], 20)
    harness.finish()
    assert harness.computed == 15 + 8 * 4 + 20
    assert [len(plan.tickets) for plan in harness.device.plans[2:10]] == [5] * 8


def test_a_step_of_beams_is_queued_before_the_last_one_is_collected():
    harness = Harness(overlap=True)
    harness.add("beams", [1, 2, 3] * 5, 9, beams=BeamSettings(2))
    harness.finish()
    events, last = harness.device.events, len(harness.device.plans)
    assert last == 10
    assert all(events.index(f"queue {n + 1}") < events.index(f"collect {n}") for n in range(3, 10))


def test_a_preempted_search_comes_back_with_the_same_beams():
    harness = Harness(blocks=16)
    harness.add("plain", [4] * 28, 30)
    harness.add("beams", [1, 2, 3] * 3, 16, beams=BeamSettings(3))
    harness.finish()
    assert harness.scheduler.num_preemptions > 0
    assert harness.requests["beams"].max_len == 25


@pytest.mark.parametrize("overlap", [False, True])
def test_a_search_that_outgrows_the_cache_ends_with_its_best_beams_so_far(overlap):
    harness = Harness(blocks=7, overlap=overlap)
    harness.add("beams", [1] * 5, 20, beams=BeamSettings(6))
    harness.add("plain", [4], 5)
    harness.finish()
    assert [len(harness.tokens["beams", index]) for index in range(6)] == [4] * 6


def test_the_copies_of_a_search_that_leaves_spare_the_kv_that_the_next_request_receives():
    harness = Harness(blocks=4)
    harness.add("beams", [3] * 5, 9, beams=BeamSettings(6))
    harness.add("moved", [2] * 13, 2, received=True)
    harness.finish()
    (plan,) = [plan for plan in harness.device.plans if plan.block_loads]
    assert plan.releases
    assert not plan.page_copies


def test_a_search_ends_once_no_live_beam_can_reach_the_finished_ones():
    harness = Harness()
    harness.add("beams", [1], 200, beams=BeamSettings(2, 0.0), stop_token_ids=frozenset([0]))
    harness.finish()
    assert len(harness.device.plans) < 30
