"""The machine code has each target's own instructions, and the all-reduce's ordering."""

import re

import pytest

from benchmarks.counts.native_kernels import kernels_of
from tests.support.counts import amd_library
from vllm_rocm.platforms.rocm import CARDS

pytestmark = [pytest.mark.targets, pytest.mark.xdist_group("amd_build")]

WITH_FP8 = {arch for arch, card in CARDS.items() if card.fp8_format}
RDNA = {arch for arch, card in CARDS.items() if card.wave_width == 32}
# Kernels, an instruction, and the only targets on which they have it.
OWN = [
    ("skinny_(stream|folded|fp8_stream)I", r"v_\w+_dpp", set(CARDS)),
    ("skinny_(stream|folded|fp8_stream)I", "v_permlanex16", RDNA),
    ("skinny_(stream|folded|fp8_stream)I", "ds_bpermute", set(CARDS) - RDNA),
    ("skinny_streamI4Half", r"dot2(c|acc)?_f32_f16", set(CARDS) - {"gfx90a"}),
    ("skinny_streamI8BFloat16", r"dot2(c|acc)?_f32_bf16", (RDNA - {"gfx1030"}) | {"gfx950"}),
    ("(fp8_streamI|foldedI.*16h|paged_attentionI.*16h)", "v_cvt_pk_f32_fp8", WITH_FP8),
    ("skinny_wideningI", r"v_cvt_(pk_f32|scalef32_pk_b?f16)_fp8", WITH_FP8),
    ("latent_attentionI.*16h", r"v_cvt_(pk_f32|scalef32_pk_b?f16)_fp8", WITH_FP8),
    ("(skinny_matrix|_attention)I", r"v_mfma_f32_16x16x32_b?f16", {"gfx950"}),
    ("(skinny_stream|paged_attention)I8BFloat16", "v_cvt_pk_bf16_f32", {"gfx950"}),
    ("packed_(stream|matrix|widen)I.*4Code2E", "v_cvt_scalef32_pk_f32_fp4", {"gfx950"}),
    ("packed_streamI", "v_mfma_f32", set(CARDS) - RDNA),
    ("packed_streamI.*4Half", r"dot2(c|acc)?_f32_f16", set(CARDS) - {"gfx90a"}),
    ("paged_attentionI", "ds_bpermute", set(CARDS) - RDNA),
]

# By LLVM's memory model: the wait for a wave's stores, and then a write-back, a store, a load and
# an invalidation that reach other GPUs. Before gfx12, RDNA needs only the last two.
STEPS = ("done", "release", "signal", "poll", "acquire")
_DONE = r"s_waitcnt vmcnt\(0\) expcnt\(0\)"
_CDNA3 = (
    *(_DONE, "buffer_wbl2 sc0 sc1"),
    *(r"_store_dword .* sc0 sc1", r"_load_dword .* sc0 sc1", "buffer_inv sc0 sc1"),
)
_RDNA = ("s_waitcnt_vscnt null, 0x0", None, "flat_store", r"_load_\w+ .* glc", "buffer_gl1_inv")
_RDNA4 = ("global_wb", "_store_b32", "_load_b32", "global_inv")
SYSTEM_SCOPE = {
    "gfx90a": (_DONE, "buffer_wbl2", "flat_store", r"_load_dword .* glc", "buffer_invl2"),
    **dict.fromkeys(["gfx942", "gfx950"], _CDNA3),
    **dict.fromkeys(["gfx1030", "gfx1100", "gfx1151"], _RDNA),
    "gfx1201": ("s_wait_storecnt", *(rf"{name}.* scope:SCOPE_SYS" for name in _RDNA4)),
}


@pytest.fixture(scope="module", params=CARDS)
def target(request):
    return request.param, kernels_of(amd_library(), request.param)


def test_each_target_has_its_own_instructions_and_no_others(target):
    arch, kernels = target
    for names, instruction, archs in OWN:
        listings = [code.listing for name, code in kernels.items() if re.search(names, name)]
        found = {bool(re.search(instruction, listing)) for listing in listings}
        assert found == {arch in archs}, (names, instruction)


def test_the_all_reduce_releases_polls_cheaply_and_then_acquires_once(target):
    arch, kernels = target
    steps = dict(zip(STEPS, SYSTEM_SCOPE[arch], strict=True), barrier="s_barrier")
    any_step = "|".join(f"(?P<{name}>{text})" for name, text in steps.items() if text)
    release = f"{'release ' if steps['release'] else ''}(done )+"
    time_out = f"{release}(signal )?"
    meeting = f"done (barrier )+{release}signal (poll )+{time_out}(done )*acquire (done )+barrier"
    listings = [code.listing for name, code in kernels.items() if "all_reduceI" in name]
    assert listings
    for listing in listings:
        order = " ".join(step.lastgroup for step in re.finditer(any_step, listing))
        assert len(re.findall(meeting, order)) == order.count("acquire") == 3, order
