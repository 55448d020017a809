import math
from collections import Counter

import pytest
import torch

from benchmarks.kv_sharing import saved
from tests.support.engines import (
    force_triton,
    greedy,
    load_oracle,
    metric,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from tests.support.tiny_models import EOS, edit_weights, write_model
from vllm_rocm import SamplingParams
from vllm_rocm.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    StructuredOutputsParams,
)

PROMPT = random_prompts(100)[0]


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """A model that often says EOS."""
    folder = write_model(tmp_path_factory.mktemp("ending"))
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][EOS].mul_(-3))
    return folder


def outputs_of(llm, params, prompt=PROMPT):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs


@torch.no_grad()
def plain_beam_search(oracle, prompt, params):
    live, done, width = [([], 0.0)], [], params.beam_width
    for _ in range(params.max_tokens):
        logits = oracle(torch.tensor([prompt + tokens for tokens, _ in live])).logits[:, -1]
        top, candidates = logits.double().log_softmax(-1).topk(2 * width), []
        for (tokens, total), values, ids in zip(live, top.values, top.indices, strict=True):
            for value, token in zip(values.tolist(), ids.tolist(), strict=True):
                ends = token == EOS and not params.ignore_eos
                (done if ends else candidates).append(([*tokens, token], total + value))
        live = sorted(candidates, key=lambda beam: -beam[1])[:width]
    ranked = sorted(done + live, key=lambda beam: -beam[1] / len(beam[0]) ** params.length_penalty)
    return ranked[:width]


def assert_beams(output, prompt, expected):
    assert [beam.tokens for beam in output.sequences] == [prompt + tokens for tokens, _ in expected]
    totals = [beam.cum_logprob for beam in output.sequences]
    assert totals == pytest.approx([total for _, total in expected], abs=1e-3)


def test_a_search_that_outgrows_the_cache_ends_as_one_with_a_lower_limit(tiny):
    llm = start(tiny, num_gpu_blocks_override=10)  # the prompt's 6 full blocks, and one a beam
    params = BeamSearchParams(4, 50, ignore_eos=True)
    (output,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
    params.max_tokens = 7 * 16 + 1 - len(PROMPT)
    assert_beams(output, PROMPT, plain_beam_search(load_oracle(tiny), PROMPT, params))
    assert [beam.finish_reason for beam in output.sequences] == ["length"] * 4


def test_beams_equal_a_plain_search_and_the_penalty_counts_only_the_output(ending):
    llm, oracle, reasons = start(ending), load_oracle(ending), []
    for params in (
        BeamSearchParams(3, 6, length_penalty=0),
        BeamSearchParams(3, 6, length_penalty=2),
        BeamSearchParams(5, 20),
        BeamSearchParams(4, 20, ignore_eos=True),
        BeamSearchParams(1, 1),
    ):
        (output,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
        assert_beams(output, PROMPT, plain_beam_search(oracle, PROMPT, params))
        reasons.append([beam.finish_reason for beam in output.sequences])
    assert reasons[0].count("stop") > reasons[1].count("stop")


@pytest.mark.parametrize("overlap", "01")
def test_beams_survive_chunking_and_preemption(tiny, overlap, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    llm = start(tiny, num_gpu_blocks_override=16, max_num_batched_tokens=16)
    prompts, params = random_prompts(1, 16, 17, 40), BeamSearchParams(4, 30, ignore_eos=True)
    for prompt, output in zip(prompts, llm.beam_search(prompts, params), strict=True):
        assert_beams(output, prompt, plain_beam_search(load_oracle(tiny), prompt, params))
    assert metric(llm, "num_preemptions") > 0
    assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.slow
def test_beams_that_trade_blocks_share_only_those_that_all_of_them_hold(tiny, monkeypatch):
    force_triton(monkeypatch, "DECODE_ATTN")
    monkeypatch.setenv("VLLM_ROCM_SHARED_PREFIX_ATTN", "1")
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    llm, (prompt,) = start(tiny, max_num_seqs=3, block_size=8), random_prompts(14)
    params = BeamSearchParams(3, 14, ignore_eos=True)
    (output,) = llm.beam_search([prompt], params)
    assert_beams(output, prompt, plain_beam_search(load_oracle(tiny), prompt, params))
    assert worker_of(llm).runner.steps_sharing_prefixes == 13


def test_a_beams_text_has_the_prompt_and_its_logprobs_only_the_output(llm):
    params = BeamSearchParams(2, 5, structured_outputs=StructuredOutputsParams(regex=" [a-c]{9}"))
    for beam in llm.beam_search("the quick", params)[0].sequences:
        assert beam.text == llm.get_tokenizer().decode(beam.tokens, skip_special_tokens=True)
        assert set(beam.text.removeprefix("the quick ")) <= set("abc")
        own = [
            place[token].logprob
            for place, token in zip(beam.logprobs, beam.tokens[-5:], strict=True)
        ]
        assert sum(own) == pytest.approx(beam.cum_logprob)


def test_a_search_with_fewer_paths_than_its_width_returns_those(llm):
    (output,) = llm.beam_search([PROMPT], BeamSearchParams(8, 2, allowed_token_ids=[5, 6]))
    assert sorted(beam.tokens[-2:] for beam in output.sequences) == [[5, 5], [5, 6], [6, 5], [6, 6]]


def test_the_older_spelling_gives_the_best_n_beams_and_honours_stop_tokens(llm):
    beams = llm.beam_search([PROMPT], BeamSearchParams(4, 6))[0].sequences
    older = {"use_beam_search": True, "best_of": 4, "n": 2, "max_tokens": 6, "logprobs": 2}
    outputs = outputs_of(llm, SamplingParams(**older))
    assert [PROMPT + o.token_ids for o in outputs] == [beam.tokens for beam in beams[:2]]
    assert all(len(place) >= 2 for output in outputs for place in output.logprobs)
    stop = outputs[0].token_ids[1]
    best = outputs_of(llm, SamplingParams(**older, stop_token_ids=[stop], length_penalty=0))[0]
    assert (best.token_ids[-1], best.finish_reason, best.stop_reason) == (stop, "stop", stop)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_beam_search": True, "stop": "x"}, "does not take stop strings"),
        ({"use_beam_search": True, "n": 17}, "max_num_seqs is 16"),
        ({"use_beam_search": True, "length_penalty": math.nan}, "length_penalty"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"n": 10**9}, "n must be"),
    ],
)
def test_what_a_search_cannot_honour_is_refused(llm, options, message):
    with pytest.raises(ValueError, match=message):
        outputs_of(llm, SamplingParams(**options))


