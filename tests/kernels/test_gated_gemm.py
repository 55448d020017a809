"""The GEMM that applies a gated MLP's activation."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import greedy, random_prompts, record_logits, start, tokens_of, worker_of
from tests.support.kernels import DTYPES, assert_close, randn
from tests.support.tiny_models import write_model
from vllm_rocm import envs
from vllm_rocm.kernels.arguments import GELU, SILU
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton import gemm
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.gated import activated
from vllm_rocm.ops.gated_linear import GatedLinear
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.platforms.rocm import CARDS

TILES, PLAIN = GemmTiles(64, 64, 64, 4, 2), Plain("float16")


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("tiles", "tokens", "gate"),
    [(TILES, 70, GELU), (replace(TILES, splits=2), 17, SILU)],
)
def test_it_takes_ragged_edges_and_padded_rows(dtype, tiles, tokens, gate):
    x, weight = randn(tokens, 200, dtype=dtype), randn(80, 264, dtype=dtype, seed=1) / 16
    out = gemm.gated_linear(x, weight[:, :200], gate=gate, tiles=tiles)
    assert_close(out, activated(gate, x.double() @ weight[:, :200].double().T, None), dtype)


@pytest.mark.parametrize("bias", [False, True])
def test_a_model_uses_it_at_its_sizes_unless_it_has_biases(tmp_path, monkeypatch, bias):
    sizes = {"hidden_size": 48, "intermediate_size": 32}
    model, seen, logits = write_model(tmp_path, "llama", mlp_bias=bias, **sizes), [], []
    real = gemm.gated_linear
    monkeypatch.setattr(
        gemm, "gated_linear", lambda x, *a, **k: seen.append(len(x)) or real(x, *a, **k)
    )
    for flag in "01":
        monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", flag)
        llm = start(model, dtype="float16", enforce_eager=True)
        logits.append(record_logits(worker_of(llm)))
        seen.clear()
        for prompt in random_prompts(16, 17, 64, 65):
            tokens_of(llm, [prompt], greedy(1))
        assert set(seen) == ({17, 64} if flag == "1" and not bias else set())
    assert relative_error(*map(torch.cat, logits)) < 5e-3


def test_large_steps_default_to_the_vendors_gemm(monkeypatch):
    def defaults():
        operation = GatedLinear("float16", PlainLinear("float16", (28672, 4096), PLAIN), SILU)
        sites = operation.sites(Setup(CARDS["gfx942"], envs.read()))
        return {site.rows: site.default for site in sites}

    for flag in ("", "1"):
        monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", flag)
        assert defaults() == {(17, 32): "triton", (33, 64): "triton", (1025, 0): "apart"}
    monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", "0")
    assert defaults() == {}
