"""How requests name adapters, and what is refused."""

import asyncio
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import adapted_tokens, write_adapter
from tests.support.engines import PROMPT, greedy, load_oracle, oracle_tokens, start
from tests.support.tiny_models import SIZES, edit_json
from vllm_rocm import AsyncEngineArgs, AsyncLLMEngine
from vllm_rocm.loading import adapter
from vllm_rocm.lora.request import LoRARequest

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tiny):
    return load_oracle(tiny)


@pytest.fixture(scope="module")
def adapting(tiny):
    return start(tiny, enable_lora=True, max_lora_rank=8)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    change(tensors := {name: each.clone() for name, each in load_file(path).items()})
    save_file(tensors, path)


def factors(module, outputs, inputs, fill=torch.ones):
    pair = {"lora_A": torch.ones(4, inputs), "lora_B": fill(outputs, 4)}
    return {f"base_model.model.{module}.{name}.weight": each for name, each in pair.items()}


def test_a_prefix_is_shared_only_within_one_adapter(adapting, base, tmp_path):
    first, second = (write_adapter(tmp_path, base, number)[0] for number in (11, 12))
    twin = LoRARequest("twin", 3, shutil.copytree(first.path, tmp_path / "twin"))
    hits = [
        adapting.generate([PROMPT], greedy(1), lora_request=each)[0].num_cached_tokens
        for each in (first, second, None, first, twin, None)
    ]
    assert hits == [0, 0, 0, 32, 32, 32]


def test_files_that_are_written_again_are_read_again_and_only_then(
    adapting, base, tmp_path, monkeypatch
):
    reads, read = [], adapter.read_adapter
    monkeypatch.setattr(adapter, "read_adapter", lambda *given: reads.append(1) or read(*given))
    for rank in (2, 3):
        request, merged = write_adapter(tmp_path, base, rank=rank)
        expected = [oracle_tokens(merged, PROMPT, 8)] * 2
        assert adapted_tokens(adapting, [PROMPT] * 2, [greedy(8), greedy(8)], request) == expected
    shutil.rmtree(request.path)
    assert adapted_tokens(adapting, [PROMPT] * 2, greedy(8), request) == expected
    assert len(reads) == 2


