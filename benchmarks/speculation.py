#!/usr/bin/env python3
"""What drafts cost and gain, for one request.

`cost` runs a model with random weights. Its drafts come from the real n-gram search, and are then
replaced on the device by ones that are each right with a given probability.
`acceptance` runs a real model with a real draft model.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from race import MODELS, write_model

from vllm_rocm import LLM, SamplingParams
from vllm_rocm.core.drafting import Backoff
from vllm_rocm.outputs import SpecDecodeMetrics

DRAFTS, TOKEN = 4, 1000
QUESTIONS = [
    "Write a Python function that checks whether a number is prime.",
    "Explain in a paragraph why the sky is blue.",
    "Give me five tips for sleeping better.",
    "Write a short story about a lighthouse keeper.",
]


def seconds_a_token(llm: LLM, prompt: list[int], params: SamplingParams) -> tuple[float, object]:
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    took = output.metrics.last_token_ts - output.metrics.first_token_ts
    return took / (len(output.outputs[0].token_ids) - 1), output.outputs[0].spec_decode_metrics


def cost(args: argparse.Namespace) -> None:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 512}
    rng = random.Random(0)
    prompt = rng.choices(range(TOKEN), k=512)
    # Every output token is the same, so the right draft is known. It takes no longer to compute.
    params = SamplingParams(temperature=0, max_tokens=args.tokens, logit_bias={TOKEN: 100})
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), MODELS[args.model])
        llm = LLM(folder, **options)
        plain = min(seconds_a_token(llm, prompt, params)[0] for _ in range(2))
        del llm
        config = {"method": "ngram", "num_speculative_tokens": DRAFTS}
        llm = LLM(folder, speculative_config=config, **options)
    print(f"plain: {plain * 1e3:.2f} ms a step, {1 / plain:.0f} tokens/s")
    proposer = llm.llm_engine.text_engine.executor.worker.runner.verifier.proposer
    search, accuracy = proposer.propose, 0.0

    def propose(*arguments: object) -> torch.Tensor:
        found = search(*arguments)
        return TOKEN + (torch.rand(found.shape, device=found.device) >= accuracy).int()

    proposer.propose = propose
    for accuracy in (0.0, 0.0, 0.2, 0.4, 0.6, 0.8, 1.0):
        took, drafts = seconds_a_token(llm, prompt, params)
        print(
            f"each draft right {accuracy:.0%}: {drafts.draft_acceptance_rate:.0%} accepted, "
            f"{drafts.num_spec_steps} steps drafted, {1 / took:.0f} tokens/s, {plain / took:.2f}x"
        )
    accuracy, Backoff.is_due = 0.0, lambda _: True
    took = seconds_a_token(llm, prompt, params)[0]
    print(
        f"a step that verifies {DRAFTS} drafts: {took * 1e3:.2f} ms, {took / plain:.3f} plain steps"
    )


def acceptance(args: argparse.Namespace) -> None:
    config = {"model": args.draft, "num_speculative_tokens": DRAFTS}
    llm = LLM(args.model, speculative_config=config, max_model_len=1024)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for temperature in (0, 0.8):
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=args.tokens)
        found = [o.outputs[0].spec_decode_metrics for o in llm.chat(chats, params, use_tqdm=False)]
        counts = zip(*(each.acceptance_histogram for each in found), strict=True)
        total = SpecDecodeMetrics(tuple(map(sum, counts)))
        by_place = ", ".join(f"{rate:.0%}" for rate in total.acceptance_rate_per_position)
        print(
            f"temperature {temperature}: {total.draft_acceptance_rate:.0%} accepted, "
            f"{total.mean_acceptance_length:.2f} tokens a step; by position {by_place}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    (first := commands.add_parser("cost")).set_defaults(run=cost)
    first.add_argument("--model", choices=MODELS, default="llama-8b")
    first.add_argument("--tokens", type=int, default=384)
    (second := commands.add_parser("acceptance")).set_defaults(run=acceptance)
    second.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    second.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    second.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    arguments.run(arguments)
