"""Time many requests that all arrive at once."""

import argparse
import random
import sys
import time

from vllm_rocm.config import EngineConfig
from vllm_rocm.entrypoints.cli import bench_offline, bench_results, bench_workload, shared_flags
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest
from vllm_rocm.entrypoints.cli.shared_flags import positive
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.text.tokenizer import load_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=["vllm", "hf"], default="vllm", help="hf: transformers' generate.")
    add("--hf-max-batch-size", type=positive, help="Default: all requests in one padded batch.")
    bench_workload.add_request_flags(parser)
    bench_offline.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from vllm_rocm.engine.startup import resolve_config  # imports torch

    config = resolve_config(shared_flags.engine_args(args))
    requests = _requests(args, config)
    seconds = (_time_transformers if args.backend == "hf" else _time_engine)(args, config, requests)
    inputs = sum(len(request.prompt) for request in requests)
    outputs = sum(request.output_len for request in requests) * args.n
    print(
        f"Throughput: {len(requests) / seconds:.2f} requests/s, "
        f"{(inputs + outputs) / seconds:.2f} total tokens/s, "
        f"{outputs / seconds:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {inputs}\nTotal num output tokens:  {outputs}")
    results = {
        "elapsed_time": seconds,
        "num_requests": len(requests),
        "total_num_tokens": inputs + outputs,
        "requests_per_second": len(requests) / seconds,
        "tokens_per_second": (inputs + outputs) / seconds,
    }
    bench_results.write(args.output_json, results)
    return 0


def _requests(args: argparse.Namespace, config: EngineConfig) -> list[BenchRequest]:
    rng = random.Random(config.args.seed or 0)
    if bench_workload.uses_sharegpt(args):
        tokenizer = load_tokenizer(config.args)
        return bench_workload.sharegpt_requests(
            rng, tokenizer, args.dataset_path, args.num_prompts, args.output_len
        )
    return bench_workload.random_requests_for(args, rng, config.model.shape.vocab_size)


def _time_engine(
    args: argparse.Namespace, config: EngineConfig, requests: list[BenchRequest]
) -> float:
    llm = LLM.from_engine_args(config.args)
    if args.num_warmups:
        bench_offline.generate(llm, requests[: args.num_warmups], args, bar=False)
        llm.reset_prefix_cache()
    with shared_flags.profiled(llm, args.profile):
        started = time.perf_counter()
        bench_offline.generate(llm, requests, args, bar=sys.stderr.isatty())
        return time.perf_counter() - started


def _time_transformers(
    args: argparse.Namespace, config: EngineConfig, requests: list[BenchRequest]
) -> float:
    """Padded batches, each run to its longest output, with the engine's type and sampling."""
    import torch
    from transformers import AutoModelForCausalLM

    from vllm_rocm.weights.repository import hub_options

    if args.profile or args.num_warmups or args.n != 1:
        raise ValueError("--backend hf takes no --profile, --num-warmups or --n")
    options = hub_options(config.args, config.args.revision)
    model = AutoModelForCausalLM.from_pretrained(
        config.args.model, dtype=config.model.shape.dtype, **options
    ).to(config.device.torch_device)
    size, started = args.hf_max_batch_size or len(requests), time.perf_counter()
    for batch in (requests[at : at + size] for at in range(0, len(requests), size)):
        width, new = max(len(r.prompt) for r in batch), max(r.output_len for r in batch)
        rows = [[-1] * (width - len(request.prompt)) + request.prompt for request in batch]
        padded = torch.tensor(rows, device=model.device)
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        lengths = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
        mask = (padded >= 0).long()
        model.generate(padded.clamp(min=0), attention_mask=mask, **sampling, **lengths).cpu()
    return time.perf_counter() - started