def test_an_added_adapter_stays_as_it_was_read_until_it_is_removed(tiny, base, tmp_path):
    llm = start(tiny, enable_lora=True)
    request, old = write_adapter(tmp_path, base)
    assert llm.llm_engine.add_lora(request)
    assert llm.llm_engine.list_loras() == {1}
    _, new = write_adapter(tmp_path, base, rank=2)
    assert adapted_tokens(llm, [PROMPT], greedy(8), request) == [oracle_tokens(old, PROMPT, 8)]
    assert [llm.llm_engine.remove_lora(1) for _ in range(2)] == [True, False]
    assert adapted_tokens(llm, [PROMPT], greedy(8), request) == [oracle_tokens(new, PROMPT, 8)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "cannot apply DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "adapters of experts"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"init_lora_weights": "pissa"}, "changed base weights"),
        ({"init_lora_weights": "lora_ga"}, "changed base weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 8}, "rank 4, but adapter_config.json says 8"),
        ({"lora_alpha": "two"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused(settings, message, adapting, base, tmp_path):
    request, _ = write_adapter(tmp_path, base)
    edit_json(tmp_path / "adapter1/adapter_config.json", **settings)
    with pytest.raises(ValueError, match=message):
        adapting.generate([PROMPT, PROMPT], greedy(), lora_request=[None, request])
    assert not adapting.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (factors("lm_head", 384, 64), "changes lm_head"),
        (factors("model.layers.0.mlp.experts.1.up_proj", 8, 8), r"changes \S+experts.1.up_proj"),
        (factors("model.visual.blocks.0.attn.qkv", 8, 8), "changes model.visual"),
        (factors("model.layers.9.self_attn.q_proj", 64, 64), "changes model.layers.9"),
        (factors("model.layers.0.self_attn.q_proj", 8, 64), "made for another model"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "holds .*lora_magnitude_vector"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(4, 4)}, "lora_embedding_A"),
        ({f"{QUERY}.lora_B.weight": torch.ones(64, 3)}, "of one rank"),
        (
            {f"{QUERY}.lora_A.weight": torch.full((4, SIZES["hidden_size"]), torch.nan)},
            "not finite",
        ),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused(tensors, message, adapting, base, tmp_path):
    request, _ = write_adapter(tmp_path, base)
    edit_tensors(tmp_path / "adapter1", lambda held: held.update(tensors))
    with pytest.raises(ValueError, match=message):
        adapting.generate([PROMPT], greedy(), lora_request=request)


def test_an_untrained_towers_factors_are_passed_over(adapting, base, tmp_path):
    request, merged = write_adapter(tmp_path, base)

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace(".layers.", ".language_model.layers.")] = tensors.pop(name)
        tensors |= factors("model.vision_tower.encoder.0.q_proj", 8, 8, torch.zeros)

    edit_tensors(tmp_path / "adapter1", wrap)
    expected = [oracle_tokens(merged, PROMPT, 8)]
    assert adapted_tokens(adapting, [PROMPT], greedy(8), request) == expected


def test_a_request_that_names_no_usable_adapter_is_refused(llm, adapting, base, tmp_path):
    request, _ = write_adapter(tmp_path, base, rank=9)
    for engine, given, message in [
        (llm, request, "enable_lora"),
        (adapting, request, "rank 9, but max_lora_rank is 8"),
        (adapting, request.path, "must be a LoRARequest"),
        (adapting, [None, None], "1 prompts, but lora_request has 2"),
        (adapting, LoRARequest("a", 1, tmp_path / "absent"), "does not exist"),
        (adapting, LoRARequest("a", 1, tmp_path), "has no adapter_config.json"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.generate([PROMPT], greedy(), lora_request=given)


def test_an_adapter_that_is_read_for_each_request_takes_room_once(adapting, base, tmp_path):
    request = replace(write_adapter(tmp_path, base)[0], load_inplace=True)
    store = adapting.llm_engine.text_engine.builder.adapters
    assert store.get(request) is store.get(request)


def test_files_that_change_during_the_reading_are_refused(adapting, base, tmp_path, monkeypatch):
    (request, _), pairs = write_adapter(tmp_path, base), adapter._pairs

    def interrupted(tensors):
        write_adapter(tmp_path, base, rank=2)
        return pairs(tensors)

    monkeypatch.setattr(adapter, "_pairs", interrupted)
    with pytest.raises(ValueError, match="changed while"):
        adapting.generate([PROMPT], greedy(), lora_request=request)


def test_an_added_adapter_replaces_the_one_with_its_id(tiny, base, tmp_path):
    engine = start(tiny, enable_lora=True).llm_engine
    old, new = (replace(write_adapter(tmp_path, base, n)[0], lora_int_id=1) for n in (1, 2))
    engine.add_lora(old)
    held = weakref.ref(engine.text_engine.builder.adapters.get(old))
    engine.add_lora(new)
    assert held() is None


def test_pickled_tensors_are_read_in_any_strides_or_else_refused(adapting, base, tmp_path):
    request, merged = write_adapter(tmp_path, base, rank=1)
    tensors = load_file(path := tmp_path / "adapter1/adapter_model.safetensors")
    path.unlink()

    def tokens(change, more=()):
        changed = {name: change(each) for name, each in tensors.items()} | dict(more)
        torch.save(changed, path.with_suffix(".bin"))
        return adapted_tokens(adapting, [PROMPT], greedy(8), replace(request, load_inplace=True))

    by_columns = tokens(lambda x: x.T.clone(memory_format=torch.contiguous_format).T)
    assert by_columns == [oracle_tokens(merged, PROMPT, 8)]
    for odd in [(lambda x: x.to("meta"),), (torch.clone, {1: torch.ones(2)})]:
        with pytest.raises(ValueError, match="cannot be used"):
            tokens(*odd)


def test_the_async_engine_takes_adapters(tiny, base, tmp_path, monkeypatch):
    request, merged = write_adapter(tmp_path, base)
    args = AsyncEngineArgs(tiny, dtype="float32", enable_lora=True, num_gpu_blocks_override=16)
    engine = AsyncLLMEngine(args)
    monkeypatch.chdir(tmp_path)  # the engine's process stays where it was
    request = replace(request, lora_path="./adapter1")

    async def tokens(lora):
        outputs = engine.generate(PROMPT, greedy(8), "one", lora_request=lora)
        return [each async for each in outputs][-1].outputs[0].token_ids

    try:
        with pytest.raises(ValueError, match="does not exist"):
            asyncio.run(tokens(LoRARequest("a", 2, tmp_path / "absent")))
        assert asyncio.run(tokens(request)) == oracle_tokens(merged, PROMPT, 8)
    finally:
        engine.shutdown()
