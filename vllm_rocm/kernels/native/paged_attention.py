"""csrc/rocm/paged_attention.cu"""

import ctypes

from torch import Tensor

from vllm_rocm.kernels.arguments import AttentionParams, PagedBatch
from vllm_rocm.kernels.native.library import DTYPE_CODES, Library, address, struct_fields


class AttentionArgs(ctypes.Structure):
    _fields_ = struct_fields(
        void_p="query cache out partial log_total prefix prefix_log_total table seq_lens parts "
        "merges slopes sinks",
        int64="query_stride values_offset block_stride table_stride",
        int32="num_parts num_merges heads kv_heads head_size block_size window dtype "
        "cache_dtype waves",
        float="scale value_scale",
    )


def decode_attention(
    query: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    params: AttentionParams,
    out: Tensor,
    *,
    library: Library,
) -> None:
    (_, heads, size), num_parts = query.shape, batch.parts.shape[0]
    assert query.stride()[1:] == (size, 1)
    assert params.cap is None
    key_scale, value_scale = params.cache_scales
    partial, log_total = batch.room_for_parts(query)
    prefix = batch.shared.results(query) if batch.shared else (None, None)
    arguments = AttentionArgs(
        *map(address, (query, cache, out, partial, log_total, *prefix, batch.block_table)),
        *map(address, (batch.seq_lens, batch.parts, batch.merges, params.alibi_slopes)),
        sinks=address(params.sinks),
        query_stride=query.stride(0),
        values_offset=cache.stride(0),
        block_stride=cache.stride(1),
        table_stride=batch.block_table.stride(0),
        num_parts=num_parts,
        num_merges=batch.merges.shape[0],
        heads=heads,
        kv_heads=cache.shape[2],
        head_size=size,
        block_size=cache.shape[3],
        window=params.window,
        dtype=DTYPE_CODES.get(query.dtype, -1),
        cache_dtype=DTYPE_CODES.get(cache.dtype, -1),
        waves=_waves(batch),
        scale=params.scale * key_scale,
        value_scale=value_scale,
    )
    library.launch("paged_attention", arguments, query.device)


def _waves(batch: PagedBatch) -> int:
    """What a shared prefix leaves is short. Many small workgroups then hide each other's waits.
    CDNA always takes four, and so do heads of 512.
    """
    rows, target_parts = batch.num_decodes, len(batch.parts) - batch.num_decodes
    return 4 if batch.shared is None or rows < 1.5 * target_parts else 2
