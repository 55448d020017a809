#!/usr/bin/env python3
"""Time the same requests through the server, from streaming clients, and through the offline API.

The model is one of race.py's. Lengths are those of its `mixed` workload.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import race

from vllm_rocm import LLM, SamplingParams
from vllm_rocm.entrypoints.cli import bench_serve
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest, random_requests


def served(folder: str, warm_up: list[BenchRequest], requests: list[BenchRequest]) -> dict:
    flags = "--load-format=dummy --max-model-len=32768 --port=0 --disable-uvicorn-access-log"
    command = [sys.executable, "-m", "vllm_rocm", "serve", folder, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (print(line, end="", file=sys.stderr) or line for line in server.stderr)
            url = next(filter(None, (re.search(r"Listening on (\S+)", line) for line in lines)))[1]
            parser = argparse.ArgumentParser()
            bench_serve.add_arguments(parser)
            args = parser.parse_args(["--base-url", url])
            asyncio.run(bench_serve.load(args, warm_up))
            return bench_serve.summarize(asyncio.run(bench_serve.load(args, requests)))
        finally:
            server.terminate()


def offline(folder: str, warm_up: list[BenchRequest], requests: list[BenchRequest]) -> float:
    llm = LLM(folder, load_format="dummy", max_model_len=32768)
    for batch in (warm_up, requests):
        settings = [SamplingParams(max_tokens=each.output_len, ignore_eos=True) for each in batch]
        started = time.perf_counter()
        llm.generate([each.prompt for each in batch], settings, use_tqdm=False)
    return sum(each.output_len for each in requests) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama-8b", choices=["llama-8b", "qwen3-0.6b"])
    parser.add_argument("--clients", type=int, default=256)
    args, rng = parser.parse_args(), random.Random(0)
    warm_up = random_requests(rng, 100000, args.clients, 100, 4)
    requests = random_requests(rng, 100000, args.clients, 562, 562, spread=462 / 562)
    with tempfile.TemporaryDirectory() as folder:
        race.write_model(Path(folder), race.MODELS[args.model])
        results, alone = served(folder, warm_up, requests), offline(folder, warm_up, requests)
    ratio = results["output_throughput"] / alone
    print(json.dumps(results | {"offline_output_throughput": alone, "ratio": round(ratio, 3)}))


if __name__ == "__main__":
    main()
