"""The native launches fill an MI300X, also with the shards of a 70B model on 8 ranks."""

import ctypes
from functools import partial

import pytest
import torch

from tests.support.kernels import nan_cache
from tests.support.native import emulated_code, load_copy
from vllm_rocm.kernels.arguments import FoldedNorm
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.decode_split import parts_to_fill
from vllm_rocm.kernels.encodings.fp8 import FNUZ, Scaled
from vllm_rocm.kernels.native.paged_attention import decode_attention
from vllm_rocm.kernels.native.skinny_folded import folded_linear
from vllm_rocm.kernels.native.skinny_fp8 import fp8_linear
from vllm_rocm.kernels.native.skinny_gemm import linear
from vllm_rocm.platforms.rocm import CARDS

CARD = CARDS["gfx942"]
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
SHARDS_OF_70B = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]


@pytest.fixture(scope="module")
def launched():
    """Gives the workgroups and the waves of a call's first launch, which is not run."""
    library = load_copy(emulated_code(CARD.arch))
    noted = (ctypes.c_int32 * 4).in_dll(library._library, "noted")

    def first_launch(call):
        noted[:] = 1, 0, 0, 0
        call(library=library)
        return noted[2], noted[2] * noted[3] // CARD.wave_width

    return first_launch


@pytest.mark.parametrize(("n", "k"), LLAMA_8B + SHARDS_OF_70B)
def test_every_gemm_has_waves_for_most_of_the_simds_and_units(launched, n, k):
    x, weight = (torch.empty(rows, k, dtype=torch.bfloat16) for rows in (16, n))
    fp8 = Scaled(torch.empty(n, k, dtype=FNUZ), torch.empty(n, 1), dtype=x.dtype)
    norm = FoldedNorm(x[0], 1e-5, None, x[1])
    for call in [
        *(partial(linear, x[:t], weight, None, entry_point="skinny_stream") for t in (1, 2, 4)),
        partial(linear, x, weight, None, entry_point="skinny_matrix"),
        partial(fp8_linear, x[:1], fp8, None, entry_point="skinny_fp8_stream"),
        partial(fp8_linear, x, fp8, None, entry_point="skinny_fp8_matrix"),
        *(partial(folded_linear, x[:1], w, None, norm, False) for w in (weight, fp8)),
    ]:
        workgroups, waves = launched(call)
        assert workgroups > CARD.compute_units / 2, call.keywords
        assert waves > 0.8 * 4 * CARD.compute_units, call.keywords


@pytest.mark.parametrize(("kv_heads", "lens"), [(8, [4096]), (1, [16384]), (1, [1024] * 32)])
def test_attention_has_four_waves_on_most_of_the_units(launched, kv_heads, lens):
    cache = nan_cache(sum(lens) // 16, kv_heads, 16, 128, "bfloat16", "cpu")
    case = attention_case(cache, 8, lens, target_parts=parts_to_fill(CARD, kv_heads))
    workgroups, waves = launched(
        lambda library: case.run(partial(decode_attention, library=library))
    )
    busy = kv_heads * int(case.batch.parts[:, 3].count_nonzero())
    assert workgroups >= busy > 0.8 * CARD.compute_units
    assert waves == 4 * workgroups
