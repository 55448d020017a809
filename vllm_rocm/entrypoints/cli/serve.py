"""Serve a model over OpenAI's API."""

import argparse
import json
from functools import partial

from vllm_rocm import checks, envs
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive

# vLLM's other flags.
_ALWAYS_SO = ("enable-request-id-headers", "enable-prompt-tokens-details", "disable-fastapi-docs")
IGNORED_FLAGS = ("max_log_len", "api_server_count", "disable_frontend_multiprocessing")
LACKING_FLAGS: dict[str, tuple[str, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "per_request_spec_decode_metrics": ("none", "summary"),
    "root_path": ("",),
    "config": (),
    "lora_modules": (),
    "middleware": (),
    "uds": (),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(disable_log_stats=False)
    service_flags.add(parser)
    add = parser.add_argument
    add("--host", help="Default: VLLM_ROCM_HOST, or else loopback.")
    add("--port", type=natural, default=8000, help="0 takes a free one.")
    add("--api-key", nargs="+", help="Any of these opens every route. Default: VLLM_API_KEY.")
    for name in ("origins", "methods", "headers"):
        add(f"--allowed-{name}", type=json_list, default=["*"], help="For CORS, as a JSON list.")
    add("--allow-credentials", action="store_true")
    for name in ("keyfile", "certfile", "ca-certs"):
        add(f"--ssl-{name}")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help="2 demands a client's.")
    add("--max-queued-sequences", type=positive, default=16384, help="Beyond these comes a 429.")
    add("--shutdown-timeout", type=natural, default=30, help="Seconds that requests get to end.")
    levels = ("critical", "error", "warning", "info", "debug", "trace")
    add("--uvicorn-log-level", choices=levels, default="info")
    add("--disable-uvicorn-access-log", action="store_true")
    add("--listen-fd", type=natural, help=argparse.SUPPRESS)  # a bound socket, from a fleet
    for name in _ALWAYS_SO:
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    for name in (*IGNORED_FLAGS, *LACKING_FLAGS):
        action = "store_true" if name.startswith("disable") else "store"
        add("--" + name.replace("_", "-"), action=action, default=None, help=argparse.SUPPRESS)


def json_list(value: str) -> list[str]:
    names = json.loads(value)
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError
    return names


def run(args: argparse.Namespace) -> int:
    from vllm_rocm.entrypoints.openai.serving import serve  # the offline API does without uvicorn

    given = {name: getattr(args, name) for name in (*IGNORED_FLAGS, *LACKING_FLAGS)}
    checks.known_options(given, (), IGNORED_FLAGS, LACKING_FLAGS)
    replicas = service_flags.take_replicas(args)
    engine_args, options = service_flags.read(args)
    if replicas == 1:
        serve(args, partial(service_flags.start, engine_args, options))
    else:
        _serve_replicas(args, replicas, engine_args)
    return 0


def _serve_replicas(args: argparse.Namespace, replicas: int, engine_args: EngineArgs) -> None:
    from vllm_rocm.entrypoints.openai.fleet import Fleet, gpu_shares, is_loopback

    env = envs.read()
    host = args.host or env.host
    if args.ssl_certfile or engine_args.kv_transfer_config:
        raise ValueError("--data-parallel-size takes neither TLS nor --kv-transfer-config")
    if (args.api_key or env.api_key) and not is_loopback(host):
        raise ValueError(
            "No key guards the router's own routes, by which anybody could add a server that sees "
            "every request. Keep it on loopback, behind a proxy that passes on only /v1."
        )
    service_flags.for_replicas(engine_args)
    shares = gpu_shares(replicas, engine_args.tensor_parallel_size)
    with Fleet(host, args.port, args.shutdown_timeout) as fleet:
        words = [*args.words, "--data-parallel-size=1"]
        urls = [fleet.add_server(words, share) for share in shares]
        origins = [each for each in args.allowed_origins if each != "*"]
        fleet.route(
            ["--policy=cache_aware", "--worker-urls", *urls, "--cors-allowed-origins", *origins]
        )
