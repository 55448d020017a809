"""Prompts through torch's flash kernel. On a GPU it is the real one."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.engines import (
    DEVICE,
    greedy,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from tests.support.fused_attention import flash_calls
from tests.support.kernels import FP8_CACHES, assert_close, exact_attention, nan_cache
from vllm_rocm import EngineArgs
from vllm_rocm.config import EngineConfig
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.kernels import fused_attention
from vllm_rocm.kernels.cases import attention_case, relative_error
from vllm_rocm.kernels.fused_attention import prefill_attention
from vllm_rocm.loading.survey import survey
from vllm_rocm.ops import prefill_attention as operation
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.dispatch import Choices
from vllm_rocm.tuning.selector import Selector

LENS, NEW = [300, 1, 2, 17, 150, 64], [1, 1, 2, 17, 9, 33]


@pytest.fixture(autouse=True)
def flash():
    with flash_calls() as calls:
        yield calls


def case_of(lens=LENS, new=NEW, shape=(6, 3, 64, 16), dtype="float16", cache_dtype=None, **options):
    heads, kv_heads, size, block_size = shape
    blocks = sum(-(-length // block_size) for length in lens) + 3
    cache = nan_cache(blocks, kv_heads, block_size, size, cache_dtype or dtype)
    return attention_case(cache, heads, lens, new, dtype=getattr(torch, dtype), **options)


def check(case):
    kernels = [prefill_attention, *[DecodeAttention.reference] * bool(case.batch.num_decodes)]
    dtype = str(case.query.dtype).removeprefix("torch.")
    assert_close(case.run(*kernels), exact_attention(case), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cache_dtype", [None, *FP8_CACHES])
@pytest.mark.parametrize(
    "shape", [(4, 1, 128, 16), (6, 2, 64, 32), (2, 2, 80, 16), (7, 1, 8, 1), (2, 1, 256, 16)]
)
def test_chunks_after_decodes_take_one_call_and_read_no_nan(flash, shape, dtype, cache_dtype):
    check(case_of(shape=shape, dtype=dtype, cache_dtype=cache_dtype))
    assert flash.call_count == 1


def test_many_short_prompts_take_one_call_unless_a_long_one_would_pad_them(flash, monkeypatch):
    case = case_of([200] + [3] * 140, [200] + [2] * 140)
    check(case)
    assert flash.call_count == 1
    monkeypatch.setattr(fused_attention, "_MOST_PADDED_TOKENS", 1000)
    check(case)
    assert [len(call.args[3]) - 1 for call in flash.call_args_list[1:]] == [5, 136]


@pytest.mark.parametrize("shape", [(4, 1, 128, 16), (6, 2, 64, 32), (2, 2, 80, 16)])
def test_the_last_tokens_alone_see_their_whole_contexts(shape):
    check(case_of(shape=shape).of_last_tokens())


def test_the_hosts_lengths_may_be_too_long():
    case = case_of()
    sizes = [(new, length + 200) for new, length in case.batch.prompt_sizes]
    check(replace(case, batch=replace(case.batch, prompt_sizes=sizes)))


@pytest.mark.parametrize("cache_dtype", [None, FP8_CACHES[0]])
def test_contexts_beyond_the_room_go_in_turns_and_head_by_head(flash, monkeypatch, cache_dtype):
    monkeypatch.setattr(fused_attention, "_ROOM_BYTES", 0)  # which leaves 256 keys
    check(case_of([9, 250, 100, 40, 40, 40], [1, 20, 100, 2, 40, 7], cache_dtype=cache_dtype))
    gathered = [call.args[1].shape[:2] for call in flash.call_args_list]
    assert gathered == [(250, 1)] * 3 + [(100, 2), (100, 1), (80, 3), (40, 3)]


@pytest.mark.parametrize("cache_dtype", [None, *FP8_CACHES])
def test_a_token_of_nan_spoils_its_own_prompt_alone(cache_dtype):
    case = case_of([20, 20], [3, 3], cache_dtype=cache_dtype, blocks=[0, 1, 2, 3])
    case.cache[:, 2, :, 5] = case.cache[:, 3, :, 15]
    out = case.run(prefill_attention)
    assert out[3:].isnan().all()
    assert out[:3].isfinite().all()


def test_switching_triton_off_selects_it_and_keeps_the_logits(tiny, flash, monkeypatch):
    monkeypatch.setenv("VLLM_USE_TRITON_FLASH_ATTN", "0")
    logits = []
    for flag, name in (("", "fused"), ("0", "torch")):
        monkeypatch.setenv("VLLM_ROCM_FUSED_ATTN", flag)
        llm = start(tiny, dtype="float16", max_num_batched_tokens=48)
        assert worker_of(llm).choices.summary()["prefill_attention"] == name
        logits.append(record_logits(worker_of(llm)))
        flash.reset_mock()
        for _ in range(2):  # the second time, from cached prefixes
            tokens_of(llm, random_prompts(5, 70, 40), greedy(3, allowed_token_ids=[7]))
        assert flash.called == (name == "fused")
    assert relative_error(*map(torch.cat, logits)) < 5e-3


def test_the_first_start_times_it_eagerly_beside_triton(tiny, flash, monkeypatch):
    if DEVICE == "cpu":  # which would take minutes over the real lengths
        monkeypatch.setattr(operation, "_LONG_STEPS", [([16], [16]), ([40], [3])])
        monkeypatch.setattr(EngineConfig, "wants_graphs", True)
    args = EngineArgs(str(tiny), dtype="float16", block_size=32, num_gpu_blocks_override=128)
    needs = survey(config := resolve_config(args))
    prompts = [each for each in needs.operations if each.name == "prefill_attention"]
    selector = Selector(config, prompts, 128, 0)
    verdicts, *_ = map(selector.verdicts_at, selector.choose().by_site)
    assert {"fused", *["triton"] * (DEVICE != "cpu")} <= verdicts.keys()
    assert all(verdict.microseconds for verdict in verdicts.values())
    assert flash.call_count > 7 * len(operation._LONG_STEPS)
    assert any(call.args[5] == 1 for call in flash.call_args_list)  # as in a last layer


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [None, FP8_CACHES[0]])
def test_a_128k_context_waits_for_nothing_and_takes_little_more_than_two_tokens(flash, cache_dtype):
    def peak_bytes(length):
        options = {"shape": (8, 8, 128, 16), "cache_dtype": cache_dtype, "table_shape": (4, 8192)}
        case = case_of([length], [2], **options)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")
        try:
            out = case.run(prefill_attention)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        peak = torch.cuda.max_memory_allocated() - before
        assert_close(out, exact_attention(case), "float16")
        return peak

    assert peak_bytes(2**17) - peak_bytes(2) < 2**25
    assert flash.call_count > 2


def test_only_tritons_kernel_is_captured_in_graphs_with_prompts(tiny):
    """The others read the prompts' sizes on the host, which a capture forbids."""
    operations = survey(resolve_config(EngineArgs(str(tiny), dtype="float16"))).operations
    prompts = [each for each in operations if each.name == "prefill_attention"]

    def tokens(*names):
        chosen = dict(zip([Site(""), Site("", rows=(1, 512))], names, strict=False))
        return Choices(dict.fromkeys(chosen, prompts), chosen).tokens_in_prompt_graphs()

    assert tokens("triton") == tokens("triton", "triton/64x32x4x3") > 2**20
    assert tokens("fused", "triton") == 512
    assert tokens("fused") == tokens("torch") == tokens("triton", "fused") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("short", ["triton", None])
def test_where_it_wins_short_prompts_still_run_in_graphs_unless_it_is_pinned_for_all(
    tiny, flash, monkeypatch, tmp_path, short
):
    chosen = {"prefill_attention": "fused"}
    chosen |= {"prefill_attention rows 1-512": short} if short else {}
    (pin := tmp_path / "pin").write_text(json.dumps({"format_version": 1, "chosen": chosen}))
    monkeypatch.setenv("VLLM_ROCM_TUNING_FILE", str(pin))
    llm = start(tiny, dtype="float16", max_num_batched_tokens=1024)
    graphs = worker_of(llm).runner.graphs
    flash.reset_mock()
    graphs.prompt_replays = 0
    tokens_of(llm, random_prompts(40), greedy(2))
    assert (graphs.prompt_replays, flash.called) == ((1, False) if short else (0, True))
    tokens_of(llm, random_prompts(*range(70, 80)), greedy(2))
    assert flash.called
