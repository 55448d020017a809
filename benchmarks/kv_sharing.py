#!/usr/bin/env python3
"""Measure the share of KV blocks that beams and samples save by sharing.

As in the PagedAttention paper: blocks saved over blocks without sharing, summed over all steps.
"""

import argparse
from pathlib import Path

from vllm_rocm import EngineArgs, SamplingParams
from vllm_rocm.engine.text_engine import TextEngine

TEXT = Path(__file__).with_name("passage.txt")


def saved(engine: TextEngine, prompts: list[list[int]], params: SamplingParams) -> float:
    settings = engine.builder.settings(params)
    for index, prompt in enumerate(prompts):
        engine.add(str(index), prompt, settings, arrival=None, priority=0)
    scheduler, held, unshared = engine.scheduler, 0, 0
    while engine.has_unfinished_requests():
        engine.step()
        held += scheduler.kv.pool.num_pages - scheduler.kv.pool.num_free
        unshared += sum(len(scheduler.kv.pages_held(each)) for each in scheduler.running)
    return 1 - held / unshared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 4, 6])
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--input-len", type=int, default=200)
    parser.add_argument("--output-len", type=int, default=300)
    args = parser.parse_args()
    engine = TextEngine(EngineArgs(args.model, enable_prefix_caching=False, disable_log_stats=True))
    tokens, size = engine.tokenizer.encode(TEXT.read_text()), args.input_len
    prompts = [tokens[at : at + size] for at in range(0, args.prompts * size, size)]
    if len(prompts[-1]) < size:
        parser.error(f"{TEXT.name} has only {len(tokens)} tokens to cut into prompts")
    for width in args.widths:
        options = {"n": width, "max_tokens": args.output_len, "ignore_eos": True, "seed": 0}
        beams, samples = (
            saved(engine, prompts, SamplingParams(use_beam_search=search, **options))
            for search in (True, False)
        )
        print(f"width {width}: beams save {beams:.1%}, samples {samples:.1%}", flush=True)


if __name__ == "__main__":
    main()
