"""What a pooling model's files and options say, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import processors

from tests.support.engines import random_prompts, start
from tests.support.pooling import (
    assert_close,
    embeddings,
    expected_vectors,
    pooled_by,
    scores,
    unit,
    write_json,
    write_modules,
    write_pooling_model,
)
from tests.support.tiny_models import byte_level_tokenizer, edit_json
from vllm_rocm import EngineArgs, PoolingParams
from vllm_rocm.config import PoolerConfig
from vllm_rocm.engine.startup import config_without_a_device

PROMPTS = random_prompts(3, 20)
WHOLE, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
IDENTITY = "torch.nn.modules.linear.Identity"
NORMALIZE = ("Normalize", None)


@pytest.fixture
def bert(tmp_path):
    return write_pooling_model(tmp_path)


def model_of(folder, **options):
    return config_without_a_device(EngineArgs(str(folder), **options)).model


def dense(inputs, outputs, **config):
    return "Dense", {"in_features": inputs, "out_features": outputs, **config}


def test_dense_modules_in_both_formats(bert, tmp_path):
    plain = dense(24, 8, bias=False, activation_function=IDENTITY)
    modules = pooled_by("mean"), dense(128, 24), ("Dropout", {}), plain, NORMALIZE
    write_modules(tmp_path, *modules, package="sentence_transformers.base.modules.any")
    first, bias, second = torch.randn(24, 128) / 11, torch.randn(24), torch.randn(8, 24)
    save_file({"linear.weight": first, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    torch.save({"linear.weight": second}, tmp_path / "4_Dense/pytorch_model.bin")
    x = (expected_vectors(bert, PROMPTS, "mean") @ first.T + bias).tanh() @ second.T
    assert_close(embeddings(start(tmp_path), PROMPTS), unit(x))


def test_a_cross_encoder_that_is_made_of_modules(bert, tmp_path):
    last = dense(128, 1, bias=False, activation_function=IDENTITY, module_output_name="scores")
    write_modules(tmp_path, pooled_by("cls"), last)
    save_file(
        {"linear.weight": (w := torch.randn(1, 128) / 11)}, tmp_path / "2_Dense/model.safetensors"
    )
    write_json(tmp_path / WHOLE, {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Tanh"})
    llm = start(tmp_path)
    inputs = llm.get_tokenizer()("a", "b", return_token_type_ids=True, return_tensors="pt")
    assert_close(scores(llm, "a", "b"), (w @ bert(**inputs).last_hidden_state[0, 0]).tanh())


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ("cls",)),
        ({"pooling_mode_lasttoken": True, "include_prompt": False}, ("lasttoken",)),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ("max", "mean")),
        ({"pooling_mode": "max", "pooling_mode_cls_token": True}, ("max",)),
        ({"pooling_mode_cls_token": False}, ("mean",)),
    ],
)
def test_the_spellings_of_pooling(config, modes, bert, tmp_path):
    write_modules(tmp_path, ("Pooling", config))
    path = tmp_path / "modules.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    assert model_of(tmp_path).pooling.modes == modes


def test_the_length_the_case_and_the_default_prompt(bert, tmp_path):
    write_modules(tmp_path, pooled_by("mean"))
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=60)
    assert model_of(tmp_path).max_model_len == 60
    write_json(tmp_path / TRANSFORMER, {"max_seq_length": 40, "do_lower_case": True})
    write_json(tmp_path / WHOLE, {"prompts": {"q": "Query: "}, "default_prompt_name": "q"})
    assert model_of(tmp_path, max_model_len=128).max_model_len == 128
    llm = start(tmp_path)
    assert llm.llm_engine.model_config.max_model_len == 40
    assert llm.embed("The FOX")[0].prompt_token_ids == llm.get_tokenizer().encode("query: the fox")
    assert llm.get_tokenizer().encode("A") != llm.get_tokenizer().encode("a")


@pytest.mark.parametrize(
    ("template", "flag", "expected"),
    [
        ("<s> $A", False, "<s>ab"),
        ("<s> $A", True, "<s>ab</s>"),  # as e5-mistral's files have it
        ("<s> $A </s>", True, "<s>ab</s>"),
        ("$A <s>", False, "ab<s>"),  # Qwen3-Embedding ends with a token that is not its EOS
    ],
)
def test_the_last_token_of_a_decoder(template, flag, expected, tmp_path):
    write_pooling_model(tmp_path, "llama")
    rules, special = byte_level_tokenizer(), [("<s>", 0), ("</s>", 1)]
    adds = processors.TemplateProcessing(template, special_tokens=special)
    rules.post_processor = processors.Sequence([processors.ByteLevel(), adds])
    rules.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", add_eos_token=flag)
    llm = start(tmp_path)
    ids = llm.get_tokenizer().encode(expected, add_special_tokens=False)
    assert llm.embed("ab")[0].prompt_token_ids == ids
    assert llm.embed("ab123", truncate_prompt_tokens=len(ids))[0].prompt_token_ids == ids


def test_an_encoder_with_no_modules_says_how_it_pools(bert, tmp_path, caplog):
    """A cache that transformers has filled lacks them too."""
    model_of(tmp_path, pooler_config={"pooling_type": "MEAN"})
    assert "first token" not in caplog.text
    model_of(tmp_path)
    assert "first token" in caplog.text


@pytest.mark.parametrize(
    "values",
    [
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": IDENTITY}},
    ],
)
def test_the_activation_in_a_cross_encoders_config(values, tmp_path):
    write_pooling_model(tmp_path, labels=1)
    assert model_of(tmp_path).pooling.activation == "sigmoid"
    assert model_of(tmp_path, hf_overrides=values).pooling.activation == "identity"


def test_dimensions_and_activation_by_request(bert, tmp_path):
    write_modules(tmp_path, pooled_by("mean"), NORMALIZE)
    x = expected_vectors(bert, PROMPTS, "mean")
    with pytest.raises(ValueError, match="is_matryoshka"):
        start(tmp_path).embed("a", pooling_params=PoolingParams(dimensions=8))
    llm = start(tmp_path, hf_overrides={"matryoshka_dimensions": [8, 32]})
    params = [PoolingParams(dimensions=8), PoolingParams(use_activation=False)]
    short, raw = (each.outputs for each in llm.embed(PROMPTS, pooling_params=params))
    assert_close(short.embedding, unit(x[0, :8]))
    assert_close(raw.embedding, x[1])
    assert raw.hidden_size == 128
    with pytest.raises(ValueError, match="dimensions must be one of 8, 32"):
        llm.embed("a", pooling_params=PoolingParams(dimensions=9))
    config = PoolerConfig(seq_pooling_type="CLS", use_activation=False, dimensions=4)
    found = embeddings(start(tmp_path, pooler_config=config), PROMPTS)
    assert_close(found, expected_vectors(bert, PROMPTS, "cls")[:, :4])


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([("LayerNorm", {})], {}, r"models\.LayerNorm is not supported"),
        ([pooled_by("mean"), NORMALIZE, dense(128, 8)], {}, "Dense cannot come after Normalize"),
        ([pooled_by("median")], {}, "pooling_mode"),
        ([("Pooling", None)], {}, "1_Pooling/config.json is missing"),
        ([pooled_by("cls"), dense(128, 8)], {}, "2_Dense has no weights"),
        ([pooled_by("cls"), dense(128, 8, use_residual=True)], {}, "use_residual"),
        ([pooled_by("cls"), dense(128, 8, activation_function="own.Tanh")], {}, "own.Tanh"),
        ([pooled_by("cls"), ("Normalize", {"module_input_name": "token_embeddings"})], {}, "input"),
        ([], {TRANSFORMER: {"modality_config": {"message": {}}}}, "chat template"),
        ([], {TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ([], {TRANSFORMER: {"query_length": 32}}, "query_length"),
        ([], {WHOLE: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([], {"modules.json": [{"type": "pylate.models.Dense"}]}, "pylate"),
        ([], {"modules.json": [3]}, "cannot be used"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(modules, files, message, bert, tmp_path):
    write_modules(tmp_path, *modules)
    for name, content in files.items():
        write_json(tmp_path / name, content)
    with pytest.raises(ValueError, match=message):
        model_of(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner": "generate"}, "is an encoder"),
        ({"task": "embed", "convert": "classify"}, "classify and embed"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"dimensions": 129}}, "dimensions"),
        ({"max_model_len": 129}, "no embeddings for later positions"),
        ({"max_num_batched_tokens": 64}, "in one step"),
        ({"model_impl": "transformers"}, "transformers"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"hf_overrides": {"is_decoder": True}}, "is_decoder"),
        ({"hf_overrides": {"architectures": ["BertForTokenClassification"]}}, "not supported"),
        ({"convert": "classify"}, r"classifier\.weight is missing"),
    ],
)
def test_bad_options(options, message, bert, tmp_path):
    with pytest.raises(ValueError, match=message):
        start(tmp_path, **options)


def test_which_models_pool(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    assert model_of(folder).pooling is None
    assert model_of(folder, task="embedding").pooling.task == "embed"
    for tied in (False, True):  # which gives it a head
        bare = {"architectures": ["LlamaModel"], "tie_word_embeddings": tied}
        assert (model_of(folder, hf_overrides=bare).pooling is None) == tied
    write_modules(folder, pooled_by("lasttoken"))
    assert model_of(folder).pooling.task == "embed"
    named = {"architectures": ["LlamaForSequenceClassification"]}
    assert model_of(folder, hf_overrides=named).pooling.task == "embed"
    assert model_of(folder, runner="generate").pooling is None
    assert model_of(folder, model_impl="transformers").pooling is None


def test_a_model_either_generates_or_pools(llm, bert, tmp_path):
    for call in (llm.embed, llm.classify, llm.encode, lambda text: llm.score(text, text)):
        with pytest.raises(ValueError, match='runner="pooling"'):
            call("a")
    pools = start(tmp_path)
    for call, prompt in ((pools.generate, "a"), (pools.chat, [{"role": "user", "content": "a"}])):
        with pytest.raises(ValueError, match="cannot generate"):
            call(prompt)


def test_a_bad_prompt_is_named_and_stops_nothing(bert, tmp_path):
    llm = start(tmp_path)
    for prompt, message in (
        ([], "empty"),
        ([384], "token id"),
        ("\ud800", "surrogate"),
        ("a" * 2**20, "characters"),
        ({"prompt": 3}, "a string"),
        ({"prompt_token_ids": [3], "token_type_ids": [2]}, "type"),
        ({"prompt_token_ids": [3, 3], "token_type_ids": [1, -1]}, "token_type_ids"),
        ({"prompt_token_ids": [3], "token_type_ids": [[0]]}, "token_type_ids"),
        ({"prompt_token_ids": [3], "token_type_ids": [0, 0]}, "2 token_type_ids"),
    ):
        with pytest.raises(ValueError, match=f"Prompt 1: .*{message}"):
            llm.embed(["a", prompt])
    for options, message in (
        ({"tokenization_kwargs": {"padding": True}}, "padding"),
        ({"truncate_prompt_tokens": 2}, "no room"),
        ({"truncate_prompt_tokens": 129}, "truncate_prompt_tokens"),
        ({"pooling_params": [PoolingParams()] * 2}, "pooling_params"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.embed("a", **options)
    with pytest.raises(ValueError, match="There are 2 and 3"):
        llm.score(["a"] * 2, ["b"] * 3)
    assert llm.embed([]) == []
    assert_close(embeddings(llm, PROMPTS), unit(expected_vectors(bert, PROMPTS, "cls")))
