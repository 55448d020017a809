"""The figures of `bench serve`, under the keys of vLLM's result files."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_rocm.entrypoints.cli.bench_client import Timing

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between chunks",
    "e2el": "Whole request",
    "client_queue_time": "Wait for a place",
    "e2el_including_client_queue": "Request and its wait",
}
PERCENTILES = (50.0, 90.0, 99.0)  # a file of format 1 always has these


def summarize(
    timings: list[Timing], percentiles: Sequence[float] = (), limits: dict[str, float] | None = None
) -> dict[str, Any]:
    """Failed requests are counted, and have no part in any latency or number of tokens."""
    errors = [timing.error for timing in timings if timing.error]
    if not (done := [timing for timing in timings if not timing.error]):
        raise RuntimeError(f"Every request failed. The first: {errors[0]}")
    start = min(t.sent for t in timings)
    duration = max(t.chunks[-1] for t in done) - start
    inputs, outputs = sum(t.input_len for t in done), sum(t.output_len for t in done)
    latencies = list(map(_latencies_ms, done))
    good = sum(
        all(value <= limit for name, limit in (limits or {}).items() for value in each[name])
        for each in latencies
    )
    results = {
        "duration": duration,
        "completed": len(done),
        "failed": len(errors),
        "error": next(iter(errors), None),
        "error_counts": dict(Counter(errors).most_common()),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if limits else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        **_peaks(done, start),
    }
    for name in LATENCIES:
        values = np.array([value for each in latencies for value in each[name]] or [0.0])
        figures = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        figures |= {f"p{p:g}": np.percentile(values, p) for p in (*PERCENTILES, *percentiles)}
        results |= {f"{key}_{name}_ms": float(value) for key, value in figures.items()}
    return results


def _latencies_ms(timing: Timing) -> dict[str, list[float]]:
    first, last, later_tokens = timing.chunks[0], timing.chunks[-1], timing.output_len - 1
    seconds = {
        "ttft": [first - timing.sent],
        "tpot": [(last - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [b - a for a, b in itertools.pairwise(timing.chunks)],
        "e2el": [last - timing.sent],
        "client_queue_time": [timing.sent - timing.due],
        "e2el_including_client_queue": [last - timing.due],
    }
    return {name: [1e3 * value for value in values] for name, values in seconds.items()}


def _peaks(done: list[Timing], start: float) -> dict[str, float]:
    """Over the whole seconds of the run."""
    tokens, requests = defaultdict[int, float](float), Counter[int]()
    for timing in done:
        requests.update(range(int(timing.sent - start), int(timing.chunks[-1] - start) + 1))
        for moment in timing.chunks:
            tokens[int(moment - start)] += timing.output_len / len(timing.chunks)
    return {
        "max_output_tokens_per_s": max(tokens.values()),
        "max_concurrent_requests": max(requests.values()),
    }


def show(results: dict[str, Any], names: Sequence[str], percentiles: Sequence[float]) -> None:
    print(
        f"{results['completed']} requests in {results['duration']:.2f} s, "
        f"{results['failed']} failed\n"
        f"Throughput: {results['request_throughput']:.2f} requests/s, "
        f"{results['output_throughput']:.1f} output tokens/s, "
        f"{results['total_token_throughput']:.1f} total tokens/s"
    )
    if results["request_goodput"] is not None:
        print(f"Goodput: {results['request_goodput']:.2f} requests/s")
    for name in names:
        keys = ("mean", *(f"p{p:g}" for p in percentiles))
        figures = "".join(f"{key:>6} {results[f'{key}_{name}_ms']:8.1f}" for key in keys)
        print(f"{LATENCIES[name] + ', ms:':28}{figures}")
    for error, count in itertools.islice(results["error_counts"].items(), 10):
        print(f"{count} failed: {error}")
