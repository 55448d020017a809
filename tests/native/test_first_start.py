"""The first-start check catches a wrong kernel, and blames no other."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.engines import (
    choices_of,
    greedy,
    tokens_of,
    worker_of,
)
from tests.support.kernels import operation_named
from tests.support.native import compile_emulated, load_copy
from tests.support.native_engine import ATTENTION, GEMM, PROMPTS, half, spoil_attention
from vllm_rocm.kernels.native import builder, paged_attention, skinny_gemm
from vllm_rocm.ops.common.probe import Inputs, Probe
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.platforms import cpu, rocm
from vllm_rocm.tuning import trial
from vllm_rocm.tuning.selector import KernelError
from vllm_rocm.tuning.trial import judge

pytestmark = pytest.mark.usefixtures("native_device")


def test_a_wrong_kernel_is_caught_at_first_start_and_the_tokens_are_right(
    model, verdicts, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setenv(ATTENTION, "0")
        expected = tokens_of(half(model), PROMPTS, greedy())
    spoil_attention(monkeypatch)
    llm = half(model)
    assert "The native kernel for decode_attention rows 17- is dropped as wrong" in caplog.text
    assert "native" not in worker_of(llm).choices.summary()["decode_attention"]
    assert tokens_of(llm, PROMPTS, greedy()) == expected
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "1")
    with pytest.raises(KernelError, match="dropped as wrong"):
        half(model)


def test_a_kernel_that_is_wrong_only_in_the_last_block_is_caught(model, verdicts, monkeypatch):
    spoil_attention(monkeypatch, lambda cache, batch: int(batch.block_table.max()) >= 3000)
    assert (
        "native"
        not in choices_of(half(model, num_gpu_blocks_override=3000)).summary()["decode_attention"]
    )


def test_one_wrong_number_of_a_gemm_is_caught(model, verdicts, monkeypatch):
    def wrong(x, weight, bias, *, library, entry_point):
        out = torch.nn.functional.linear(x, weight, bias)
        out[-1, -1] += 0.1
        return out

    monkeypatch.setattr(skinny_gemm, "linear", wrong)
    monkeypatch.setenv(GEMM, "1")
    assert choices_of(half(model)).summary()["linear"] == "torch"


def test_a_wrong_vendor_gemm_is_not_blamed_on_the_native_ones(model, verdicts, monkeypatch, caplog):
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: linear(*arguments) * 1.05)
    monkeypatch.delenv(GEMM)
    chosen = choices_of(half(model)).by_site
    assert all(name.startswith("native") for site, name in chosen.items() if site.weight)
    assert "The torch kernel for linear" in caplog.text


@pytest.mark.parametrize(
    "loop", ["start < stop; start += stride", "start < merge.count; start += shares * kAhead"]
)
@pytest.mark.slow
def test_the_check_repeats_every_loop_even_on_the_largest_card(loop, tmp_path):
    source = shutil.copytree(builder.SOURCES, tmp_path / "csrc") / "rocm/paged_attention.cu"
    assert loop in source.read_text()
    source.write_text(source.read_text().replace(loop, loop.split(";")[0] + "; start = 1 << 30"))
    kernel = partial(
        paged_attention.decode_attention,
        library=load_copy(compile_emulated("gfx942", source.parents[1], only=[source.stem])),
    )
    card = replace(rocm.CARDS["gfx942"], platform="cpu")
    use = operation_named("decode_attention", "float16", 1, 1, 64)
    probe = use.probe(Site("decode_attention"), Inputs(card, "float16", 128))
    expected = probe.outputs(DecodeAttention.reference)
    assert judge([kernel], [probe], [expected], card, 0, nullcontext, nullcontext).status == "wrong"


def test_a_kernel_that_cannot_be_timed_still_runs(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(trial, "microseconds", refuse)
    probe = Probe(lambda kernel: [torch.ones(1, 1)], lambda kernel: ([], 0), 0.0)
    verdict = judge(
        [None], [probe], [probe.outputs(None)], cpu.describe(False), 5, nullcontext, nullcontext
    )
    assert (verdict.status, verdict.microseconds) == ("ok", None)


def test_a_kernel_that_raises_is_dropped_and_tried_again_next_time(model, verdicts, monkeypatch):
    monkeypatch.setenv(ATTENTION, "1")
    with monkeypatch.context() as patch:
        patch.setattr(paged_attention, "decode_attention", lambda *_, library: 1 / 0)
        assert choices_of(half(model)).summary()["decode_attention"] == "torch"
    assert choices_of(half(model)).summary()["decode_attention"] == "native"
