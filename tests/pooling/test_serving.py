"""The routes of pooling models, and their batch files."""

import json

import pytest
import torch
import transformers

from tests.support.batches import results_in
from tests.support.engines import random_prompts
from tests.support.pooling import (
    assert_close,
    expected_vectors,
    pair_logits,
    pooled_by,
    unit,
    write_modules,
    write_pooling_model,
)
from tests.support.servers import SMALL, serving
from vllm_rocm.entrypoints.cli.main import main

pytestmark = pytest.mark.xdist_group("pooling servers")
TEXTS = ["the quick brown fox", "seven engines", "paged attention reads every block"]
EMBEDDINGS = "/v1/embeddings"


def write_embedder(folder):
    """Returns what it should make of TEXTS."""
    model = write_pooling_model(folder, is_matryoshka=True)
    write_modules(folder, pooled_by("mean"), ("Normalize", None))
    prompts = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(TEXTS).input_ids
    return model, prompts, unit(expected_vectors(model, prompts, "mean"))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    made = write_embedder(folder := tmp_path_factory.mktemp("embedder"))
    with serving(folder, folder, "--served-model-name=own") as server:
        yield server, *made


def test_the_openai_client(embedder):
    server, _, prompts, expected = embedder
    for given in (TEXTS, prompts):
        for options in ({}, {"encoding_format": "float"}):  # by default it asks for base64
            reply = server.client.embeddings.create(model="own", input=given, **options)
            assert_close([each.embedding for each in reply.data], expected)
            assert [each.index for each in reply.data] == [0, 1, 2]
            assert reply.usage.prompt_tokens == sum(map(len, prompts))
        (one,) = server.client.embeddings.create(model="own", input=given[0], dimensions=8).data
        assert_close(one.embedding, unit(expected[0, :8]))


@pytest.mark.parametrize("name", ["use_activation", "normalize"])
def test_an_embedding_that_is_not_normalized(embedder, name):
    server, model, prompts, _ = embedder
    data = server.post(EMBEDDINGS, input=TEXTS, **{name: False})["data"]
    assert_close([each["embedding"] for each in data], expected_vectors(model, prompts, "mean"))


def test_the_most_inputs_and_a_full_context(embedder):
    server, model, *_ = embedder
    prompts = random_prompts(*[2] * 2047, 128)
    data = server.post(EMBEDDINGS, input=prompts)["data"]
    expected = unit(expected_vectors(model, prompts[-3:], "mean"))
    assert_close([each["embedding"] for each in data[2045:]], expected)
    reply = server.post(EMBEDDINGS, input="x" * 9000, truncate_prompt_tokens=-1)
    assert reply["usage"]["total_tokens"] == 128


def test_an_embedder_reranks_by_cosine(embedder):
    server, *_, expected = embedder
    results = server.post("/rerank", query=TEXTS[1], documents=TEXTS)["results"]
    best = (expected @ expected[1]).sort(descending=True)
    assert [each["index"] for each in results] == best.indices.tolist()
    assert_close([each["relevance_score"] for each in results], best.values)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (EMBEDDINGS, {}, "input must be"),
        (EMBEDDINGS, {"input": []}, "empty"),
        (EMBEDDINGS, {"input": ["a", {"prompt": "b"}]}, "input must be"),
        (EMBEDDINGS, {"input": [[1, 384]]}, "token id"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "2048"),
        (EMBEDDINGS, {"input": ["a", "x" * 200]}, "Prompt 1: The maximum context length is 128"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (EMBEDDINGS, {"input": "a", "stream": True}, "stream"),
        (EMBEDDINGS, {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/classify", {"input": "a"}, "task is embed"),
        ("/score", {"text_1": "a"}, "queries and documents"),
        ("/v1/rerank", {"query": "a", "documents": []}, "at least one document"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 2049}, "2048"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate"),
        ("/v1/chat/completions", {"messages": []}, "cannot generate"),
    ],
)
def test_refusals(embedder, route, body, message):
    assert message in embedder[0].post(route, 400, **body)["error"]["message"]


def test_a_cross_encoder(tmp_path):
    model = write_pooling_model(tmp_path, labels=1, id2label={0: "suits"})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    logits = pair_logits(model, tokenizer, "a fox", TEXTS)[:, 0]
    with serving(tmp_path, tmp_path) as server:
        for route, body in (
            ("/score", {"text_1": "a fox", "text_2": TEXTS}),
            ("/v1/score", {"queries": ["a fox"] * 3, "documents": TEXTS}),
        ):
            data = server.post(route, **body, use_activation=False)["data"]
            assert_close([each["score"] for each in data], logits)
        best = logits.sigmoid().topk(2)
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = server.post(route, query="a fox", documents=TEXTS, top_n=2)["results"]
            assert [each["document"]["text"] for each in results] == [
                TEXTS[i] for i in best.indices
            ]
            assert_close([each["relevance_score"] for each in results], best.values)
        (found,) = server.post("/classify", input=[5, 6])["data"]
        assert (found["label"], found["num_classes"]) == ("suits", 1)
        assert_close(found["probs"], model(torch.tensor([[5, 6]])).logits[0].sigmoid())


def test_a_batch_resumes_unless_the_pooling_has_changed(tmp_path, capsys):
    *_, expected = write_embedder(folder := tmp_path / "model")
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = [(EMBEDDINGS, {"input": text}) for text in TEXTS]
    bodies += [("/v1/score", {"text_1": TEXTS[0], "text_2": TEXTS[1]}), (EMBEDDINGS, {"input": 3})]
    lines = (
        {"custom_id": str(n), "url": url, "body": body} for n, (url, body) in enumerate(bodies)
    )
    source.write_text("\n".join(map(json.dumps, lines)))
    words = ["run-batch", "--model", str(folder), "-i", str(source), "-o", str(output), *SMALL]
    assert main(words) == 0
    good = [line for line in output.read_text().splitlines(True) if '"error":null' in line]
    output.write_text(good[0] + good[1][:100])
    assert main(words) == 0
    assert output.read_text().startswith(good[0])
    *results, failed = sorted(results_in(output), key=lambda result: result["custom_id"])
    *vectors, score = (result["response"]["body"]["data"][0] for result in results)
    assert_close([each["embedding"] for each in vectors], expected)
    assert_close(score["score"], expected[0] @ expected[1])
    assert "input must be" in failed["error"]["message"]
    write_modules(folder, pooled_by("cls"))
    assert main(words) != 0
    assert "What changed: pooling" in capsys.readouterr().err


def test_a_batch_that_resumes_with_a_smaller_cache_cuts_no_text_shorter(tmp_path):
    write_pooling_model(folder := tmp_path / "model", "qwen3")
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = ({"input": [5] * length, "truncate_prompt_tokens": -1} for length in (9, 9, 100))
    lines = (
        {"custom_id": str(n), "url": EMBEDDINGS, "body": body} for n, body in enumerate(bodies)
    )
    source.write_text("\n".join(map(json.dumps, lines)))
    words = ["run-batch", "--model", str(folder), "-i", str(source), "-o", str(output), *SMALL]
    assert main(words) == 0
    output.write_text(
        next(line for line in output.read_text().splitlines(True) if '"custom_id":"0"' in line)
    )
    assert main([*words, "--num-gpu-blocks-override=4"]) == 0
    _, short, long = sorted(results_in(output), key=lambda result: result["custom_id"])
    assert short["error"] is None
    assert "context of 64 tokens" in long["error"]["message"]
