"""Runs `benchmarks.counts --json`. After a blank line, counts Gemma's two-way prompt attention.

One process does both, since it takes longer to start than to compile these few kernels.
"""

import json
import sys
from dataclasses import asdict
from unittest.mock import patch

import torch
from triton.runtime.jit import JITFunction

from benchmarks.counts import triton_kernels
from benchmarks.counts.__main__ import main
from vllm_rocm.cache_layout import CacheNeed
from vllm_rocm.kernels.cases import attention_case
from vllm_rocm.kernels.triton.prefill_attention import prefill_attention
from vllm_rocm.ops.common.site import Site
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.platforms.rocm import CARDS

LAYERS = [(128, 1024, False), (256, 0, False), (256, 1024, False), (256, 1024, True)]


def launch(card, layer, on_launch, rivals):
    size, window, is_fp8 = layer
    need = CacheNeed(8, size, f"float8_{card.stored_fp8}" if is_fp8 else "bfloat16", 16)
    cache = torch.empty(need.shape(8), dtype=getattr(torch, need.dtype))
    case = attention_case(cache, 16, [100], [90], dtype=torch.bfloat16, window=window).two_way(40)
    operation = PrefillAttention("bfloat16", 16, need, window, two_way=True)
    tiles = operation.launch_shapes(Site(""), card, search=False)[0]

    def run(kernel, *arguments, grid, warmup, **options):
        assert arguments[kernel.arg_names.index("ahead_ptr")] is not None
        on_launch(kernel, arguments, options, True)

    with patch.object(JITFunction, "run", run):
        case.run(lambda *each: prefill_attention(*each, tiles=tiles, chiplets=card.chiplets))


if __name__ == "__main__":
    main()
    print()
    triton_kernels.launch_everything = launch
    for count in triton_kernels.count_triton(CARDS[sys.argv[1]], LAYERS, "", rivals=()):
        print(json.dumps(asdict(count)))
