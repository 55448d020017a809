#!/usr/bin/env python3
"""Measure what FP8 and int4 cost a model: its perplexity on one text, beside bfloat16's.

Activations are quantized as on a GPU with FP8 arithmetic, on whatever device this runs.
"""

import argparse
import math
import os
from pathlib import Path

from vllm_rocm import LLM, SamplingParams
from vllm_rocm.text_files import read_text

VARIANTS = {
    "bfloat16": {},
    "FP8 weights and activations": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "FP8 weights, activations and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4 weights": {"quantization": "int4"},
}
WINDOW = 2048


def perplexity(llm: LLM, text: str) -> float:
    tokens = llm.get_tokenizer().encode(text, verbose=False)
    windows = [tokens[at : at + WINDOW] for at in range(0, len(tokens) - 1, WINDOW)]
    outputs = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        place[token].logprob
        for output in outputs
        for token, place in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if place is not None
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("passage.txt"))
    args = parser.parse_args()
    text, plain = read_text(args.text), None
    os.environ.setdefault("VLLM_ROCM_FP8_ACTIVATIONS", "1")
    for name, options in VARIANTS.items():
        found = perplexity(LLM(args.model, dtype="bfloat16", **options), text)
        plain = plain or found
        print(f"{name:36} {found:8.3f} {found / plain - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
