"""What `bench latency` and `bench throughput` share: both run an engine in this process."""

import argparse

from vllm_rocm.entrypoints.cli import bench_results, shared_flags
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest, check_lengths
from vllm_rocm.entrypoints.llm import LLM
from vllm_rocm.sampling_params import SamplingParams


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n", type=int, default=1, help="Samples for each prompt.")
    parser.add_argument("--disable-detokenize", action="store_true")
    parser.add_argument(
        "--output-json", type=bench_results.writable, help="Also write the results to this file."
    )
    shared_flags.add_profile_flag(parser)


def generate(llm: LLM, requests: list[BenchRequest], args: argparse.Namespace, bar: bool) -> None:
    """Every request must make all of its tokens, or the figures would flatter."""
    check_lengths(requests, llm.llm_engine.model_config.max_model_len)
    options = {"n": args.n, "ignore_eos": True, "detokenize": not args.disable_detokenize}
    params = [SamplingParams(max_tokens=request.output_len, **options) for request in requests]
    for output in llm.generate([request.prompt for request in requests], params, use_tqdm=bar):
        if output.outputs[0].finish_reason != "length":
            raise RuntimeError(f"A request failed: {output.outputs[0].stop_reason}")
