"""Time one batch from start to end."""

import argparse
import random
import statistics
import time

import numpy as np

from vllm_rocm.entrypoints.cli import bench_offline, bench_results, bench_workload, shared_flags
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive
from vllm_rocm.entrypoints.llm import LLM

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input-len", type=positive, default=32)
    parser.add_argument("--output-len", type=positive, default=128)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--num-iters-warmup", type=natural, default=10)
    parser.add_argument("--num-iters", type=positive, default=30, help="With --profile, 1.")
    bench_offline.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    engine_args = shared_flags.engine_args(args)
    llm, rng = LLM.from_engine_args(engine_args), random.Random(engine_args.seed or 0)
    vocab_size = llm.llm_engine.model_config.shape.vocab_size

    def time_one_batch() -> float:
        # Fresh prompts, so that the prefix cache plays no part.
        requests = bench_workload.random_requests(
            rng, vocab_size, args.batch_size, args.input_len, args.output_len
        )
        started = time.perf_counter()
        bench_offline.generate(llm, requests, args, bar=False)
        return time.perf_counter() - started

    for _ in range(args.num_iters_warmup):
        time_one_batch()
    with shared_flags.profiled(llm, args.profile):
        latencies = [time_one_batch() for _ in range(1 if args.profile else args.num_iters)]
    mean = statistics.mean(latencies)
    percentiles = {str(p): float(np.percentile(latencies, p)) for p in _PERCENTILES}
    print(f"Avg latency: {mean:.4f} seconds")
    for percent, seconds in percentiles.items():
        print(f"{percent}% percentile latency: {seconds:.4f} seconds")
    results = {"avg_latency": mean, "latencies": latencies, "percentiles": percentiles}
    bench_results.write(args.output_json, results)
    return 0
