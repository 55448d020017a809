"""Load a running server with streamed requests, and report its throughput and latencies."""

import argparse
import asyncio
import json
import math
import random
import time
from pathlib import Path
from typing import Any

from vllm_rocm import checks, envs
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli import bench_figures, bench_results, bench_workload
from vllm_rocm.entrypoints.cli.bench_client import Client
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive
from vllm_rocm.entrypoints.server.open_files import allow_many_streams
from vllm_rocm.text.tokenizer import load_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", help="Default: http://HOST:PORT.")
    add("--host", default="127.0.0.1")
    add("--port", type=natural, default=8000)
    add("--backend", choices=["vllm", "openai", "openai-chat"], default="openai")
    add("--endpoint", help="Default: /v1/completions, or /v1/chat/completions for openai-chat.")
    add("--model", help="Default: the first that the server lists.")
    add("--served-model-name", help="The name in requests. Default: the model.")
    add("--api-key", help="Default: VLLM_API_KEY.")
    add("--request-rate", type=float, default=math.inf, help="A second, at random intervals.")
    add("--max-concurrency", type=positive)
    bench_workload.add_request_flags(parser)
    add("--tokenizer", help="For chats and ShareGPT. Default: the model's.")
    add("--trust-remote-code", action="store_true", help="The tokenizer's code may run.")
    add("--vocab-size", type=positive, help="Of random ids. Default: --tokenizer's, or 32000.")
    add("--ignore-eos", action="store_true", help="It is always on for random prompts.")
    add("--temperature", type=float, help="Default: the server's.")
    add("--extra-body", type=json.loads, default={}, help="More fields for each request, as JSON.")
    add("--seed", type=int, default=0)
    add("--percentile-metrics", type=_latencies, default="ttft,tpot,itl,e2el", help="To print.")
    add("--metric-percentiles", type=_percentiles, default=bench_figures.PERCENTILES)
    add("--goodput", type=_limit, nargs="+", default=[], metavar="NAME:MS", help="Latency limits.")
    add("--save-result", action="store_true", help="Write the results, under a name with the time.")
    add("--result-filename", help="Write them under this name.")
    add("--result-dir", type=Path, help="Write them in this folder, which is made if need be.")
    add("--output-json", type=bench_results.writable, help="Write them to this path.")


def _latencies(text: str) -> list[str]:
    if not set(names := text.split(",")) <= bench_figures.LATENCIES.keys():
        raise argparse.ArgumentTypeError(f"choose from {','.join(bench_figures.LATENCIES)}")
    return names


def _percentiles(text: str) -> list[float]:
    return [_number(each, 100) for each in text.split(",")]


def _limit(text: str) -> tuple[str, float]:
    name, _, milliseconds = text.partition(":")
    if name not in ("ttft", "tpot", "e2el") or not milliseconds:
        raise argparse.ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS")
    return name, _number(milliseconds, math.inf)


def _number(text: str, high: float) -> float:
    try:
        return checks.number("", float(text), 0, high)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number in [0, {high:g}]") from None


def checked_client(args: argparse.Namespace) -> Client:
    """Checks all that can be checked without the server."""
    checks.number("--request-rate", args.request_rate, 0, math.inf, above_low=True)
    checks.number("--random-range-ratio", args.random_range_ratio, 0, 1)
    checks.number("--temperature", args.temperature or 0, 0, math.inf)
    if not isinstance(args.extra_body, dict):
        raise checks.invalid("--extra-body", "a JSON object", args.extra_body)
    if not bench_workload.uses_sharegpt(args) and args.dataset_path:
        raise ValueError("--dataset-name random takes no --dataset-path")
    chats = args.backend == "openai-chat"
    route = "/v1/chat/completions" if chats else "/v1/completions"
    endpoint = "/" + (args.endpoint or route).strip("/")
    host = f"[{args.host}]" if ":" in args.host.partition("[")[0] else args.host
    base = (args.base_url or f"http://{host}:{args.port}").rstrip("/")
    url = (base.removesuffix("/v1") if endpoint.startswith("/v1/") else base) + endpoint
    client = Client(url, args.api_key or envs.read().api_key, args.max_concurrency)
    if client.chats != chats or not url.endswith("/completions"):
        raise ValueError(
            f"--endpoint {endpoint} does not fit --backend {args.backend}: openai-chat posts to "
            "/v1/chat/completions, and the others to /v1/completions"
        )
    return client


def run(args: argparse.Namespace) -> int:
    client, date = checked_client(args), time.strftime("%Y%m%d-%H%M%S")
    cards = asyncio.run(client.models())
    name = args.served_model_name or args.model or next(iter(cards))
    card = cards.get(name, {})
    model = args.model or card.get("root") or name
    requests = _requests(args, model, client.chats)
    bench_workload.check_lengths(requests, card.get("max_model_len") or math.inf)
    paths = [path for path in (args.output_json, _result_path(args, model, date)) if path]

    fields = {"model": name, "ignore_eos": args.ignore_eos or not args.dataset_path}
    if args.temperature is not None:
        fields["temperature"] = args.temperature
    fields |= args.extra_body
    allow_many_streams()
    asyncio.run(client.warm_up(requests[0], fields, args.num_warmups))
    timings = asyncio.run(client.load(requests, fields, args.request_rate, args.seed))

    results = bench_figures.summarize(timings, args.metric_percentiles, dict(args.goodput))
    bench_figures.show(results, args.percentile_metrics, args.metric_percentiles)
    for path in paths:
        bench_results.write(path, _settings(args, model, date) | results)
    if results["failed"]:
        raise RuntimeError(f"{results['failed']} requests failed. The first: {results['error']}")
    return 0


def _requests(args: argparse.Namespace, model: str, chats: bool) -> list[BenchRequest]:
    rng = random.Random(args.seed)
    if not (chats or args.dataset_path or args.tokenizer):
        return bench_workload.random_requests_for(args, rng, args.vocab_size or 32000)
    try:
        source = EngineArgs(args.tokenizer or model, trust_remote_code=args.trust_remote_code)
        tokenizer = load_tokenizer(source)
    except ValueError as error:  # whose own advice is for an engine
        cause = error.__cause__ or error
        raise ValueError(f"No tokenizer loaded, so name one with --tokenizer: {cause}") from None
    if args.dataset_path:
        return bench_workload.sharegpt_requests(
            rng, tokenizer, args.dataset_path, args.num_prompts, args.output_len
        )
    if chats:
        return bench_workload.random_chats_for(args, rng, tokenizer)
    return bench_workload.random_requests_for(args, rng, args.vocab_size or tokenizer.vocab_size)


def _result_path(args: argparse.Namespace, model: str, date: str) -> Path | None:
    if not (args.result_filename or args.result_dir or (args.save_result and not args.output_json)):
        return None
    limit = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    name = f"{args.backend}-{args.request_rate}qps{limit}-{Path(model).name}-{date}.json"
    path = Path(args.result_dir or "", args.result_filename or name)
    path.parent.mkdir(parents=True, exist_ok=True)
    existed = path.exists()
    path.open("a").close()  # so that a path that cannot be written fails before the run
    if not existed:
        path.unlink()
    return path


def _settings(args: argparse.Namespace, model: str, date: str) -> dict[str, Any]:
    return {
        "date": date,
        "backend": args.backend,
        "endpoint_type": args.backend,
        "label": None,
        "model_id": model,
        "tokenizer_id": args.tokenizer or model,
        "num_prompts": args.num_prompts,
        "request_rate": "inf" if args.request_rate == math.inf else args.request_rate,
        "burstiness": 1.0,
        "max_concurrency": args.max_concurrency,
    }
