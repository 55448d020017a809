"""The rules against plain Python, and how much memory they take."""

import math
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.engines import DEVICE
from vllm_rocm.plan import Admission, Plan, Sampling
from vllm_rocm.worker import logit_rules
from vllm_rocm.worker.logit_rules import LogitRules
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows

VOCAB = 4096


class Batch:
    def __init__(self, vocab_size=VOCAB, max_len=256):
        self.tables = SlotTables(256, max_len, 16, torch.device(DEVICE))
        self.rules, self.admitted = LogitRules(self.tables, vocab_size), []

    def admit(self, samplings, tokens=(1, 2, 3), prompt_len=2):
        first = len(self.admitted)
        new = [Admission(first + i, [*tokens], prompt_len, 0, s) for i, s in enumerate(samplings)]
        plan = pickle.loads(pickle.dumps(Plan(admissions=new)))  # as a rank gets it
        self.tables.apply(plan)
        self.rules.update(plan)
        self.admitted += new

    def apply(self, logits):
        slots, lens = np.array([(a.slot, len(a.tokens)) for a in self.admitted], np.int32).T
        rows = Rows(slots, np.ones_like(slots), lens, slots, np.zeros_like(slots))
        on_device = (torch.tensor(each, device=DEVICE) for each in (slots, lens))
        return self.rules.apply(logits, rows, *on_device, keep=True)


class Sizes(TorchDispatchMode):
    """The number of elements in each tensor that is made."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.made.append(result.numel())
        return result


def by_hand(logits, new):
    s, output, logits = new.sampling, new.tokens[new.prompt_len :], logits.tolist()
    for token, bias in s.logit_bias:
        logits[token] += bias
    banned = set(range(VOCAB)) - set(s.allowed_token_ids or range(VOCAB))
    banned.update(s.ending_token_ids if len(output) < s.min_tokens else ())
    banned.update(w[-1] for w in s.bad_sequences if (*output, w[-1])[-len(w) :] == w)
    for token in banned:
        logits[token] -= math.inf
    for token in output:
        logits[token] -= s.frequency_penalty
    return logits


def random_sampling(rng):
    def some():
        return tuple(rng.sample(range(VOCAB), rng.choice([0, 0, 1, 3, 70, 200, 3000])))

    def word():
        return (*rng.choices(range(2), k=rng.choice([0, 1, 2, 5, 30])), rng.randrange(VOCAB))

    return Sampling(
        logit_bias=tuple((token, rng.choice([-math.inf, -2.0, 0.5])) for token in some()),
        allowed_token_ids=some(),
        ending_token_ids=some(),
        min_tokens=rng.randint(1, 6),
        bad_sequences=tuple(word() for _ in range(rng.choice([0, 1, 3, 50]))),
        frequency_penalty=rng.choice([0.0, 0.25]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_rules_equals_plain_python_and_hides_no_nan(seed, monkeypatch):
    monkeypatch.setattr(logit_rules, "_ENTRIES_AT_ONCE", 2**20 if seed % 2 else 1000)
    monkeypatch.setattr(logit_rules, "_FEW_TOKENS", 4)
    rng, batch = random.Random(seed), Batch()
    samplings = [Sampling(), *(random_sampling(rng) for _ in range(6))]
    for _ in range(12):
        tokens = rng.choices(range(2), k=rng.choice([1, 3, 8, 40]))
        batch.admit(rng.choices(samplings, k=2), tokens, rng.randint(1, len(tokens)))
    logits = torch.randn(24, VOCAB, generator=torch.Generator().manual_seed(seed))
    logits[:, ::7] = math.nan
    expected = torch.tensor(list(map(by_hand, logits, batch.admitted)))
    torch.testing.assert_close(batch.apply(logits.to(DEVICE)).cpu(), expected, equal_nan=True)


WIDE = 2**15
EVERY = tuple(range(WIDE))
LARGE = {  # with the number of tokens that each names
    "one long word": ({"bad_sequences": (*((t, t) for t in range(8190)), (7,) * 120)}, 16500),
    "long words": ({"bad_sequences": tuple((t,) * 128 for t in range(256))}, WIDE),
    "bias": ({"logit_bias": tuple((t, 1.0) for t in EVERY)}, WIDE),
    "allowed": ({"allowed_token_ids": EVERY}, WIDE),
    "stops": ({"ending_token_ids": EVERY, "min_tokens": 9}, WIDE),
}


@pytest.mark.parametrize("name", LARGE)
def test_samples_share_one_table_which_pads_no_other_request(name, monkeypatch):
    options, asked = LARGE[name]
    compiled, compile_tables, batch = [], logit_rules.rule_tables, Batch(WIDE)
    monkeypatch.setattr(
        logit_rules, "rule_tables", lambda *given: compiled.append(1) or compile_tables(*given)
    )
    samples = [replace(Sampling(**options), seed=seed) for seed in range(128)]
    batch.admit(samples[:1])
    batch.admit(samples[1:])
    assert len(compiled) == 1
    batch.admit([Sampling(logit_bias=((t, 1.0),), bad_sequences=((t, t),)) for t in range(32)])
    logits = torch.zeros(160, WIDE, device=DEVICE)
    with Sizes() as sizes:
        batch.apply(logits)
    assert sum(stack.tables.numel() for stack in batch.rules._batch[1].stacks) < 4 * asked + 500
    assert max(sizes.made) <= logits.numel()
    assert sum(sizes.made) < logits.numel() + 16 * 128 * asked
    batch.rules.update(Plan(releases=list(range(160))))
    assert not batch.rules._in_use


def test_a_long_context_does_not_lengthen_the_penalties_of_others():
    def work(short_ones):
        batch, penalized = Batch(8, max_len=20_000), Sampling(presence_penalty=1.0)
        batch.admit([penalized], [1] * 20_000)
        batch.admit([penalized] * short_ones)
        with Sizes() as sizes:
            batch.apply(torch.zeros(1 + short_ones, 8, device=DEVICE))
        return sum(sizes.made)

    assert work(100) < 1.1 * work(0)
