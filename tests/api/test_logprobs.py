import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from tests.support.engines import (
    greedy,
    load_oracle,
    metric,
    random_prompts,
    start,
    tokens_of,
    worker_of,
)
from vllm_rocm import SamplingParams
from vllm_rocm.text.vocabulary import Vocabulary
from vllm_rocm.worker import scoring
from vllm_rocm.worker.scoring import likeliest


@torch.no_grad()
def assert_match(oracle, output, alternatives):
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    expected = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    first, *places = output.prompt_logprobs + output.outputs[0].logprobs
    assert first is None
    for token, place, row in zip(tokens[1:], places, expected[:-1], strict=True):
        assert list(place) == list(dict.fromkeys([token, *row.topk(alternatives).indices.tolist()]))
        for each, found in place.items():
            assert found.logprob == pytest.approx(float(row[each]), abs=1e-4)
        assert abs(place[token].rank - 1 - int((row > row[token]).sum())) <= 1  # a near tie
    new = output.outputs[0]
    own = [place[token].logprob for place, token in zip(new.logprobs, new.token_ids, strict=True)]
    assert new.cumulative_logprob == pytest.approx(sum(own))


@pytest.mark.parametrize("alternatives", [0, 3])
def test_they_match_transformers_and_come_before_every_rule(tiny, llm, alternatives):
    params = SamplingParams(
        logprobs=alternatives,
        prompt_logprobs=alternatives,
        temperature=0.5,
        top_k=1,
        repetition_penalty=1.5,
        allowed_token_ids=[5, 6, 7],
    )
    others = [greedy(4), greedy(4, logprobs=7)]
    for _ in range(2):  # the second time, the prompt is in the prefix cache
        first, plain, _ = llm.generate(random_prompts(33, 5, 6), [params, *others], use_tqdm=False)
        assert_match(load_oracle(tiny), first, alternatives)
        assert plain.prompt_logprobs is plain.outputs[0].logprobs is None


@pytest.mark.parametrize("overlap", "01")
def test_they_survive_chunk_edges_and_preemption(tiny, overlap, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    llm = start(tiny, max_num_batched_tokens=8, num_gpu_blocks_override=10, block_size=4)
    params = greedy(20, logprobs=2, prompt_logprobs=2, n=2)
    for output in llm.generate(random_prompts(8, 9, 17, 1, 2), params, use_tqdm=False):
        assert_match(load_oracle(tiny), output, 2)
    assert metric(llm, "num_preemptions") > 0


def test_a_prompts_logits_are_made_in_slices(tiny, monkeypatch):
    llm, sizes = start(tiny), []
    model, logits = worker_of(llm).runner.model, worker_of(llm).runner.model.logits
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 10 * model.vocab_size)
    monkeypatch.setattr(model, "logits", lambda x: sizes.append(len(x)) or logits(x))
    (output,) = llm.generate(random_prompts(95), greedy(1, logprobs=1, prompt_logprobs=1))
    assert_match(load_oracle(tiny), output, 1)
    assert max(sizes) == 10


def test_the_count_is_limited_and_may_be_the_whole_vocabulary(tiny, llm):
    for options in ({"logprobs": 21}, {"prompt_logprobs": -1}, {"logprobs": 385}):
        with pytest.raises(ValueError, match="max_logprobs is 20"):
            llm.generate("the", greedy(1, **options))
    for count in (-2, 0.5, "1"):
        with pytest.raises(ValueError, match="logprobs must be"):
            greedy(1, logprobs=count)
    unlimited = start(tiny, max_logprobs=-1)
    for count in (-1, 385):
        assert (
            len(unlimited.generate("the", greedy(1, logprobs=count))[0].outputs[0].logprobs[0])
            == 384
        )


def test_each_token_is_decoded_on_its_own_and_the_bytes_join_to_the_text(llm):
    text, tokenizer = "\n the \u201cquick\u201d \u65e5\u672c", llm.get_tokenizer()
    (output,) = llm.generate(text, greedy(1, prompt_logprobs=0))
    ids, vocabulary = output.prompt_token_ids[1:], Vocabulary(tokenizer)
    assert b"".join(map(vocabulary.bytes_of, ids)).decode() == text
    decoded = [
        p[token].decoded_token for p, token in zip(output.prompt_logprobs[1:], ids, strict=True)
    ]
    assert decoded == [tokenizer.decode([token]) for token in ids]


def test_a_sentencepiece_token_keeps_its_space_and_its_byte():
    pieces = Tokenizer(models.BPE({"\u2581the": 0, "<0xE6>": 1}, [], byte_fallback=True))
    pieces.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    vocabulary = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=pieces))
    assert [vocabulary.bytes_of(token) for token in (0, 1, 99)] == [b" the", b"\xe6", b""]


@pytest.mark.parametrize(("vocab_size", "count"), [(4096, 3), (4000, 5), (1001, 20), (256, 0)])
def test_the_likeliest_tokens_are_those_of_a_plain_topk(vocab_size, count):
    logits = torch.randn(4, vocab_size + 16, generator=torch.Generator().manual_seed(0))
    logits[1, 130:140] += 9  # all in one run
    logits[2, 2:] = -torch.inf
    logits[3, 77] = torch.nan
    values, tokens = likeliest(own := logits[:, :vocab_size], count)
    for found in (values, own.gather(1, tokens)):
        torch.testing.assert_close(found, own.topk(count).values, rtol=0, atol=0, equal_nan=True)
    assert all(len(set(row)) == count for row in tokens.tolist())


@pytest.mark.parametrize(("prompt_logprobs", "rows"), [(None, 2), (0, 42)])
def test_the_last_layer_finishes_only_the_tokens_that_are_read(
    llm, monkeypatch, prompt_logprobs, rows
):
    mlp, seen = worker_of(llm).runner.model.layers[-1][3], []
    run = mlp.of_this_rank
    monkeypatch.setattr(mlp, "of_this_rank", lambda x: seen.append(len(x)) or run(x))
    llm.reset_prefix_cache()
    tokens_of(llm, random_prompts(30, 12), greedy(1, prompt_logprobs=prompt_logprobs))
    assert seen == [rows]
