"""Every Triton launch that the engine would make on an AMD card compiles for it."""

import re

import pytest

from benchmarks.counts.launches import MODELS
from tests.support.counts import TRITON_BUILDS, triton_counts, two_way_counts
from vllm_rocm.platforms.rocm import CARDS

pytestmark = pytest.mark.targets
GEMMS = {"_gemm", "_experts_gemm"}
EVERY_MODELS = {"_merge_parts", "_rms_norm", "_sample"}
ATTENTION = {"_rope_and_cache", "_prefill_attention", "_decode_attention"}
LATENT = {"_latent_cache", "_latent_decode", "_gather_latents", "_latent_prefill"}
LATENT_MODELS = ("deepseek-v3.2", "glm-4.7-flash", "kimi-linear", "kimi-k3-drafts")
COMPRESSED = {"_turn_heads", "_keep_inputs", "_compress", "_compressed_attention", "_index_scores"}
COMPRESSED |= {"_renew_streams", "_hyper_gates", "_router_tiles", "_top_k"}
EXPERTS = {"_route", "_group_pairs", "_experts_gemm", "_weighted_sum"}
RECURRENT = {"_delta_step", "_delta_convolve", "_delta_solve", "_delta_scan", "_delta_norm"}
OF_ONE_MODEL = {
    "qwen3.5": {"_sigmoid_gate"},
    "qwen3.5-drafts": {"_delta_keep", "_sigmoid_gate"},
    "kimi-k3-drafts": {"_delta_keep", "_sigmoid_gate", "_attention_residual"},
    "deepseek-v3.2": {"_index_cache", "_index_scores", "_top_k"},
    "minimax-experts": {"_joint_norm", "_router_rows", "_router_tiles"},
    "minimax-m3": {"_block_scores", "_top_k", "_chosen_runs"},
}


def multiplies_fp8(count):
    return any(re.search("fp8_fp8|f8f6f4", name) for name in count.matrix_instructions)


@pytest.mark.parametrize(("arch", "triton"), TRITON_BUILDS)
def test_every_kernel_compiles_within_the_lds_and_uses_matrix_instructions(arch, triton):
    card, counts = CARDS[arch], triton_counts(arch, triton)
    for model in MODELS:
        is_v4 = model.startswith("deepseek-v4")
        has_experts = is_v4 or "experts" in model or model in ("gpt-oss", *LATENT_MODELS)
        expected = EVERY_MODELS | (EXPERTS if has_experts else {"_activate"})
        expected |= set() if model == "float32" else {"_gemm"}
        expected |= COMPRESSED if is_v4 else LATENT if model in LATENT_MODELS else ATTENTION
        shares = not is_v4 and model not in (
            "odd-sizes",
            "wide-heads",
            "minimax-m3",
            *LATENT_MODELS,
        )
        expected |= {"_shared_prefix"} if shares else set()
        expected |= RECURRENT if model.startswith(("qwen3.5", "kimi")) else set()
        expected |= OF_ONE_MODEL.get(model, set())
        launched = [count for count in counts if model in count.models]
        assert {count.kernel for count in launched} >= expected
        narrow = {count.kernel for count in launched if multiplies_fp8(count)}
        assert narrow == (
            expected & GEMMS if model.startswith("fp8") and card.fp8_format else set()
        )
    for count in counts:
        assert count.lds <= card.lds_bytes, count
        assert count.threads <= 1024, count
        if count.kind not in ("other", "state") and count.models != ["float32"]:
            families = {name.split("_")[1] for name in count.matrix_instructions}
            assert families == {card.matrix_instructions}, count
        if count.kernel in GEMMS:
            assert multiplies_fp8(count) == ("float8" in count.variant), count
            assert count.spills == 0, count


@pytest.mark.parametrize(("arch", "triton"), TRITON_BUILDS)
def test_fp8_and_fp4_are_widened_in_hardware_and_amds_options_reach_the_code(arch, triton):
    counts = triton_counts(arch, triton)
    for count in counts:
        if count.kind != "other" and count.models == ["widened-experts"] and count.share:
            converts = any(re.match(r"v_cvt_\w*pk_f32_fp8", name) for name in count.instructions)
            assert converts == (arch in ("gfx942", "gfx950")), count
        if count.kind == "packed" and count.models == ["mxfp4-experts"]:
            assert ("v_cvt_scalef32_pk_bf16_fp4" in count.instructions) == (arch == "gfx950"), count
        if re.search(r"m16\w* (bfloat16|float16|int8)", count.variant):
            assert all("_16x16x" in name for name in count.matrix_instructions), count
        if count.kind in ("gemm", "packed") and arch != "gfx90a":  # for which Triton drops the hint
            assert count.non_temporal == ("s1 " in count.variant), count
    rivals = [count for count in counts if count.kind == "gemm" and "s1 " in count.variant]
    assert bool(rivals) == (CARDS[arch].wave_width == 64 and triton == "image")


@pytest.mark.parametrize(("arch", "triton"), TRITON_BUILDS)
def test_two_way_prompt_attention_fits_the_lds_and_spills_next_to_nothing(arch, triton):
    counts = two_way_counts(arch, triton)
    assert len(counts) == 4
    for count in counts:
        assert count.lds <= CARDS[arch].lds_bytes, count
        assert count.matrix_instructions, count
        assert count.spills <= 16, count  # its tiles are those of text, some of which just fit
