"""The kernels of latent attention against their references. Models hold those to transformers."""

import pytest
import torch

from tests.support.kernels import DTYPES, FP8_CACHES
from vllm_rocm import envs
from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.cases import relative_error
from vllm_rocm.kernels.latents import LatentShape
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.dispatch import bind
from vllm_rocm.ops.latent_cache import LatentCache
from vllm_rocm.ops.latent_decode import LatentDecode
from vllm_rocm.ops.latent_prefill import LatentPrefill
from vllm_rocm.platforms.detect import detect_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ODD = LatentShape(2, 48, 40, 8, 24)
SHAPES = [
    pytest.param(ODD, id="odd"),
    pytest.param(LatentShape(16, 512, 128, 64, 128), id="R1 on 8 ranks", marks=pytest.mark.gpu),
    pytest.param(LatentShape(20, 512, 192, 64, 256), id="GLM-4.7-Flash", marks=pytest.mark.gpu),
]
KINDS = {
    "cache": (LatentCache, {"interleaved": True}),
    "cache in halves": (LatentCache, {"interleaved": False}),
    "decode": (LatentDecode, {}),
    "sparse decode": (LatentDecode, {"top_k": 40}),
    "prefill": (LatentPrefill, {}),
}


def assert_passes_its_probe(kind, shape, dtype, cache_dtype=None):
    need = CacheNeed(1, (shape.rank + shape.rope_size) // 2, cache_dtype or dtype, 16)
    operation = KINDS[kind][0](dtype, shape.heads, need, shape=shape, **KINDS[kind][1])
    setup, site = Setup(detect_device(env := envs.read()), env), Site(operation.name, rows=(1, 16))
    probe = operation.probe(site, Inputs(setup.device, dtype, 300, 2 * need.block_bytes))
    found = probe.outputs(bind(operation, site, "triton", setup))
    errors = list(map(relative_error, found, probe.outputs(operation.reference)))
    assert (torch.tensor(errors) <= torch.tensor(probe.tolerance)).all(), errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kernel_passes_its_probe(kind, shape, dtype):
    assert_passes_its_probe(kind, shape, dtype)


@pytest.mark.parametrize("cache_dtype", FP8_CACHES)
@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize("kind", ["cache", "sparse decode", "prefill"])
def test_and_with_an_fp8_cache(kind, shape, cache_dtype):
    assert_passes_its_probe(kind, shape, "float16", cache_dtype)
