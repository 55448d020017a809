import math

import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, kernel, randn
from vllm_rocm.kernels.arguments import NO_TOKEN, encode_settings
from vllm_rocm.plan import Sampling

both = pytest.mark.parametrize("name", ["torch", "triton"])
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 5},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"top_k": 8, "top_p": 0.7, "min_p": 0.02},
]


def sample(name, logits, samplings, positions=None):
    settings = torch.from_numpy(np.stack([encode_settings(s) for s in samplings])).to(DEVICE)
    rows = torch.arange(len(logits), dtype=torch.int32, device=DEVICE)
    positions = rows if positions is None else torch.tensor(positions).to(rows)
    return kernel("sample", name)(logits, settings, rows % len(samplings), positions).tolist()


def exact_distribution(logits, s):
    probabilities, order = (logits.double().cpu() / s.temperature).softmax(0).sort(descending=True)
    probabilities[probabilities < s.min_p * probabilities[0]] = 0
    probabilities[s.top_k or len(order) :] = 0
    probabilities /= probabilities.sum()
    probabilities[probabilities.cumsum(0) - probabilities >= s.top_p] = 0
    return (probabilities / probabilities.sum())[order.argsort()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [50, 20_001])
def test_the_kernel_draws_the_same_tokens_as_the_reference(dtype, vocab_size):
    samplings = [Sampling()] + [
        Sampling(temperature=temperature, seed=2**64 - 1 - 2**61 * index, **filters)
        for temperature in (0.5, 3.0)
        for index, filters in enumerate(FILTERS)
    ]
    logits = randn(2 * len(samplings), vocab_size, dtype=dtype) * 2
    logits[:, ::7] = -math.inf
    assert sample("triton", logits, samplings) == sample("torch", logits, samplings)


def test_a_rejected_winner_hides_no_token_of_its_lane(monkeypatch):
    monkeypatch.setattr("vllm_rocm.kernels.triton.sampler._BLOCK", 4)
    samplings = [Sampling(temperature=1.0, top_p=0.2, seed=seed) for seed in range(40)]
    logits = randn(len(samplings), 24)
    assert sample("triton", logits, samplings) == sample("torch", logits, samplings)


@pytest.mark.parametrize("name", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize("filters", FILTERS)
def test_frequencies_pass_a_chi_square_test(name, vary, filters):
    draws, logits = 10_000, randn(24)
    seeds = range(draws) if vary == "seed" else [7]
    samplings = [Sampling(temperature=0.8, seed=seed, **filters) for seed in seeds]
    positions = [3] * draws if vary == "seed" else None
    tokens = sample(name, logits.repeat(draws, 1), samplings, positions)
    seen = torch.bincount(torch.tensor(tokens), minlength=24)
    expected = exact_distribution(logits, samplings[0]) * draws
    kept = expected > 0
    assert not seen[~kept].any()
    statistic = ((seen - expected)[kept] ** 2 / expected[kept]).sum()
    freedom = (kept.sum() - 1).clamp(min=1)
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3


@both
@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-30},
        {"top_p": 1e-9},
        {"top_p": 1e-60},
        {"min_p": 1.0},
    ],
)
def test_extreme_settings_tend_to_greedy(name, setting):
    logits = randn(4, 300, dtype="float16") * 20
    sampling = Sampling(**{"temperature": 1.0} | setting)
    assert sample(name, logits, [sampling]) == logits.argmax(1).tolist()


@both
@pytest.mark.parametrize("temperature", [0.0, 1.0, 1e30])
def test_only_rows_without_a_finite_best_logit_fail(name, temperature):
    logits = randn(4, 300)
    logits[0, 299], logits[1, 5], logits[2:] = math.nan, math.inf, -math.inf
    logits[3, 77] = -1e4
    sampling = Sampling(temperature=temperature, top_k=3, top_p=0.5)
    assert sample(name, logits, [sampling]) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 77]


@both
def test_greedy_takes_the_first_of_equal_logits(name):
    logits = torch.zeros(1, 20_000, device=DEVICE)
    logits[0, [9000, 16_390, 17_192]] = 1
    assert sample(name, logits, [Sampling()]) == [9000]
