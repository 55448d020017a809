"""Packed checkpoints on the default GPU path."""

import math

import pytest
import torch

from tests.support.engines import (
    greedy,
    load_oracle,
    random_prompts,
    record_logits,
    start,
    tokens_of,
    worker_of,
)
from tests.support.kernels import assert_close, fp8_config, randn
from tests.support.packed_models import FORMATS, write_gpt_oss, write_packed
from vllm_rocm.kernels.encodings.fp8 import Fp8
from vllm_rocm.kernels.encodings.packed import Grouped
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton.gemm import linear
from vllm_rocm.ops.common.gemm import Gemm
from vllm_rocm.tuning import selector

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("awq", torch.float16),
        ("gptq-desc-act", torch.float16),
        ("compressed-4-asymmetric", torch.bfloat16),
        ("compressed-int8", torch.bfloat16),
        ("modelopt-nvfp4", torch.bfloat16),
        ("mxfp8", torch.bfloat16),
        ("gpt-oss", torch.bfloat16),
    ],
)
def test_logits_are_within_twice_the_error_of_transformers_in_that_type(
    name, dtype, tmp_path, record_property, monkeypatch
):
    """A token takes every expert: a choice that rounding tips would hide all else."""
    monkeypatch.setattr(selector, "CLEARLY_FASTER", math.inf)  # so that each default runs
    if name == "gpt-oss":
        narrow, wide = write_gpt_oss(tmp_path, num_experts_per_tok=4)
    else:
        sizes = {"mlp_only_layers": [0], "num_experts_per_tok": 4}
        narrow, wide = write_packed(tmp_path, *FORMATS[name], "qwen3_moe", **sizes)
    exact, rounded = (load_oracle(wide, each).cuda() for each in (torch.float32, dtype))
    llm = start(narrow, dtype=str(dtype).removeprefix("torch."), max_num_batched_tokens=200)
    worker, steps = worker_of(llm), record_logits(worker_of(llm))
    assert {each.name for each in worker.choices.on_references()} <= {"linear"}
    assert "native" in worker.choices.summary()["packed_experts"]
    for prompts in (random_prompts(20), random_prompts(90, 60, 33)):
        steps.clear()
        replays = worker.runner.graphs.replays
        outputs = tokens_of(llm, prompts, greedy(16))
        assert worker.runner.graphs.replays - replays == 15
        for row, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
            ids = torch.tensor([prompt + output[:-1]], device="cuda")
            with torch.no_grad():
                truth, theirs = (m(ids).logits[0, -16:].float().cpu() for m in (exact, rounded))
            ours = torch.stack([step[row] for step in steps])
            ratio = float((ours - truth).norm() / (theirs - truth).norm())
            record_property("error ratio", round(ratio, 3))
            assert ratio < 2


@pytest.mark.parametrize("kind", ["int4", "fp4", "fp8"])
def test_a_long_product_of_widened_weights_is_the_same_every_time(kind):
    """Without `finished`, Hopper's matrix cores now and then read weights that are overwritten."""
    encoding = (
        Fp8("float16", fp8_config(activations=False))
        if kind == "fp8"
        else Grouped("float16", kind, 128 if kind == "int4" else 32)
    )
    x = randn(1040, 14336, dtype="float16")
    weight, tiles = encoding.for_probes((4096, 14336), x.device), GemmTiles(128, 64, 128, 4, 3)
    first = linear(x, weight, None, tiles=tiles)
    assert_close(first, Gemm.reference(x, weight, None), "float16")
    assert all(torch.equal(linear(x, weight, None, tiles=tiles), first) for _ in range(200))
