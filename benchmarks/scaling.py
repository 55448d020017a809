#!/usr/bin/env python3
"""The host's CPU time and peak memory for each token, in a usual job and in one ten times as large.

Everything runs as under a large GPU's limits, but for the model's arithmetic. No GPU is needed.
Memory is what Python and numpy allocate during the call. Tokens are all those of each sequence.
"""

import io
import os
import random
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
MODEL = MODELS["llama-8b"] | {"hidden_size": 128, "intermediate_size": 16, "num_key_value_heads": 8}
MODEL |= {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
BEAMS = {"n": 8, "use_beam_search": True}
# name: (requests, prompt length, output length, sampling), for the usual job and the large one
JOBS = {
    "requests": [(count, 256, 32, {}) for count in (1_000, 10_000)],
    "prompt": [(1, length, 256, {}) for length in (12_800, 128_000)],
    "prompt, n=8": [(1, length, 256, {"n": 8}) for length in (12_800, 128_000)],
    "prompt, 8 beams": [(1, length, 256, BEAMS) for length in (12_800, 128_000)],
    "output": [(1, 16, length, {}) for length in (1_000, 10_000)],
}


def start(folder: Path) -> LLM:
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ROCM_OVERLAP": "1"}
    torch.set_num_threads(1)
    write_model(folder, MODEL)
    limits = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 16384}

    def finder_for(_: object, tables: object, *, forced: bool) -> PrefixFinder:
        return PrefixFinder(tables, rows_per_read=16, token_bytes=256, forced=forced)

    with mock.patch.object(worker, "finder_for", finder_for):
        llm = LLM(
            folder, load_format="dummy", dtype="float32", num_gpu_blocks_override=10_000, **limits
        )
    model, logits = (
        llm.llm_engine.text_engine.executor.worker.runner.model,
        torch.randn(SLOTS, VOCABULARY),
    )
    model.forward = lambda step: only(step.wanted, step.token_ids)[:, None]
    model.logits = lambda hidden: logits[hidden[:, 0] % SLOTS]
    return llm


def measure(llm: LLM, count: int, length: int, new: int, sampling: dict) -> tuple[float, float]:
    """Microseconds and bytes a token."""
    prompts = [random.choices(range(VOCABULARY), k=length) for _ in range(count)]
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, **sampling)

    def seconds() -> float:
        llm.reset_prefix_cache()
        started = time.thread_time()
        llm.generate(prompts, params, use_tqdm=partial(tqdm, file=io.StringIO()))
        return time.thread_time() - started

    fastest = min(seconds() for _ in range(3))
    llm.reset_prefix_cache()
    tracemalloc.start()
    llm.generate(prompts, params, use_tqdm=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tokens = count * params.n * (length + new)
    return fastest * 1e6 / tokens, peak / tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        engine = start(Path(temporary))
    print(f"{'job':16}{'requests':>9}{'prompt':>8}{'output':>8}{'us/token':>10}{'bytes/token':>13}")
    for name, jobs in JOBS.items():
        for job in jobs:
            micros, memory = measure(engine, *job)
            print(
                f"{name:16}{job[0]:9}{job[1]:8}{job[2]:8}{micros:10.2f}{memory:13.1f}", flush=True
            )
