"""Compile, for a card that is not here, every Triton launch that the engine would make on it.

    python -m tests.support.compile_triton gfx942

A one-layer model runs the engine's own warm-up on CPU tensors, so each kernel is specialized as in
a real launch. Prints a JSON line for each compiled kernel. Needs TRITON_INTERPRET unset.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vllm_rocm.config import ModelConfig, ModelShape, SchedulerConfig
from vllm_rocm.distributed.group import SingleRank
from vllm_rocm.envs import read
from vllm_rocm.kernels.interface import KernelUse
from vllm_rocm.layers.context import LayerContext
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.platforms import binding, dispatch, rocm
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up

_RUN = JITFunction.run
# Between them they reach every branch of kernels/tiles.py. A cache past 2 GiB loses Triton's
# `tt.pointer_range` attribute, and with it AMD's buffer loads.
MODELS = {
    # name: family, type, hidden, heads, KV heads, head size, window, cache past 2 GiB
    "llama-8b": ("Llama", "bfloat16", 4096, 32, 8, 128, None, True),
    "small-cache": ("Llama", "bfloat16", 4096, 32, 8, 128, None, False),
    "odd-sizes": ("Mistral", "float16", 576, 9, 3, 80, 4096, False),
    "wide-heads": ("Qwen3", "bfloat16", 4096, 64, 1, 256, None, True),
    "float32": ("Llama", "float32", 4096, 32, 8, 128, None, True),
}


def launch_everything(device, family, dtype, hidden, heads, kv_heads, size, window, large_cache):
    shape = ModelShape(dtype, 128256, hidden, 1, heads, kv_heads, size)
    hf = transformers.AutoConfig.for_model(
        family.lower(), sliding_window=window, intermediate_size=1536
    )
    model_config = ModelConfig(hf, f"{family}ForCausalLM", shape, 64, (), {}, None)
    use, triton_only = KernelUse(shape, 16), replace(device, runs_native=False)
    chosen = {site: site.default for site in dispatch.sites(triton_only, use, read())}
    kernels = replace(
        binding.bind_all(chosen, device, shape, read()),
        linear=lambda x, weight, bias: x.new_zeros(len(x), len(weight)),
    )
    ctx = LayerContext(kernels, use, SingleRank(), getattr(torch, dtype), torch.device("cpu"))
    model = FAMILIES[model_config.architecture](ctx, model_config, tied=True)
    blocks = 2**31 // (shape.kv_bytes_per_token * 16) + 1 if large_cache else 1
    cache = ctx.empty(1, 2, blocks, kv_heads, 16, size)
    runner = ModelRunner(model, ctx.kernels, SlotTables(4, 64, 16, ctx.device), cache, 16)
    warm_up(runner, SchedulerConfig(4, 32))


def compile_all(device, target, models=MODELS):
    """Yields (model, kernel)."""
    compiled = {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = _RUN(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    for name, model in models.items():
        launch_everything(device, *model)
        yield from ((name, kernel) for kernel in compiled.values())
        compiled.clear()


if __name__ == "__main__":
    card = rocm.for_arch(sys.argv[1])
    for model_name, kernel in compile_all(card, GPUTarget("hip", card.arch, card.wave_width)):
        code = kernel.asm["amdgcn"]
        report = {
            "model": model_name,
            "kernel": kernel.name,
            "lds": kernel.metadata.shared,
            "threads": kernel.metadata.num_warps * card.wave_width,
            "spills": int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1]),
            "matrix": sorted(set(re.findall(r"\bv_(mfma|wmma)_", code))),
        }
        print(json.dumps(report), flush=True)
