"""Pooling models against transformers, under every schedule."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.engines import force_triton, metric, random_prompts, start, worker_of
from tests.support.pooling import (
    ENCODERS,
    PAD,
    POOLS,
    assert_close,
    embeddings,
    expected_vectors,
    pair_logits,
    pooled_by,
    scores,
    unit,
    write_json,
    write_modules,
    write_pooling_model,
)
from tests.support.tiny_models import edit_weights
from vllm_rocm import LLM, PoolingParams
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.lora.request import LoRARequest

PROMPTS = random_prompts(1, 2, 16, 33, 100, 1, 17)
RAW = {"pooling_params": PoolingParams(use_activation=False)}
TEXTS = ["the quick brown fox", "", "Keys and Values wait in the cache " * 3]
WINDOWS = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}


@pytest.mark.parametrize("overlap", ["0", "1"])
@pytest.mark.parametrize("kind", [*ENCODERS, "qwen3"])
def test_every_mode_in_full_steps_and_small_ones(kind, overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    model = write_pooling_model(tmp_path, kind, **WINDOWS if kind == "qwen3" else {})
    write_modules(tmp_path, pooled_by(list(POOLS)))
    prompts = [*PROMPTS, PROMPTS[4][:50], [5, PAD, 6, PAD, PAD, 7]]
    expected = expected_vectors(model, prompts, *POOLS)
    small = {"max_model_len": 100, "max_num_batched_tokens": 100, "max_num_seqs": 3}
    for options in ({}, small | {"num_gpu_blocks_override": 7}):
        llm = start(tmp_path, **options)
        assert_close(embeddings(llm, prompts), expected, 1e-4)
        assert metric(llm, "prefix_cache_hits") == 0
        assert metric(llm, "prompt_tokens") == sum(map(len, prompts))
        assert metric(llm, "generation_tokens") == 0


@pytest.mark.parametrize(("kind", "context"), [("bert", 128), ("xlm-roberta", 126), ("llama", 256)])
def test_a_prompt_may_fill_the_context_and_the_cache(kind, context, tmp_path):
    model, mode = write_pooling_model(tmp_path, kind), "cls" if kind in ENCODERS else "lasttoken"
    llm = start(tmp_path, num_gpu_blocks_override=-(-context // 16), max_num_batched_tokens=128)
    prompts = random_prompts(context, context)
    assert_close(embeddings(llm, prompts), unit(expected_vectors(model, prompts, mode)))
    with pytest.raises(ValueError, match=f"Prompt 1: .* is {context} tokens.* has {context + 1}"):
        llm.embed(random_prompts(3, context + 1))


@pytest.mark.parametrize("overlap", ["0", "1"])
def test_last_token_pooling_is_chunked_cached_and_preempted(overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", overlap)
    model = write_pooling_model(tmp_path, "qwen3", **WINDOWS)
    llm = start(tmp_path, max_num_batched_tokens=16)
    expected = unit(expected_vectors(model, PROMPTS, "lasttoken"))
    assert_close(embeddings(llm, PROMPTS), expected)
    assert llm.embed(PROMPTS[4], use_tqdm=False)[0].num_cached_tokens == 96
    assert_close(embeddings(llm, PROMPTS), expected)
    afresh = PoolingParams(skip_reading_prefix_cache=True)
    assert llm.embed(PROMPTS[4], pooling_params=afresh)[0].num_cached_tokens == 0
    assert llm.embed(PROMPTS[4], cache_salt="other")[0].num_cached_tokens == 0

    engine, step, preempted = llm._engine, llm._engine.step, set()

    def preempting():
        for seq in set(engine.scheduler.running) - preempted:
            preempted.add(seq)
            engine.scheduler.preempt(seq)
        return step()

    llm.reset_prefix_cache()
    monkeypatch.setattr(engine, "step", preempting)
    assert_close(embeddings(llm, PROMPTS), expected)
    assert metric(llm, "num_preemptions") > 0


def test_a_generating_checkpoint_embeds_without_its_head_or_a_sampler(tiny):
    llm = start(tiny, runner="pooling")
    model = transformers.AutoModel.from_pretrained(tiny).requires_grad_(False)
    assert_close(embeddings(llm, PROMPTS), unit(expected_vectors(model, PROMPTS, "lasttoken")))
    assert "lm_head.weight" not in worker_of(llm).weights.targets
    assert "sample" not in worker_of(llm).choices.summary()


def test_an_encoder_takes_a_small_cache(tmp_path):
    write_pooling_model(tmp_path)
    llm = LLM(tmp_path, max_num_seqs=8, max_num_batched_tokens=256)
    assert worker_of(llm).pool.num_pages == 2 * 256 // 16 + 8


@pytest.mark.parametrize("kind", [*ENCODERS, "qwen3", "gpt2"])
def test_scores_of_pairs_with_their_token_types(kind, tmp_path):
    model = write_pooling_model(tmp_path, kind, labels=1)
    llm, tokenizer = start(tmp_path), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    logits = pair_logits(model, tokenizer, "a fox", TEXTS)[:, 0]
    assert_close(scores(llm, "a fox", TEXTS), logits.sigmoid())
    assert_close(scores(llm, ["a fox"] * 3, TEXTS, **RAW), logits)
    assert llm.score("a", "b")[0].prompt_token_ids == tokenizer("a", "b").input_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_that_of_the_tokenizer(side, tmp_path):
    write_pooling_model(tmp_path, labels=1)
    llm = start(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path, truncation_side=side)
    texts = ["0123456789ABCDEFGHIJ"[:length] for length in (1, 4, 5, 9, 20)]
    for length in (5, 12, 13):
        theirs = {"truncation": True, "max_length": length}
        ours = {"truncate_prompt_tokens": length, "truncation_side": side}
        found = llm.classify(texts, tokenization_kwargs=ours, use_tqdm=False)
        assert [each.prompt_token_ids for each in found] == tokenizer(texts, **theirs).input_ids
        for query in texts:
            found = llm.score(query, texts, tokenization_kwargs=theirs | {"truncation_side": side})
            expected = tokenizer([query] * len(texts), texts, **theirs).input_ids
            assert [each.prompt_token_ids for each in found] == expected
    assert len(llm.classify([[7] * 500], truncate_prompt_tokens=-1)[0].prompt_token_ids) == 128


@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_classes(kind, problem, tmp_path):
    model = write_pooling_model(tmp_path, kind, labels=3, problem_type=problem)
    llm, prompts = start(tmp_path), [*PROMPTS, [5, 6, PAD, PAD]]
    x = torch.cat([model(torch.tensor([prompt])).logits for prompt in prompts])
    expected = {None: x.softmax(-1), "regression": x}.get(problem, x.sigmoid())
    found = llm.classify(prompts, use_tqdm=False)
    assert_close([each.outputs.probs for each in found], expected)
    assert found[0].outputs.num_classes == 3
    assert_close(llm.encode(prompts[3], pooling_task="classify")[0].outputs.data, expected[3])
    with pytest.raises(ValueError, match="one label, but this has 3"):
        llm.score("a", "b")
    with pytest.raises(ValueError, match=r'task is classify.*convert="embed"'):
        llm.embed("a")
    mode = "cls" if kind in ENCODERS else "lasttoken"
    found = embeddings(start(tmp_path, convert="embed"), prompts, **RAW)
    assert_close(found, expected_vectors(model, prompts, mode))


def test_a_callers_use_of_the_tokenizer_changes_no_prompt(tmp_path):
    write_pooling_model(tmp_path)
    llm = start(tmp_path)
    expected, llm.get_tokenizer().pad_token = llm.get_tokenizer()(TEXTS).input_ids, "</s>"
    for _ in range(2):
        llm.get_tokenizer()(TEXTS, padding="max_length", truncation=True, max_length=6)
        assert [each.prompt_token_ids for each in llm.embed(TEXTS)] == expected


def test_an_embedder_scores_by_cosine(tmp_path):
    write_pooling_model(tmp_path)
    write_modules(tmp_path, pooled_by("mean"))
    llm = start(tmp_path)
    x = unit(embeddings(llm, TEXTS))
    assert_close(scores(llm, TEXTS[0], TEXTS), x @ x[0])
    assert_close(scores(llm, TEXTS, TEXTS[::-1]), (x * x.flip(0)).sum(1))


def test_older_names_of_norms_and_a_masked_lm_head(tmp_path):
    model = write_pooling_model(tmp_path)

    def older(tensors):
        for name in list(tensors):
            new = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{new}"] = tensors.pop(name)
        tensors["cls.predictions.bias"] = torch.ones(3)

    edit_weights(tmp_path, older)
    llm = start(tmp_path, hf_overrides={"architectures": ["BertForMaskedLM"]})
    assert_close(embeddings(llm, PROMPTS), unit(expected_vectors(model, PROMPTS, "cls")))


def test_a_vector_that_is_not_finite_fails_alone(tmp_path):
    model = write_pooling_model(tmp_path)
    write_modules(tmp_path, pooled_by("mean"))
    edit_weights(tmp_path, lambda t: t["embeddings.word_embeddings.weight"][9].fill_(torch.nan))
    good, bad, other = start(tmp_path).embed([[5, 6, 7], [8, 9], [4, 3]])
    assert "not finite" in bad.error.message
    assert (bad.outputs.embedding, good.error) == ([], None)
    expected = expected_vectors(model, [[5, 6, 7], [4, 3]], "mean")
    assert_close([good.outputs.embedding, other.outputs.embedding], expected)


@pytest.mark.parametrize(
    ("kind", "name", "mode"),
    [
        ("bert", "encoder.layer.0.attention.self.value", "cls"),
        ("qwen3", "layers.0.self_attn.v_proj", "lasttoken"),
    ],
)
def test_an_adapter_beside_the_base(kind, name, mode, tmp_path):
    model = write_pooling_model(tmp_path, kind)
    outputs, inputs = model.get_submodule(name).weight.shape
    write_json(tmp_path / "lora/adapter_config.json", {"r": 4, "lora_alpha": 4})
    down, up = torch.randn(4, inputs) / 8, torch.randn(outputs, 4) / 8
    factors = {f"base_model.model.{name}.lora_{k}.weight": x for k, x in (("A", down), ("B", up))}
    save_file(factors, tmp_path / "lora/adapter_model.safetensors")
    plain = expected_vectors(model, PROMPTS[:3], mode)
    model.get_submodule(name).weight += up @ down
    adapters = [None] * 3 + [LoRARequest("own", 1, str(tmp_path / "lora"))] * 4
    found = embeddings(start(tmp_path, enable_lora=True), PROMPTS, lora_request=adapters, **RAW)
    assert_close(found, torch.cat([plain, expected_vectors(model, PROMPTS[3:], mode)]))


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    model = write_pooling_model(tmp_path, labels=1)
    llm = start(tmp_path, tensor_parallel_size=2)
    expected = pair_logits(model, llm.get_tokenizer(), "a fox", TEXTS)[:, 0]
    assert_close(scores(llm, "a fox", TEXTS, **RAW), expected)


@pytest.mark.parametrize("options", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_fp8_stays_close(options, tmp_path):
    model = write_pooling_model(tmp_path)
    found = embeddings(start(tmp_path, **options), PROMPTS)
    cosines = (found * unit(expected_vectors(model, PROMPTS, "cls"))).sum(1)
    assert 0.99 < cosines.min() < 1 - 1e-6


@pytest.mark.parametrize("heads", [4, 2], ids=["size 32", "size 64"])
def test_triton_attends_both_ways(heads, tmp_path, monkeypatch):
    force_triton(monkeypatch, "FLASH")
    model = write_pooling_model(tmp_path, num_attention_heads=heads, num_hidden_layers=1)
    llm = start(tmp_path, pooler_config={"pooling_type": "MEAN"})
    assert worker_of(llm).choices.summary()["prefill_attention"] == "triton"
    prompts = random_prompts(1, 2, 70)
    assert_close(embeddings(llm, prompts, **RAW), expected_vectors(model, prompts, "mean"))


def test_doctor(tmp_path, capsys):
    write_pooling_model(tmp_path, labels=1)
    assert main(["doctor", "--model", str(tmp_path), "--arch", "gfx942", "--json"]) == 0
    assert "prefill_attention" in json.dumps(json.loads(capsys.readouterr().out))
    assert main(["doctor", "--model", str(tmp_path), "--prompt", "the quick fox"]) == 0


REAL_TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "Ünïcode, 你好 and CAPITALS",
    "",
    "New York City is famous for the Metropolitan Museum of Art. " * 20,
]


@pytest.mark.hub
def test_the_real_all_minilm(record_property):
    llm = LLM(name := "sentence-transformers/all-MiniLM-L6-v2", dtype="float32")
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    prompts = transformers.AutoTokenizer.from_pretrained(name)(REAL_TEXTS).input_ids
    found, expected = embeddings(llm, REAL_TEXTS), unit(expected_vectors(model, prompts, "mean"))
    record_property("error", float((found - expected).abs().max()))
    assert_close(found, expected, 2e-4)
    assert llm.llm_engine.model_config.max_model_len == 256


@pytest.mark.hub
def test_the_real_ms_marco_minilm(record_property):
    llm = LLM(name := "cross-encoder/ms-marco-MiniLM-L6-v2", dtype="float32")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, query = transformers.AutoTokenizer.from_pretrained(name), "Who lives in Berlin?"
    expected = pair_logits(model.requires_grad_(False), tokenizer, query, REAL_TEXTS)[:, 0]
    found = scores(llm, query, REAL_TEXTS)  # its config asks for no sigmoid
    record_property("error", float((found - expected).abs().max()))
    assert_close(found, expected, 2e-4)
