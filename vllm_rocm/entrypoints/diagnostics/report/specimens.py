"""A use of every operation, in shapes like those of popular models, for checks that need none."""

from dataclasses import replace

from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.arguments import SILU
from vllm_rocm.kernels.chosen_blocks import RunShape, Sparsity
from vllm_rocm.kernels.encodings.base import Encoding
from vllm_rocm.kernels.encodings.coded import Code
from vllm_rocm.kernels.encodings.plain import Plain
from vllm_rocm.kernels.latents import LatentShape
from vllm_rocm.kernels.states import DeltaShape
from vllm_rocm.ops.add_adapters import AddAdapters
from vllm_rocm.ops.attention_residual import AttentionResidual
from vllm_rocm.ops.block_scores import BlockScores
from vllm_rocm.ops.cap_logits import CapLogits
from vllm_rocm.ops.chosen_runs import ChosenRuns
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.compress import Compress
from vllm_rocm.ops.compressed_attention import CompressedAttention
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.delta_chunks import DeltaChunks
from vllm_rocm.ops.delta_keep import DeltaKeep
from vllm_rocm.ops.delta_step import DeltaStep
from vllm_rocm.ops.experts import Experts
from vllm_rocm.ops.folded_linear import FoldedLinear
from vllm_rocm.ops.gated import GatedActivation
from vllm_rocm.ops.gated_linear import GatedLinear
from vllm_rocm.ops.gemms import gemm_for
from vllm_rocm.ops.hyper_mix import HyperMix
from vllm_rocm.ops.index_cache import IndexCache
from vllm_rocm.ops.index_scores import IndexScores
from vllm_rocm.ops.joint_norm import JointNorm
from vllm_rocm.ops.latent_cache import LatentCache
from vllm_rocm.ops.latent_decode import LatentDecode
from vllm_rocm.ops.latent_prefill import LatentPrefill
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.ops.locate_tokens import LocateTokens
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.ops.quantize import Quantize
from vllm_rocm.ops.rms_norm import RmsNorm
from vllm_rocm.ops.rope_and_cache import RopeAndCache
from vllm_rocm.ops.route import Route
from vllm_rocm.ops.router_logits import FoldedRouter, RouterLogits
from vllm_rocm.ops.sample import Sample
from vllm_rocm.ops.sandwich_norm import SandwichNorm
from vllm_rocm.ops.shared_prefix import SharedPrefix
from vllm_rocm.ops.sigmoid_gate import SigmoidGate
from vllm_rocm.ops.top_k import TopK
from vllm_rocm.ops.turn_heads import TurnHeads
from vllm_rocm.weights.dialects.base import Destination

# The code, the group, and whether groups have zeros of their own.
PACKED_FORMATS: dict[str, tuple[Code, int, bool]] = {
    "int4": ("int4", 32, False),
    "awq": ("int4", 128, True),
    "int8": ("int8", 0, False),
    "mxfp4": ("fp4", 32, False),
    "nvfp4": ("fp4", 16, False),
    "mxfp8": ("fp8", 32, False),
}
_HIDDEN, _BLOCK = 4096, 16


def specimens(place: Destination) -> dict[str, list[Operation]]:
    """In groups, each checked as if it were a model. Of uses that share a site, one is timed."""
    dtype = place.dtype
    encodings: dict[str, Encoding] = {
        "16-bit": Plain(dtype),
        "FP8 block": place.fp8(blockwise=True),
        "FP8 channel": place.fp8(blockwise=False),
    }
    for name, (code, group, asymmetric) in PACKED_FORMATS.items():
        encodings[name] = place.grouped(code, group, asymmetric=asymmetric)
    return {
        "Attention": _attention(dtype, dtype),
        "Attention with an FP8 cache": _attention(dtype, f"float8_{place.device.stored_fp8}"),
        "Norms, gates, routers and sampling": _small_operations(dtype),
        **{f"{name} weights": _weights(each) for name, each in encodings.items()},
        "Latent attention": _latent(dtype),
        "Sparse attention": _sparse(dtype),
        "Compressed attention": _compressed(dtype),
        "Recurrent layers": _recurrent(dtype, DeltaShape(16, 32, 128, 128, 4)),
        "Recurrent layers that decay by channel": _recurrent(
            dtype, DeltaShape(32, 32, 128, 128, 4, by_channel=True)
        ),
        "Adapters": [AddAdapters(dtype, _HIDDEN, (4096, 1024, 1024), 4, 16)],
    }


