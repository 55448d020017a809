"""After new weights, tokens equal those of the new model in transformers."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_model
from transformers.core_model_loading import revert_weight_conversion

from tests.support import pooling, vision
from tests.support.engines import (
    PROMPT,
    assert_agrees,
    cache_scales,
    complete,
    greedy,
    load_oracle,
    logits_of,
    metric,
    oracle_tokens,
    start,
    tokens_of,
    worker_of,
)
from tests.support.fake_graphs import fake_graphs
from tests.support.families import MODELS
from tests.support.packed_models import FORMATS, GPTQ, fp8, gptq, write_packed
from tests.support.tiny_models import edit_weights, wrap, write_model
from tests.support.training import load, trained
from vllm_rocm.loading.tied_samples import TiedSamples

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUICK = ("llama-biased-tied", "qwen3-moe", "qwen3.5", "gpt2", "deepseek-v4", "gemma4-experts")


def marked(names, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in names]


def as_trl_sends(model):
    for name, weight in model.named_parameters():
        yield from revert_weight_conversion(model, {name: weight.data}).items()


def as_saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors").items()


@pytest.mark.parametrize("name", marked(MODELS, QUICK))
def test_every_family_takes_every_spelling_after_level_2(name, tmp_path):
    folder = write_model(tmp_path / "old", MODELS[name][0], **MODELS[name][1])
    llm = start(folder, enable_sleep_mode=True)
    spellings = [
        lambda model: model.named_parameters(),
        as_trl_sends,
        lambda model: as_saved(model, tmp_path / "new"),
        lambda model: model.state_dict().items(),
    ]
    for seed, spelt in enumerate(spellings):
        new = trained(load_oracle(folder), seed)
        llm.sleep(2)
        llm.wake_up(["weights"])
        load(llm, spelt(new))
        llm.wake_up(["kv_cache"])
        assert tokens_of(llm, [PROMPT], greedy(6)) == [oracle_tokens(new, PROMPT, 6)], seed


@pytest.mark.parametrize("name", marked(vision.MODELS, ["qwen3-vl-moe"]))
def test_a_tower_takes_new_weights_and_its_features_are_made_again(name, tmp_path):
    model = vision.write_vision_model(tmp_path / "old", name)
    text, images = f"a{vision.MODELS[name].placeholder}b", [vision.picture(0)]
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    llm = start(tmp_path / "old", enable_sleep_mode=True)
    before = complete(llm, prompt, greedy(3, logprobs=0))
    trained(model).save_pretrained(tmp_path / "new")
    fresh = start(tmp_path / "old")
    fresh.collective_rpc("reload_weights", kwargs={"weights_path": tmp_path / "new"})
    expected = complete(fresh, prompt, greedy(3, logprobs=0))
    assert expected.cumulative_logprob != before.cumulative_logprob
    load(llm, model.named_parameters())
    assert complete(llm, prompt, greedy(3, logprobs=0)) == expected
    llm.sleep(2)
    llm.wake_up()
    # One at a time, transformers gives two of ERNIE's biases the same name.
    load(llm, model.named_parameters() if name == "ernie-vl" else as_trl_sends(model))
    assert complete(llm, prompt, greedy(3, logprobs=0)) == expected
    inputs = vision.oracle_inputs(tmp_path / "old", name, text, images)
    truth = vision.oracle_logprobs(model, inputs)[-1, expected.token_ids[0]]
    assert expected.logprobs[0][expected.token_ids[0]].logprob == pytest.approx(
        float(truth), abs=2e-4
    )
    load(start(tmp_path / "old", language_model_only=True), model.named_parameters())


def test_transformers_own_code_takes_new_weights(tmp_path):
    folder = write_model(tmp_path, *MODELS["qwen3-moe"][:1], **MODELS["qwen3-moe"][1])
    llm = start(folder, model_impl="transformers", enable_sleep_mode=True)
    llm.sleep(2)
    llm.wake_up()
    load(llm, (new := trained(load_oracle(folder))).named_parameters())
    assert_agrees(llm, new)


def test_no_stale_prefix_survives_and_running_requests_are_recomputed(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_OVERLAP", "1")
    llm, new = start(tiny), trained(load_oracle(tiny))
    engine = llm.llm_engine
    engine.add_request("running", PROMPT, greedy(10))
    so_far = [engine.step() for _ in range(4)][-1][0].outputs[0].token_ids
    so_far = oracle_tokens(load_oracle(tiny), PROMPT, len(so_far) + 1)  # one was on its way
    load(llm, new.named_parameters())
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert outputs[0].outputs[0].token_ids == so_far + oracle_tokens(new, PROMPT + so_far, 6)
    load(llm, (newer := trained(new, 1)).named_parameters())
    assert_agrees(llm, newer)
    assert metric(llm, "prefix_cache_hits") == 0


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_base_that_is_quantized_on_load_quantizes_new_weights(quantization, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
    old, new = (write_model(tmp_path / name, **sizes) for name in ("old", "new"))
    (model := trained(load_oracle(old))).save_pretrained(new)
    llm = start(old, quantization=quantization, enable_sleep_mode=True)
    llm.sleep(2)
    llm.wake_up()
    load(llm, model.named_parameters())
    assert torch.equal(logits_of(llm), logits_of(start(new, quantization=quantization)))
    torch.testing.assert_close(model.state_dict(), load_oracle(new).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", marked(FORMATS, list(FORMATS)[:1]))
def test_a_quantized_checkpoint_comes_back_from_the_host_and_its_files(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_WIDENED_GEMM", "1")  # so that a CPU holds it narrow
    llm = start(write_packed(tmp_path, *FORMATS[name])[0], enable_sleep_mode=True)
    expected = logits_of(llm)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        assert torch.equal(logits_of(llm), expected)


def test_of_quantized_checkpoints_only_fp8_takes_floats(tmp_path):
    narrow, wide = write_packed(tmp_path / "gptq", GPTQ, gptq)
    with pytest.raises(ValueError, match="cannot be quantized to that"):
        load(start(narrow), load_oracle(wide).named_parameters())
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    narrow, wide = write_packed(tmp_path / "fp8", config, partial(fp8, blocks=True))
    (new := trained(load_oracle(wide))).save_pretrained(wide)
    load(llm := start(narrow), new.named_parameters())
    assert torch.equal(logits_of(llm), logits_of(start(wide, quantization="fp8")))


def test_a_wrappers_other_towers_are_passed_over(tmp_path):
    old, new = (write_model(tmp_path / name, "mistral") for name in ("old", "new"))
    (model := trained(load_oracle(old))).save_pretrained(new)
    for folder in (old, new):
        wrap(
            folder,
            "Mistral3ForConditionalGeneration",
            "language_model.model.",
            tie_word_embeddings=False,
        )
    load(llm := start(old), load_file(new / "model.safetensors").items())
    assert_agrees(llm, model)


def test_an_fp8_cache_gets_new_scales_and_new_graphs(tiny, tmp_path, monkeypatch):
    fake_graphs(monkeypatch)
    llm, new = start(tiny, kv_cache_dtype="fp8"), load_oracle(tiny)
    worker, old_scales = worker_of(llm), cache_scales(worker_of(llm))
    old_graphs = worker.runner.graphs
    new.model.layers[0].self_attn.v_proj.weight.data *= 64
    new.save_pretrained(tmp_path)
    load(llm, new.named_parameters())
    fresh = start(tmp_path, kv_cache_dtype="fp8", skip_tokenizer_init=True)
    assert tokens_of(llm, [PROMPT], greedy()) == tokens_of(fresh, [PROMPT], greedy())
    assert old_scales != cache_scales(worker) == cache_scales(worker_of(fresh))
    assert worker.runner.graphs is not old_graphs
    assert worker.runner.graphs.replays


def test_a_tied_table_that_was_stored_as_the_head_takes_the_embeddings_name(tmp_path):
    folder = write_model(tmp_path, tie_word_embeddings=True)
    new = trained(load_oracle(folder))
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    load(llm := start(folder), new.named_parameters())
    assert_agrees(llm, new)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize("way", ["pairs", "folder"])
def test_a_tied_table_that_comes_only_as_the_head_is_loaded(tmp_path, way, model_impl):
    old, folder = (write_model(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    llm, new = start(old, model_impl=model_impl), trained(load_oracle(old))
    save_model(new, folder / "model.safetensors")  # of two tied names, it keeps the first
    saved = load_file(folder / "model.safetensors")
    assert "model.embed_tokens.weight" not in saved
    given = {"weights_iterator": saved} if way == "pairs" else {"weights_path": folder}
    llm.collective_rpc("reload_weights", kwargs=given)
    assert_agrees(llm, new)


@pytest.mark.parametrize("order", [list, sorted])
def test_a_head_that_the_trainer_untied_is_refused(tmp_path, order):
    folder = write_model(tmp_path, tie_word_embeddings=True)
    llm, new = start(folder, enable_sleep_mode=True), load_oracle(folder)
    for pairs in (new.named_parameters(), order(new.state_dict().items())):  # the second has both
        trained(new)
        load(llm, pairs)
        assert_agrees(llm, new)
    for end_update in (
        lambda: llm.collective_rpc("reload_weights"),
        lambda: (llm.sleep(2), llm.wake_up()),
    ):
        load(llm, new.named_parameters())
        end_update()
        load(llm, [(HEAD, trained(new).lm_head.weight)])  # unlike the last update's embedding
        load(llm, [(EMBEDDING, new.lm_head.weight)])
    new.lm_head.weight = torch.nn.Parameter(new.lm_head.weight * 1.1)
    with pytest.raises(ValueError, match="tied to the embedding here, but the new ones differ"):
        load(llm, order(new.named_parameters()))


def test_tied_names_are_compared_within_an_update_and_up_to_the_rounding_of_their_types():
    samples, scales = TiedSamples((EMBEDDING, HEAD)), torch.logspace(-7, 0, 96)
    table = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)) * scales
    for name, tensor in (
        *(("model.norm.weight", table[0]), (EMBEDDING, -table)),
        *(("model.norm.weight", table[0]), (HEAD, table.half()), (EMBEDDING, table)),
        (HEAD, table.half()),
    ):
        samples.check(name, tensor)
    with pytest.raises(ValueError, match="the new ones differ"):
        samples.check(EMBEDDING, table * 1.02)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "qwen3", "untied generator"])
def test_an_embedder_sleeps_and_takes_new_weights_beside_an_unused_head(kind, tmp_path):
    if kind == "untied generator":
        model = load_oracle(write_model(tmp_path)).requires_grad_(False)
    else:
        model = pooling.write_pooling_model(tmp_path, kind, labels=2)
    llm = start(tmp_path, convert="embed", enable_sleep_mode=True)
    mode = "cls" if kind in pooling.ENCODERS else "lasttoken"
    for change in (
        lambda: llm.collective_rpc("reload_weights"),
        lambda: load(llm, trained(model).named_parameters()),
    ):
        llm.sleep(2)
        llm.wake_up()
        change()
        expected = pooling.unit(pooling.expected_vectors(model, [PROMPT], mode))
        pooling.assert_close(pooling.embeddings(llm, [PROMPT]), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_float_type_loads_through_the_inproc_transfer(tiny, dtype):
    llm, new = start(tiny), trained(load_oracle(tiny))
    sent = {name: weight.to(dtype) for name, weight in new.named_parameters()}
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": sent}})
    llm.finish_weight_update()
    new.load_state_dict(sent)
    assert_agrees(llm, new)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.nonsense.weight", torch.ones(96), "nonsense.weight is unexpected"),
        ("model.layers.2.mlp.up_proj.weight", torch.ones(160, 96), "is unexpected"),
        ("model.norm.weight", torch.ones(95), r"has the shape \[95\], not \[96\]"),
        ("model.norm.weight", torch.ones(96, dtype=torch.int8), "has the type torch.int8"),
        ("model.norm.weight", torch.ones(96, device="meta"), "must be a whole tensor"),
        ("model.norm.weight", [1.0] * 96, "a name and a tensor"),
    ],
)
def test_a_bad_weight_is_refused_and_changes_nothing(llm, tiny, name, tensor, message):
    with pytest.raises(ValueError, match=message):
        load(llm, [(name, tensor)])
    assert_agrees(llm, load_oracle(tiny))


@pytest.mark.parametrize("weights", ["a/folder", ("name", torch.ones(2)), [torch.ones(2)], 3])
def test_what_is_not_pairs_is_refused(llm, weights):
    with pytest.raises(ValueError, match="pairs of a name and a tensor"):
        llm.collective_rpc("reload_weights", args=(weights,))


def test_files_of_another_shape_are_refused_and_change_nothing(llm, tiny, tmp_path):
    with pytest.raises(ValueError, match="does not match its config"):
        llm.collective_rpc("reload_weights", args=(None, write_model(tmp_path, hidden_size=48)))
    assert_agrees(llm, load_oracle(tiny))


def test_reloading_reads_the_folder_that_was_last_loaded(tiny, tmp_path):
    llm, new = start(tiny, enable_sleep_mode=True), trained(load_oracle(tiny))
    new.save_pretrained(tmp_path / "new")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": tmp_path / "new"})
    with pytest.raises(ValueError, match="does not exist"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": tmp_path / "none"})
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert_agrees(llm, new)
