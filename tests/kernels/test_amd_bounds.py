"""What the compiler makes of each kernel leaves an AMD card room to reach its bandwidth."""

import math

import pytest

from benchmarks.counts.native_kernels import count_native
from tests.support.counts import TRITON_BUILDS, amd_library, triton_counts
from vllm_rocm.platforms.rocm import CARDS

pytestmark = pytest.mark.targets
# Of the budget: for GEMMs, for states and attention from head size 128 on, and for smaller heads.
MOST = {
    "gfx90a": (math.inf,) * 3,
    "gfx942": (0.40, 0.60, 0.90),
    "gfx950": (0.60, 0.85, math.inf),
}
MOST_ON_RADEONS = (0.50,) * 3
MOST_FOR_PACKED = {"gfx90a": math.inf, "gfx942": 0.65, "gfx950": 0.90}
# Triton's GEMMs miss that for some of these models, and must get no worse. They only serve the
# steps that are too large for the native ones.
PACKED_MISSES = {
    ("gfx942", "int4-experts"): 0.70,
    ("gfx942", "mxfp4-experts"): 0.95,
    ("gfx950", "int4-experts"): 1.05,
    ("gfx950", "mxfp4-experts"): 1.00,
}
# Triton's decoding of an FP8 cache misses that at these head sizes, and must get no worse.
MISSES_ON_RADEONS = {96: 0.60, 256: 0.55}
# So does that of FP8 latents and entries on RDNA 3, where four waves repeat each softmax.
LATENT_MISSES = {"gfx1100": 0.65}
COMPRESSED_MISSES = {"deepseek-v4": 0.50, "deepseek-v4-fp8-cache": 0.65}
# Their loops read neither weights nor the cache. Any other loop must be counted.
STREAM_ACTIVATIONS = {
    *("all_reduce", "merge_parts", "_merge_parts", "_sample", "_group_pairs", "_top_k"),
    "_compress",  # it reads the last few tokens' activations, once for each entry
    "_attention_residual",
}


def faults_of(count):
    is_cdna = CARDS[count.arch].wave_width == 64
    if count.spills:
        yield "spills"
    if count.kind == "other":
        if count.matrix_instructions or (count.streams and count.kernel not in STREAM_ACTIVATIONS):
            yield "benchmarks/counts does not know what it streams"
        return
    if count.share == 0:
        yield "its loop was not found"
    if is_cdna and count.waves < 2:
        yield "under two waves"
    gemm, large_heads, small_heads = MOST[count.arch] if is_cdna else MOST_ON_RADEONS
    has_small_heads = count.head_size is not None and count.head_size < 128
    most = gemm if count.kind == "gemm" else small_heads if has_small_heads else large_heads
    if not is_cdna and count.kernel == "_decode_attention" and count.variant.endswith("int8"):
        most = MISSES_ON_RADEONS.get(count.head_size, most)
    if count.kernel == "_latent_decode" and count.variant.endswith("int8"):
        most = LATENT_MISSES.get(count.arch, most)
    if count.kernel == "_compressed_attention" and not is_cdna:
        most = max(COMPRESSED_MISSES[model] for model in count.models)
    if count.kind == "packed":
        misses = (PACKED_MISSES.get((count.arch, model), 0) for model in count.models)
        most = max([MOST_FOR_PACKED.get(count.arch, gemm), *misses])
    if count.share is not None and count.share > most:
        yield f"over {most:.0%}"


def assert_within_bounds(counts):
    faults = [f"{count}: {fault}" for count in counts for fault in faults_of(count)]
    assert not faults, "\n".join(faults)
    assert any(count.share for count in counts)


@pytest.mark.xdist_group("amd_build")
@pytest.mark.parametrize("arch", CARDS)
def test_native_kernels_are_within_the_bounds(arch):
    counts = list(count_native(amd_library(), arch))
    assert_within_bounds(counts)
    assert [str(count) for count in counts if count.kind != "other" and not count.share] == []


@pytest.mark.parametrize(("arch", "triton"), TRITON_BUILDS)
def test_default_triton_launches_are_within_the_bounds(arch, triton):
    assert_within_bounds([count for count in triton_counts(arch, triton) if count.default])
