"""Compile, for a card that is not here, every Triton launch that the engine would make on it.

    python -m tests.support.compile_triton gfx942

A two-layer model runs the engine's own warm-up on CPU tensors, so each kernel is specialized as in
a real launch. Prints a JSON line for each compiled kernel. Needs TRITON_INTERPRET unset.
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.survey import survey
from vllm_rocm.models.registry import FAMILIES
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import site_for
from vllm_rocm.ops.dispatch import Choices, Kernels, sites_of
from vllm_rocm.ops.linear import PlainLinear
from vllm_rocm.ops.sample import Sample
from vllm_rocm.platforms import rocm
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import finder_for
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up

_RUN = JITFunction.run


def _model(family, heads=32, kv_heads=8, size=128, options=None, **config):
    architecture = next(
        a for a in FAMILIES if a.lower().startswith(family.replace("_moe", "moefor"))
    )
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    base = {"hidden_size": 4096, "intermediate_size": 4096, "vocab_size": 128256}
    names = {"architectures": [architecture], "model_type": family, "num_hidden_layers": 2}
    return base | sizes | names | config, {"dtype": "bfloat16", **(options or {})}


_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
_BY_CHANNEL = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
# Between them they reach every default launch shape.
MODELS = {
    "llama-8b": _model("llama"),
    "odd-sizes": _model(
        "mistral", 9, 3, 80, {"dtype": "float16"}, hidden_size=576, sliding_window=4096
    ),
    "wide-heads": _model("qwen3", 64, 1, 256, hidden_act="gelu_pytorch_tanh"),
    "float32": _model("llama", options={"dtype": "float32"}),
    "experts": _model("qwen3_moe", **_EXPERTS),
    "fp8-experts": _model("qwen3_moe", options=_FP8, **_EXPERTS),
    "fp8-by-channel": _model("llama", 15, 5, 64, hidden_size=960, quantization_config=_BY_CHANNEL),
}


def launch_everything(device, hf, options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(hf))
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 1100, "max_model_len": 512}
        device = replace(device, runs_native=False)
        config = resolve_config(EngineArgs(folder, **limits, **options), device)
    needs = survey(config)
    sites = sites_of(needs.operations, Setup(device, config.env))
    triton_ones = {site: [n for n in site.rivals if n.startswith("triton")] for site in sites}
    for choice in (0, -1):  # a first start tries up to two launch shapes
        chosen = {site: (names or ["torch"])[choice] for site, names in triton_ones.items()}
        _warm_up(config, needs, Choices(sites, chosen))


def _warm_up(config, needs, choices):
    def without_results(operation, kernel):
        """Nothing is really run, and the vendor's GEMM would take long here."""
        if isinstance(operation, Sample):
            return lambda *arguments: kernel(*arguments).zero_()
        if not isinstance(operation, PlainLinear):
            return kernel
        chosen = choices.of(operation)
        return lambda x, weight, bias: (
            x.new_empty(len(x), len(weight))
            if chosen[site_for(len(x), list(chosen))] == "torch"
            else kernel(x, weight, bias)
        )

    kernels, cpu = (
        Kernels(Setup(config.device, config.env), choices, without_results),
        torch.device("cpu"),
    )
    ctx = layer_context(config, Group(), cpu, kernels=kernels)
    model = FAMILIES[config.model.architecture](ctx, config.model.hf_config, tied=True)
    cache, tables = KVCache(needs.cache, 0, Group(), cpu), SlotTables(4, 512, 16, cpu)
    finder = finder_for(choices, tables, forced=False)
    warm_up(ModelRunner(model, tables, cache, 16, finder, Group()), config.scheduler, [choices])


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
            "fp8_inputs": "fp8" in kernel.src.signature.get("x_ptr", ""),
            "fp8": bool(re.search(r"\bv_(mfma|wmma)_\w*(fp8_fp8|f8f6f4)", code)),
        }
        print(json.dumps(report), flush=True)
