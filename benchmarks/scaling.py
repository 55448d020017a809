#!/usr/bin/env python3
"""The host's CPU time and peak memory for each token, in a usual job and in one ten times as large.

    python benchmarks/scaling.py [full] [windowed] [recurrent]

Those are the kinds of cache. Everything runs as under a large GPU's limits, but for the model's
arithmetic. No GPU is needed. Memory is what Python and numpy allocate during the call. Tokens are
all those of each sequence.
"""

import io
import os
import random
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from race import MODELS, write_model
from tqdm import tqdm

from vllm_rocm import LLM, SamplingParams
from vllm_rocm.layers.step_input import only
from vllm_rocm.worker import worker
from vllm_rocm.worker.prefix_finder import PrefixFinder

VOCABULARY, SLOTS = 512, 256
NARROW = {"hidden_size": 128, "intermediate_size": 16, "vocab_size": VOCABULARY}
NARROW |= {"head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 8, "eos_token_id": 2}
NARROW |= {"max_position_embeddings": 131072}
GEMMA, QWEN = MODELS["gemma-4-12b"], MODELS["qwen3.5-9b"]["text_config"]
# Each has one period of its model's layers, and so the same groups in the cache.
CACHES = {
    "full": MODELS["llama-8b"] | NARROW | {"num_hidden_layers": 1},
    "windowed": GEMMA
    | NARROW
    | {"num_hidden_layers": 6, "layer_types": GEMMA["layer_types"][:6]}
    | {"global_head_dim": 32},
    "recurrent": QWEN
    | NARROW
    | {"num_hidden_layers": 4, "layer_types": QWEN["layer_types"][:4]}
    | {"architectures": ["Qwen3_5ForCausalLM"], "head_dim": 64, "num_key_value_heads": 1}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 16},
}
BEAMS = {"n": 8, "use_beam_search": True}
# name: (requests, prompt length, output length, sampling), for the usual job and the large one
JOBS = {
    "requests": [(count, 256, 32, {}) for count in (1_000, 10_000)],
    "prompt": [(1, length, 256, {}) for length in (12_800, 128_000)],
    "prompt, n=8": [(1, length, 256, {"n": 8}) for length in (12_800, 128_000)],
    "prompt, 8 beams": [(1, length, 256, BEAMS) for length in (12_800, 128_000)],
    "output": [(1, 16, length, {}) for length in (1_000, 10_000)],
}


def start(folder: Path, model_config: dict) -> LLM:
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ROCM_OVERLAP": "1"}
    torch.set_num_threads(1)
    write_model(folder, model_config)
    limits = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 16384}

    def finder_for(_: object, tables: object, *, forced: bool) -> PrefixFinder:
        return PrefixFinder(tables, rows_per_read=16, token_bytes=256, forced=forced)

    with mock.patch.object(worker, "finder_for", finder_for):
        llm = LLM(
            folder, load_format="dummy", dtype="float32", num_gpu_blocks_override=10_000, **limits
        )
    model = llm.llm_engine.text_engine.executor.worker.runner.model
    logits = torch.randn(SLOTS, VOCABULARY)
    model.forward = lambda step: only(step.wanted, step.token_ids)[:, None]
    model.logits = lambda hidden: logits[hidden[:, 0] % SLOTS]
    return llm


def measure(llm: LLM, count: int, length: int, new: int, sampling: dict) -> tuple[float, float]:
    """Microseconds and bytes a token."""
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, **sampling)

    def unseen_prompts() -> list[list[int]]:
        llm.reset_prefix_cache()
        return [random.choices(range(VOCABULARY), k=length) for _ in range(count)]

    def seconds() -> float:
        prompts, started = unseen_prompts(), time.thread_time()
        llm.generate(prompts, params, use_tqdm=partial(tqdm, file=io.StringIO()))
        return time.thread_time() - started

    fastest = min(seconds() for _ in range(3))
    prompts = unseen_prompts()
    tracemalloc.start()
    llm.generate(prompts, params, use_tqdm=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tokens = count * params.n * (length + new)
    return fastest * 1e6 / tokens, peak / tokens


def main() -> None:
    columns = f"{'requests':>9}{'prompt':>8}{'output':>8}{'us/token':>10}{'bytes/token':>13}"
    print(f"{'cache':11}{'job':16}{columns}")
    for cache in sys.argv[1:] or CACHES:
        with tempfile.TemporaryDirectory() as temporary:
            llm = start(Path(temporary), CACHES[cache])
        for name, jobs in JOBS.items():
            for job in jobs:
                micros, memory = measure(llm, *job)
                sizes = f"{job[0]:9}{job[1]:8}{job[2]:8}"
                print(f"{cache:11}{name:16}{sizes}{micros:10.2f}{memory:13.1f}", flush=True)


if __name__ == "__main__":
    main()
