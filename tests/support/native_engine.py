"""Engines on the native kernels. Their fixtures are in tests/native/conftest.py."""

from tests.support.engines import (
    random_prompts,
    start,
)
from vllm_rocm.kernels.native import paged_attention

ATTENTION, GEMM = "VLLM_USE_ROCM_CUSTOM_PAGED_ATTN", "VLLM_USE_ROCM_SKINNY_GEMM"
PROMPTS = random_prompts(40, 9)


def half(model, **options):
    return start(model, dtype="float16", **options)


def spoil_attention(monkeypatch, when=lambda cache, batch: True):
    def wrong(query, cache, batch, params, out, *, library, right=paged_attention.decode_attention):
        right(query, cache, batch, params, out, library=library)
        if when(cache, batch):
            out[0, 0, 5] += 1

    monkeypatch.setattr(paged_attention, "decode_attention", wrong)
