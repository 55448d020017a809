"""Load a running server with streamed completions, and report its throughput and latencies."""

import argparse
import asyncio
import itertools
import json
import math
import random
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vllm_rocm import checks, envs
from vllm_rocm.entrypoints.cli import bench_workload
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between chunks",
    "e2el": "Whole request",
}
_PERCENTILES = (50, 90, 99)


@dataclass
class Timing:
    sent: float
    chunks: list[float] = field(default_factory=list)
    usage: dict[str, int] | None = None
    error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", help="Default: http://HOST:PORT.")
    add("--host", default="127.0.0.1")
    add("--port", type=natural, default=8000)
    add("--model", help="Default: the first that the server lists.")
    add("--api-key", help="Default: VLLM_API_KEY.")
    add("--request-rate", type=float, default=math.inf, help="A second, at random intervals.")
    add("--max-concurrency", type=positive)
    add("--dataset-name", choices=["random"], default="random")
    bench_workload.add_request_flags(parser)
    add("--vocab-size", type=positive, default=32000, help="Prompts are ids below this.")
    add("--ignore-eos", action="store_true", help="It is always on.")
    add("--backend", choices=["vllm", "openai"], help="Both mean /v1/completions.")
    add("--save-result", action="store_true", help="--output-json, under a name with the time.")
    add("--seed", type=int, default=0)
    add("--output-json", type=bench_workload.writable, help="Also write the results to this file.")


def run(args: argparse.Namespace) -> int:
    checks.number("--request-rate", args.request_rate, 0, math.inf, above_low=True)
    if args.save_result and not args.output_json:
        args.output_json = bench_workload.writable(time.strftime("bench-serve-%Y%m%d-%H%M%S.json"))
    requests = bench_workload.random_requests_for(args, random.Random(args.seed), args.vocab_size)
    results = summarize(asyncio.run(load(args, requests)))
    print(
        f"{results['completed']} requests in {results['duration']:.2f} s, "
        f"{results['failed']} failed\n"
        f"Throughput: {results['request_throughput']:.2f} requests/s, "
        f"{results['output_throughput']:.1f} output tokens/s, "
        f"{results['total_token_throughput']:.1f} total tokens/s"
    )
    for name, title in _LATENCIES.items():
        figures = {key: results.get(f"{key}_{name}_ms") for key in ("mean", "p50", "p90", "p99")}
        if figures["mean"] is not None:
            print(f"{title + ', ms:':28}" + "".join(f"{k:>6} {v:8.1f}" for k, v in figures.items()))
    bench_workload.write_results(args.output_json, results)
    if results["failed"]:
        raise RuntimeError(f"{results['failed']} requests failed. The first: {results['error']}")
    return 0


async def load(args: argparse.Namespace, requests: list[BenchRequest]) -> list[Timing]:
    import aiohttp

    url = (args.base_url or f"http://{args.host}:{args.port}").rstrip("/").removesuffix("/v1")
    key, rng = args.api_key or envs.read().api_key, random.Random(args.seed)
    concurrency = asyncio.Semaphore(args.max_concurrency or len(requests))
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30),
    ) as session:
        try:
            async with session.get(f"{url}/v1/models", raise_for_status=True) as listed:
                model = args.model or (await listed.json())["data"][0]["id"]
        except aiohttp.ClientError as error:
            raise OSError(f"The server at {url} did not list its models: {error}") from None

        async def one(request: BenchRequest, delay: float) -> Timing:
            await asyncio.sleep(delay)
            body = {"model": model, "prompt": request.prompt, "max_tokens": request.output_len}
            async with concurrency:
                timing = Timing(time.perf_counter())
                try:
                    await _stream(session, f"{url}/v1/completions", body, timing)
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    timing.error = str(error) or repr(error)
                return timing

        gaps = (rng.expovariate(1) / args.request_rate for _ in requests[1:])
        return list(
            await asyncio.gather(*map(one, requests, itertools.accumulate(gaps, initial=0.0)))
        )


async def _stream(session: Any, url: str, body: dict[str, Any], timing: Timing) -> None:
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    async with session.post(url, json=body | options) as response:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {(await response.text())[:500]}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise ValueError(chunk["error"])
                if chunk["choices"]:
                    timing.chunks.append(time.perf_counter())
                timing.usage = chunk.get("usage") or timing.usage
    if not (timing.usage and timing.chunks):
        raise ValueError("The stream ended early")


def summarize(timings: list[Timing]) -> dict[str, Any]:
    errors = [timing.error for timing in timings if timing.error]
    if not (done := [(t, t.usage) for t in timings if t.usage and not t.error]):
        raise RuntimeError(f"Every request failed. The first: {errors[0]}")
    duration = max(t.chunks[-1] for t, _ in done) - min(t.sent for t in timings)
    inputs, outputs = (
        sum(u[key] for _, u in done) for key in ("prompt_tokens", "completion_tokens")
    )
    results = {
        "duration": duration,
        "completed": len(done),
        "failed": len(errors),
        "error": next(iter(errors), None),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    longer = [(t, u["completion_tokens"] - 1) for t, u in done if u["completion_tokens"] > 1]
    seconds = {
        "ttft": [t.chunks[0] - t.sent for t, _ in done],
        "tpot": [(t.chunks[-1] - t.chunks[0]) / later for t, later in longer],
        "itl": [b - a for t, _ in done for a, b in itertools.pairwise(t.chunks)],
        "e2el": [t.chunks[-1] - t.sent for t, _ in done],
    }
    for name, values in seconds.items():
        if values:
            results[f"mean_{name}_ms"] = 1e3 * float(np.mean(values))
            results |= {
                f"p{p}_{name}_ms": 1e3 * float(np.percentile(values, p)) for p in _PERCENTILES
            }
            results[f"median_{name}_ms"] = results[f"p50_{name}_ms"]
    return results
