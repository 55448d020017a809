"""The GEMM that applies a gated MLP's activation, with pointers and with descriptors."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import greedy, random_prompts, record_logits, start, tokens_of, worker_of
from tests.support.kernels import DEVICE, DTYPES, assert_close, randn
from tests.support.tiny_models import write_model
from vllm_rocm import envs
from vllm_rocm.kernels.arguments import GELU, SILU
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.gemm_tiles import GemmTiles
from vllm_rocm.kernels.triton import gemm
from vllm_rocm.ops import gated_linear
from vllm_rocm.ops.gated import activated
from vllm_rocm.platforms.detect import detect_device

TILES = GemmTiles(64, 64, 64, 4, 2)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("tiles", "tokens", "gate"),
    [
        (TILES, 70, GELU),
        (replace(TILES, splits=2), 17, SILU),
        (replace(TILES, resident=3), 17, GELU),
        (replace(TILES, resident=3), 1100, SILU),  # more than one band of tiles
    ],
)
def test_it_takes_ragged_edges_and_padded_rows(dtype, tiles, tokens, gate):
    if tiles.resident and DEVICE != "cpu" and not detect_device(envs.read()).copies_tiles:
        pytest.skip("this card has no engine that copies tiles")
    x, weight = randn(tokens, 200, dtype=dtype), randn(80, 264, dtype=dtype, seed=1) / 16
    out = gemm.gated_linear(x, weight[:, :200], gate=gate, tiles=tiles)
    assert_close(out, activated(gate, x.double() @ weight[:, :200].double().T, None), dtype)


@pytest.mark.parametrize("bias", [False, True])
def test_a_model_uses_it_at_its_sizes_unless_it_has_biases(tmp_path, monkeypatch, bias):
    sizes = {"hidden_size": 48, "intermediate_size": 32}
    monkeypatch.setattr(gated_linear, "_MANY_ROWS", (100, 128))  # which the interpreter can afford
    model, seen, logits = write_model(tmp_path, "llama", mlp_bias=bias, **sizes), [], []
    real = gemm.gated_linear
    monkeypatch.setattr(
        gemm, "gated_linear", lambda x, *a, **k: seen.append(len(x)) or real(x, *a, **k)
    )
    for flag in "01":
        monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", flag)
        llm = start(model, dtype="float16", enforce_eager=True, max_num_batched_tokens=128)
        logits.append(record_logits(worker_of(llm)))
        seen.clear()
        for prompt in random_prompts(16, 17, 65, 100):
            tokens_of(llm, [prompt], greedy(1))
        assert set(seen) == ({17, 100} if flag == "1" and not bias else set())
    assert relative_error(*map(torch.cat, logits)) < 5e-3