def _attention(dtype: str, cache_dtype: str) -> list[Operation]:
    """As in Llama, gpt-oss and Gemma."""
    llama, gpt_oss, gemma = (CacheNeed(8, size, cache_dtype, _BLOCK) for size in (128, 64, 256))
    decodes = [
        DecodeAttention(dtype, 32, llama),
        DecodeAttention(dtype, 64, gpt_oss, window=128, sinks=True),
        DecodeAttention(dtype, 16, gemma, window=1024),
    ]
    prefills = (PrefillAttention(**vars(each)) for each in decodes)
    return [RopeAndCache(dtype, 32, llama), SharedPrefix.before(decodes[0]), *decodes, *prefills]


def _small_operations(dtype: str) -> list[Operation]:
    return [
        *(kind(dtype, _HIDDEN) for kind in (RmsNorm, SandwichNorm, SigmoidGate, GatedActivation)),
        JointNorm(dtype, 6144, 1024, 1),
        HyperMix(dtype, 4, _HIDDEN, 20, False),
        AttentionResidual(dtype, _HIDDEN, 8),
        *(kind(dtype, 256, _HIDDEN) for kind in (RouterLogits, FoldedRouter)),
        Route(dtype, 128, 8, 128),
        LocateTokens(dtype),
        *(kind(dtype, 128256) for kind in (CapLogits, Sample)),
    ]


def _weights(encoding: Encoding) -> list[Operation]:
    dtype, weight = encoding.dtype, (6144, _HIDDEN)
    experts = Experts(dtype, 32, 4, 32, 2048, 768, encoding, encoding)
    found = [gemm_for(encoding, weight), FoldedLinear(dtype, weight, encoding), experts]
    if isinstance(gemm := found[0], PlainLinear):
        found.append(GatedLinear(dtype, gemm, SILU))
    if form := encoding.input_form:
        found += [kind(dtype, _HIDDEN, form) for kind in (Quantize, RmsNorm, GatedActivation)]
    return found


def _latent(dtype: str) -> list[Operation]:
    """One of DeepSeek R1's eight ranks."""
    sizes, shape = (dtype, 16, CacheNeed(1, 288, dtype, _BLOCK)), LatentShape(16, 512, 128, 64, 128)
    return [
        LatentCache(*sizes, shape=shape, interleaved=True),
        LatentDecode(*sizes, shape=shape),
        LatentPrefill(*sizes, shape=shape),
    ]


def _sparse(dtype: str) -> list[Operation]:
    """GLM-5 chooses tokens, and MiniMax M3 chooses blocks."""
    keys, sparsity = CacheNeed(1, 64, dtype, _BLOCK), Sparsity(128, 15, 1)
    latents, shape = CacheNeed(1, 288, dtype, _BLOCK), LatentShape(8, 512, 192, 64, 256)
    return [
        IndexCache(dtype, 32, keys, True),
        *(IndexScores(dtype, 32, keys, top_k=2048, of_prompts=each) for each in (False, True)),
        TopK(dtype, 2048, 131072),
        LatentDecode(dtype, 8, latents, shape=shape, top_k=2048),
        LatentPrefill(dtype, 8, latents, shape=shape, top_k=2048),
        *(BlockScores(dtype, 4, keys, sparsity=sparsity, of_prompts=e) for e in (False, True)),
        ChosenRuns(dtype, RunShape(4, _BLOCK, _BLOCK), sparsity),
    ]


def _compressed(dtype: str) -> list[Operation]:
    """DeepSeek V4 Flash's layers that make an entry of every 4 tokens."""
    recent = CacheNeed(1, 256, dtype, 64)
    entries, kept = replace(recent, every=4), replace(recent, head_size=1024)
    return [
        TurnHeads(dtype, 64, 512, 64),
        Compress(dtype, 1, recent, rope_size=64),
        Compress(dtype, 1, entries, 8, rope_size=64, kept=kept),
        CompressedAttention(dtype, 64, recent, 128, sinks=True, entries=entries, top_k=512),
    ]


def _recurrent(dtype: str, shape: DeltaShape) -> list[Operation]:
    drafting = replace(shape, drafts=3)
    return [DeltaStep(dtype, shape), DeltaChunks(dtype, shape), DeltaKeep(dtype, drafting)]