def test_seeded_samples_differ_repeat_and_end_one_by_one(tiny, llm):
    params = SamplingParams(n=20, seed=3, max_tokens=30, stop="e", frequency_penalty=0.5)
    outputs = outputs_of(llm, params)
    assert [output.index for output in outputs] == list(range(20))
    assert len({tuple(output.token_ids) for output in outputs}) == 20
    assert len({len(output.token_ids) for output in outputs}) > 3
    assert all("e" not in output.text for output in outputs)
    crowded = start(tiny, num_gpu_blocks_override=10, enable_prefix_caching=False)
    assert outputs_of(crowded, params) == outputs
    assert metric(crowded, "num_preemptions") > 0
    params.n = 1
    assert outputs_of(llm, params) == outputs[:1]


def test_streamed_samples_arrive_under_their_own_index_and_finish_once(llm):
    params = SamplingParams(n=4, seed=3, max_tokens=30, stop="e")
    expected, engine = outputs_of(llm, params), llm.llm_engine
    params.output_kind = RequestOutputKind.DELTA
    engine.add_request("streamed", PROMPT, params)
    reports = []
    while engine.has_unfinished_requests():
        reports += engine.step()
    assert [report.finished for report in reports] == [False] * (len(reports) - 1) + [True]
    for whole in expected:
        own = [o for report in reports for o in report.outputs if o.index == whole.index]
        assert "".join(o.text for o in own) == whole.text
        assert [o.finish_reason for o in own if o.finish_reason] == [whole.finish_reason]


def test_aborting_frees_every_sample_and_beam(llm):
    engine = llm.llm_engine
    engine.add_request("samples", PROMPT, greedy(50, n=5))
    engine.add_request("beams", PROMPT, greedy(50, n=5, use_beam_search=True))
    for _ in range(6):
        engine.step()
    assert metric(llm, "num_requests_running") == 2
    engine.abort_request(["samples", "beams"])
    assert metric(llm, "kv_cache_usage_perc") == 0
    assert len(tokens_of(llm, [PROMPT], greedy(3))[0]) == 3


