"""On AMD, Triton has one binary for tensors under 2 GiB, and another for larger ones."""

import pytest
import torch
from triton.backends.amd.compiler import HIPBackend
from triton.runtime.jit import KernelInterface

from tests.support.engines import DEVICE
from tests.support.kernels import operation_named
from vllm_rocm import envs
from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.latents import LatentShape
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.delta_chunks import DeltaChunks
from vllm_rocm.ops.delta_keep import DeltaKeep
from vllm_rocm.ops.delta_step import DeltaStep
from vllm_rocm.ops.dispatch import bind
from vllm_rocm.ops.latent_cache import LatentCache
from vllm_rocm.ops.latent_decode import LatentDecode
from vllm_rocm.ops.latent_prefill import LatentPrefill
from vllm_rocm.platforms import cpu, rocm

# The slot tables hold the last two.
SIZED_AFTER_THE_CHECK = {"cache_ptr", "cells_ptr", "table_ptr", "settings_ptr"}
RECURRENT = {
    kind.NAME: kind("float16", DeltaShape(1, 2, 16, 16, 4, drafts=1))
    for kind in (DeltaStep, DeltaChunks, DeltaKeep)
}
LATENT = {
    kind.NAME: kind(
        "float16", 2, CacheNeed(1, 24, "float16", 16), shape=LatentShape(2, 32, 16, 16, 16), **more
    )
    for kind, more in (
        (LatentCache, {"interleaved": True}),
        (LatentDecode, {}),
        (LatentPrefill, {}),
    )
}


@pytest.mark.parametrize(
    "operation",
    [
        *("rope_and_cache", "prefill_attention", "decode_attention", "shared_prefix", "sample"),
        *RECURRENT,
        *LATENT,
    ],
)
def test_the_check_runs_the_binary_that_serves_a_large_cache(operation, monkeypatch):
    pointers = []

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            named = dict(zip(kernel.arg_names, arguments, strict=False))
            pointers.extend(named[name] for name in SIZED_AFTER_THE_CHECK & set(named))

        return launch

    site, card = Site(operation), rocm.CARDS["gfx942"] if DEVICE == "cuda" else cpu.describe(True)
    use = (RECURRENT | LATENT).get(operation) or operation_named(operation, "float16", 2, 1, 64)
    kernel = bind(use, site, "triton", Setup(card, envs.read()))
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    use.probe(site, Inputs(card, "float16", 128)).outputs(kernel)
    layer_of_a_large_cache = torch.empty(32, 2**27, device="meta")[0]
    checked = {HIPBackend.get_tensor_specialization(each, align=True) for each in pointers}
    assert checked == {HIPBackend.get_tensor_specialization(layer_of_a_large_cache, align=True)}
