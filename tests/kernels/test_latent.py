"""The kernels of latent attention against their references. Models hold those to transformers."""

from functools import partial

import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, FP8_CACHES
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
from vllm_rocm.platforms.rocm import CARDS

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


def assert_passes_its_probe(kind, shape, dtype, cache_dtype=None, card=None):
    need = CacheNeed(1, (shape.rank + shape.rope_size) // 2, cache_dtype or dtype, 16)
    operation = KINDS[kind][0](dtype, shape.heads, need, shape=shape, **KINDS[kind][1])
    setup, site = Setup(detect_device(env := envs.read()), env), Site(operation.name, rows=(1, 16))
    probe = operation.probe(site, Inputs(setup.device, dtype, 300, 2 * need.block_bytes))
    kernel = bind(operation, site, "triton", setup)
    if card:
        kernel = partial(kernel, tiles=operation.launch_shapes(site, card, search=False)[0])
    found = probe.outputs(kernel)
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


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU compiles only its own branches")
@pytest.mark.parametrize(
    ("arch", "kind", "heads", "cache_dtype"),
    [
        ("gfx942", "sparse decode", 18, "float8_e4m3fnuz"),
        ("gfx942", "sparse decode", 18, None),
        ("gfx942", "prefill", 2, None),
        ("gfx1100", "sparse decode", 3, "float8_e4m3fn"),
        ("gfx1100", "sparse decode", 34, None),
        ("gfx1100", "prefill", 2, None),
    ],
)
def test_and_in_the_launch_shapes_of_amd_cards(arch, kind, heads, cache_dtype):
    """Decoding has a run of dimensions and a bit, and with 34 more heads than a program."""
    shape = ODD if kind == "prefill" else LatentShape(heads, 160, 40, 8, 24)
    assert_passes_its_probe(kind, shape, "float16", cache_dtype, CARDS[arch])
