"""csrc/rocm/latent_attention.cu"""

import ctypes
from typing import Any

from vllm_rocm.kernels.latents import DecodeArguments, heads_at_once
from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, address, struct_fields
from vllm_rocm.kernels.native.paged_attention import AttentionArgs


class _LatentArgs(ctypes.Structure):
    _fields_ = (
        ("common", AttentionArgs),
        *struct_fields(
            void_p="turned chosen",
            int64="query_head_stride turned_stride turned_head_stride",
            int32="top_k head_tiles",
            float="key_factor",
        ),
    )


def latent_decode(*arguments: Any, library: Library) -> None:
    query, turned, cache, batch, params, chosen, out = DecodeArguments(*arguments)
    (_, heads, rank), num_parts = query.shape, len(batch.parts)
    assert (rank, query.stride(2), turned.stride(2)) == (512, 1, 1)
    assert chosen is None or chosen.is_contiguous()
    latent_scale, key_scale = params.cache_scales
    partial, log_total = batch.room_for_parts(query)
    common = AttentionArgs(
        *map(address, (query, cache, out, partial, log_total, None, None, batch.block_table)),
        *map(address, (batch.seq_lens, batch.parts, batch.merges)),
        query_stride=query.stride(0),
        values_offset=cache.stride(0),
        block_stride=cache.stride(1),
        table_stride=batch.block_table.stride(0),
        num_parts=num_parts,
        num_merges=len(batch.merges),
        heads=heads,
        head_size=cache.shape[4],
        block_size=cache.shape[3],
        dtype=DTYPE_CODES.get(query.dtype, -1),
        cache_dtype=DTYPE_CODES.get(cache.dtype, -1),
        scale=params.scale * latent_scale,
        value_scale=latent_scale,
    )
    latent = _LatentArgs(
        *(common, address(turned), address(chosen), query.stride(1), *turned.stride()[:2]),
        top_k=2**31 - 1 if chosen is None else chosen.shape[1],
        head_tiles=heads_at_once(heads) // 16,
        key_factor=key_scale / latent_scale,
    )
    library.launch("latent_attention", latent, query.device)