def test_best_of_returns_the_likeliest_samples(llm):
    options = {"seed": 1, "max_tokens": 5, "ignore_eos": True}
    every = outputs_of(llm, SamplingParams(n=6, logprobs=0, **options))
    best = outputs_of(llm, SamplingParams(n=2, best_of=6, **options))
    every.sort(key=lambda output: -output.cumulative_logprob)
    assert [(o.index, o.token_ids, o.logprobs) for o in best] == [
        (index, every[index].token_ids, None) for index in (0, 1)
    ]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.4}, {"top_k": 12}, {"top_p": 0.5}, {"min_p": 0.2, "temperature": 1.3}],
)
@torch.no_grad()
def test_the_samples_of_one_request_pass_a_chi_square_test(tiny, options):
    llm, draws = start(tiny, max_num_seqs=256, num_gpu_blocks_override=256), 3000
    params = SamplingParams(n=draws, seed=0, max_tokens=1, detokenize=False, **options)
    counts = Counter(output.token_ids[0] for output in outputs_of(llm, params, PROMPT[:3]))
    logits = load_oracle(tiny)(torch.tensor([PROMPT[:3]])).logits[0, -1].double()
    chance, tokens = (logits / params.temperature).softmax(-1).sort(descending=True)
    kept = (chance >= params.min_p * chance[0]) & (chance.cumsum(0) - chance < params.top_p)
    kept[params.top_k or len(kept) :] = False
    assert set(counts) <= set(tokens[kept].tolist())
    expected = draws * chance[kept] / chance[kept].sum()
    seen = torch.tensor([counts[token] for token in tokens[kept].tolist()])
    rare = expected < 5
    expected, seen = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (expected, seen))
    statistic, bins = ((seen - expected) ** 2 / expected)[expected > 0].sum(), (expected > 0).sum()
    assert torch.special.gammaincc((bins - 1) / 2, statistic / 2) > 0.001


def test_a_beam_at_a_dead_end_is_dropped_and_a_search_with_no_way_fails(llm):
    choice = StructuredOutputsParams(choice=["XY", "ZW"])
    for allowed, expected in (("XYZ", [("XY", "stop")]), ("Z", [("", "error")])):
        ids = [EOS, *llm.get_tokenizer().convert_tokens_to_ids(list(allowed))]
        params = BeamSearchParams(2, 8, structured_outputs=choice, allowed_token_ids=ids)
        beams = llm.beam_search([[0]], params)[0].sequences
        assert [(beam.text, beam.finish_reason) for beam in beams] == expected


@pytest.mark.parametrize("seed", range(4))
def test_samples_that_fail_in_turn_on_a_cached_prompt_end(tiny, seed, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    llm = start(tiny)
    tokens_of(llm, [PROMPT], greedy(1))
    constraint = StructuredOutputsParams(regex="[a-z]|[A-Z][0-9]")
    params = SamplingParams(
        n=2, seed=seed, structured_outputs=constraint, logit_bias={EOS: -math.inf}
    )
    llm.llm_engine.add_request("stuck", PROMPT, params)
    reports = [report for _ in range(30) for report in llm.llm_engine.step()]
    assert [output.finish_reason for output in reports[-1].outputs] == ["error"] * 2


def test_logits_that_are_not_finite_fail_a_search(tmp_path):
    edit_weights(write_model(tmp_path), lambda t: t["model.embed_tokens.weight"][5].fill_(math.nan))
    llm = start(tmp_path)
    (beam,) = llm.beam_search([[4]], BeamSearchParams(2, 5, allowed_token_ids=[5, 6]))[0].sequences
    assert (beam.finish_reason, beam.cum_logprob) == ("error", -math.inf)


def test_the_nan_of_a_slot_that_no_beam_was_found_for_fails_nothing(tmp_path, monkeypatch):
    def keep_only_abc(tensors):
        table = tensors["model.embed_tokens.weight"]
        table[[token for token in range(len(table)) if token not in (0, 34, 35, 36)]] = torch.nan

    edit_weights(write_model(tmp_path), keep_only_abc)
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    grammar = StructuredOutputsParams(regex="(A|CA)ABABAB|BZ|CZ")
    params = BeamSearchParams(3, 6, structured_outputs=grammar, allowed_token_ids=[34, 35, 36])
    (output,) = start(tmp_path).beam_search([[0]], params)
    assert sorted(beam.text for beam in output.sequences) == ["AABABA", "CAABAB"]


@pytest.mark.parametrize(("width", "share"), [(1, 0), (4, 1 - (6 + 4) / (4 * 7))])
def test_the_benchmark_of_sharing_counts_the_blocks_that_samples_save(ending, width, share):
    """Samples share the prompt's six full blocks, and each has a seventh of its own."""
    engine = start(ending, enable_prefix_caching=False).llm_engine.text_engine
    params = SamplingParams(n=width, max_tokens=12, ignore_eos=True, seed=0)
    assert saved(engine, [PROMPT], params) == pytest.approx(share, abs=0.02)
