"""Drafts change how many steps an output takes, and nothing in it."""

import collections
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.draft_head import head_states, write_model_with_head
from tests.support.engines import (
    DEVICE,
    SMOL,
    complete,
    greedy,
    load_oracle,
    metric,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from tests.support.tiny_models import EOS, edit_weights, write_model
from vllm_rocm import EngineArgs, SamplingParams
from vllm_rocm.plan import NO_DRAFT, Admission, Plan, Sampling
from vllm_rocm.speculation import Speculation
from vllm_rocm.worker.drafts.ngram import NgramProposer
from vllm_rocm.worker.slot_tables import SlotTables

METHODS = ("ngram", "draft_model", "mtp")
PROMPTS = [*random_prompts(1, 5, 16, 33), [7, 8, 9] * 9]
FEW = [5, 6, 7]  # among so few tokens, even a poor proposer is often right


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model_with_head(
        tmp_path_factory.mktemp("ernie"), echo=True, tie_word_embeddings=True
    )


@pytest.fixture(scope="module")
def near_twin(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("draft") / "model")
    edit_weights(folder, lambda t: t["model.layers.1.self_attn.o_proj.weight"].mul_(0.6))
    return folder


@pytest.fixture(scope="module")
def plain(model):
    return start(model)


@pytest.fixture(
    scope="module", params=[pytest.param(m, marks=pytest.mark.xdist_group(m)) for m in METHODS]
)
def config(request, near_twin):
    own = {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": near_twin}, "mtp": {}}
    return {"method": request.param, "num_speculative_tokens": 4, **own[request.param]}


@pytest.fixture(scope="module")
def drafting(model, config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ROCM_OVERLAP", "1")
        return start(model, speculative_config=config)


def assert_alike(llm, plain, params, prompts=PROMPTS):
    """Returns how many drafts were accepted."""
    ours, theirs = (
        [
            each
            for output in one.generate(prompts, params, use_tqdm=False)
            for each in output.outputs
        ]
        for one in (llm, plain)
    )
    for got, expected in zip(ours, theirs, strict=True):
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(got, name) == getattr(expected, name)
        for place, right in zip(got.logprobs or [], expected.logprobs or [], strict=True):
            assert {t: p.logprob for t, p in place.items()} == pytest.approx(
                {t: p.logprob for t, p in right.items()}, abs=1e-3
            )
    assert metric(llm, "kv_cache_usage_perc") == 0
    return sum(each.spec_decode_metrics.num_accepted_draft_tokens for each in ours)


@pytest.mark.gpu
def test_drafts_are_made_and_verified_in_graphs_with_no_wait_for_the_device(drafting):
    runner = worker_of(drafting).runner
    graphs = [runner.graphs, runner.verifier.proposer.graphs or runner.graphs]
    before, drafts = [each.replays for each in graphs], metric(drafting, "spec_decode_num_drafts")
    torch.cuda.set_sync_debug_mode("error")
    try:
        complete(drafting, FEW * 3, greedy(40, allowed_token_ids=FEW))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    steps = metric(drafting, "spec_decode_num_drafts") - drafts
    assert 0 < steps <= min(each.replays - was for each, was in zip(graphs, before, strict=True))


def test_greedy_tokens_and_scores_are_the_same_cached_or_not(drafting, plain):
    both = (greedy(40, logprobs=2, allowed_token_ids=each) for each in (None, FEW))
    assert sum(assert_alike(drafting, plain, params) for params in both)
    assert metric(drafting, "prefix_cache_hits")


@pytest.mark.parametrize("overlap", ["0", "1"])
def test_they_are_the_same_chunked_and_preempted(model, config, plain, overlap, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    llm = start(
        model, speculative_config=config, max_num_batched_tokens=13, num_gpu_blocks_override=7
    )
    params = [greedy(60, allowed_token_ids=FEW if at % 2 else None) for at in range(len(PROMPTS))]
    assert assert_alike(llm, plain, params)
    assert metric(llm, "num_preemptions")


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 2, "allowed_token_ids": FEW},
        {"frequency_penalty": -2, "repetition_penalty": 1.5},
        {"temperature": 0.7, "min_p": 0.3, "top_p": 0.9, "seed": 1, "n": 2},
        {"logit_bias": {EOS: 99}, "min_tokens": 22, "ignore_eos": False},
        {"bad_words": ["$$", "%%%"], "allowed_token_ids": FEW},
        {"structured_outputs": {"regex": "(a+b){9}"}, "logprobs": 0},
        {"structured_outputs": {"json_object": True}},
        {"n": 3, "use_beam_search": True},
    ],
    ids=str,
)
def test_every_rule_holds_at_every_draft(drafting, plain, options):
    before = metric(drafting, "spec_decode_num_drafts")
    assert_alike(drafting, plain, greedy(30, **options))
    assert (metric(drafting, "spec_decode_num_drafts") > before) != ("use_beam_search" in options)


def test_an_ending_inside_an_accepted_run_ends_it_there(model, plain):
    """The model drafts for itself, so all runs are whole, and each place in one is tried."""
    llm = start(model, speculative_config={"model": model, "num_speculative_tokens": 4})
    options, (prompt,) = {"temperature": 1.5, "seed": 0, "logprobs": 0}, random_prompts(9)
    whole = complete(llm, prompt, greedy(16, **options))
    assert whole.spec_decode_metrics.acceptance_histogram == (0, 0, 0, 0, 3)
    assert whole.spec_decode_metrics.mean_acceptance_length == 5
    for at in range(6, 12):
        text = llm.get_tokenizer().decode(whole.token_ids[at : at + 1])
        for ending in ({"stop_token_ids": whole.token_ids[at : at + 1]}, {"stop": text}):
            assert_alike(llm, plain, greedy(16, **options, **ending), [prompt])
        assert_alike(llm, plain, greedy(at, **options), [prompt])
        assert_alike(llm, plain, greedy(None, **options), random_prompts(256 - at))


@pytest.mark.slow
def test_sampled_pairs_pass_the_chi_square_test(drafting, model):
    """The first token comes from the prompt's step, and the next two from verified rows."""
    prompt, count = FEW * 3, 1000
    params = SamplingParams(n=count, seed=0, max_tokens=3, temperature=4, allowed_token_ids=FEW)
    before = metric(drafting, "spec_decode_num_drafts")
    (output,) = drafting.generate([prompt], params, use_tqdm=False)
    assert metric(drafting, "spec_decode_num_drafts") > before + count / 2
    seen = collections.Counter(tuple(each.token_ids) for each in output.outputs)
    paths = torch.cartesian_prod(*[torch.arange(3)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(27, -1), paths + FEW[0]], dim=1)
    logprobs = (load_oracle(model)(ids).logits[:, -4:-1, FEW] / 4).log_softmax(-1)
    expected = count * logprobs.gather(2, paths[:, :, None]).sum((1, 2)).exp()
    found = torch.tensor([seen[tuple(path)] for path in (paths + FEW[0]).tolist()])
    assert expected.min() > 5
    assert ((found - expected) ** 2 / expected).sum() < 54.05  # 26 degrees, one time in 1,000


def test_the_heads_logits_match_a_reference(tmp_path):
    model, (prompt,) = write_model_with_head(tmp_path), random_prompts(21)
    llm = start(
        model,
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        max_num_batched_tokens=8,
    )
    seen = record_logits(worker_of(llm))
    first = complete(llm, prompt, greedy(2)).token_ids[0]
    oracle = load_oracle(model)
    hidden, following = (
        oracle.model(torch.tensor([prompt])).last_hidden_state[0],
        [*prompt[1:], first],
    )
    for logits in seen[3:5]:  # after those of the prompt's three chunks
        state = head_states(model, oracle.config, hidden, following)[-1:]
        torch.testing.assert_close(logits, oracle.lm_head(state), atol=1e-4, rtol=0)
        hidden, following = torch.cat([hidden, state]), [*following, int(logits.argmax())]


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=3))
def test_ngram_continues_the_latest_of_the_longest_matches(histories):
    def expected(tokens):
        for size in (3, 2):
            for end in reversed(range(size, len(tokens))):
                if tokens[end - size : end] == tokens[-size:]:
                    return (tokens[end:] * 4)[:4]
        return [NO_DRAFT] * 4

    tables = SlotTables(3, 16, 16, torch.device(DEVICE), drafts=4)
    new = [Admission(i, each, 1, len(each) - 1, Sampling()) for i, each in enumerate(histories)]
    tables.apply(Plan(admissions=new))
    proposer = NgramProposer(tables, Speculation("ngram", 4, 9, None, None, 2, 3))
    slots, bounds = torch.tensor([[i, len(each) + 2] for i, each in enumerate(histories)]).T.numpy()
    assert proposer.propose(slots.copy(), bounds).tolist() == list(map(expected, histories))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "method"),
        ({"method": "eagle"}, "one of ngram, draft_model, mtp"),
        ({"method": "ngram"}, "num_speculative_tokens"),
        ({"method": "draft_model", "num_speculative_tokens": 1}, "takes a model"),
        ({"model": "ngram", "num_speculative_tokens": 17}, "num_speculative_tokens"),
        ({"method": "mtp", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        ({"method": "mtp", "num_speculative_token": 1}, "Did you mean num_speculative_tokens"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        EngineArgs("model", speculative_config=config)


def test_a_proposer_that_does_not_suit_the_model_is_refused(tiny, near_twin, tmp_path):
    with pytest.raises(ValueError, match="not a LlamaForCausalLM"):
        start(tiny, speculative_config={"method": "mtp"})
    other = {"model": write_model(tmp_path, vocab_size=2000), "num_speculative_tokens": 1}
    with pytest.raises(ValueError, match="same tokenizer"):
        start(tiny, speculative_config=other)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_135m_drafts_for_360m():
    big, texts = SMOL.replace("135", "360"), ["def fibonacci(n):", "The capital of France is"]
    expected = tokens_of(start(big), texts, greedy(24))
    llm = start(big, speculative_config={"model": SMOL, "num_speculative_tokens": 3})
    assert tokens_of(llm, texts, greedy(24)) == expected
    assert metric(llm, "spec_decode_num_accepted_tokens") > 16
