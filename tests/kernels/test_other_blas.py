"""The vendor's second GEMM library."""

from dataclasses import replace

import pytest
import torch
from torch.backends.cuda import preferred_blas_library

from tests.support.engines import DEVICE, logits_of, start, worker_of
from vllm_rocm import EngineArgs, envs
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.kernels import other_blas
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.loading.survey import survey
from vllm_rocm.platforms import cpu, cuda
from vllm_rocm.platforms.detect import detect_device
from vllm_rocm.worker.rank_model import selector_for


@pytest.fixture
def preferences(monkeypatch):
    """Gains what torch prefers during each GEMM. The device times both libraries, as AMD's do."""
    if DEVICE == "cpu":  # whose torch refuses to prefer hipBLASLt
        backends, held = torch._C._BlasBackend, {}
        usual = {backends.Default: backends.Cublas}
        monkeypatch.setattr(torch._C, "_set_blas_preferred_backend", lambda b: held.update(b=b))
        monkeypatch.setattr(
            torch._C, "_get_blas_preferred_backend", lambda: usual.get(held["b"], held["b"])
        )
        preferred_blas_library("default")
    for platform in (cpu, cuda):
        monkeypatch.setattr(
            platform,
            "describe",
            lambda facts, real=platform.describe: replace(real(facts), times_both_blas=True),
        )
    seen, linear, found = [], torch.nn.functional.linear, preferred_blas_library()
    monkeypatch.setattr(
        torch.nn.functional,
        "linear",
        lambda *arguments: seen.append(preferred_blas_library()) or linear(*arguments),
    )
    yield seen
    preferred_blas_library(found)


def test_a_gemm_that_raises_restores_the_preference(preferences):
    found, x = preferred_blas_library(), torch.ones(1, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        other_blas.linear(x, x.T, None, library=other_blas.name())
    assert preferences[0] != found == preferred_blas_library()


def test_a_choice_made_in_torch_ends_the_contest_and_stays(preferences):
    assert detect_device(envs.read()).times_both_blas
    chosen = preferred_blas_library(other_blas.name())
    assert not detect_device(envs.read()).times_both_blas
    assert preferred_blas_library() == chosen


def test_both_libraries_are_checked_past_64_tokens(tiny, preferences):
    found = preferred_blas_library()
    limits = {"num_gpu_blocks_override": 128, "max_num_batched_tokens": 1024}
    config = resolve_config(EngineArgs(str(tiny), dtype="float32", **limits))
    selector = selector_for(config, survey(config))
    large = [site for site in selector.choose().by_site if site.weight and site.rows[0] > 64]
    assert {site.rows[1] for site in large} == {128, 512, 0}
    for verdicts in map(selector.verdicts_at, large):
        assert {name: v.status for name, v in verdicts.items()} == {
            "torch": "ok",
            "other_blas": "ok",
        }
        assert all(bool(v.microseconds) == config.device.is_gpu for v in verdicts.values())
    assert len(set(preferences)) == 2
    assert preferred_blas_library() == found


@pytest.mark.gpu
def test_the_other_library_serves_eager_steps_and_graphs(tiny, preferences, monkeypatch):
    found, logits = preferred_blas_library(), []
    for flag in "01":
        monkeypatch.setenv("VLLM_ROCM_OTHER_BLAS", flag)
        llm = start(tiny, dtype="float16")
        preferences.clear()
        replays = worker_of(llm).runner.graphs.replays
        logits.append(logits_of(llm, 4))
        assert worker_of(llm).runner.graphs.replays - replays == 3
        assert preferred_blas_library() == found
    assert preferences
    assert found not in preferences
    assert relative_error(*logits) < 5e-3
