"""Serve a model over OpenAI's API."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.cli.parsing import check_with
from vllm_rocm.entrypoints.cli.shared_flags import natural, positive
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.option_flags import add_other_flags

# vLLM's other flags.
_ALWAYS_ON = (
    *("enable-request-id-headers", "enable-prompt-tokens-details"),
    *("enable-server-load-tracking", "disable-fastapi-docs"),
)
_IGNORED_SWITCHES = ("disable_frontend_multiprocessing", "enable_log_outputs")
IGNORED_FLAGS = (
    *("max_log_len", "api_server_count", "disable_access_log_for_endpoints"),
    *_IGNORED_SWITCHES,
)
LACKING_FLAGS: dict[str, tuple[Any, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "per_request_spec_decode_metrics": ("none", "summary"),
    "enable_force_include_usage": (False,),
    "return_tokens_as_token_ids": (False,),
    "trust_request_chat_template": (False,),
    "tool_parser_plugin": ("",),
    "tool_server": (),
    "headless": (False,),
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
    pages = "The web pages that may use the server, as a JSON list. Default: those on localhost."
    add("--allowed-origins", type=json_list, help=pages)
    for name in ("methods", "headers"):
        add(f"--allowed-{name}", type=json_list, default=["*"], help="For CORS, as a JSON list.")
    add("--allow-credentials", action="store_true")
    for name in ("keyfile", "certfile", "ca-certs"):
        add(f"--ssl-{name}")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help="2 demands a client's.")
    add("--max-queued-sequences", type=positive, default=16384, help="Beyond these comes a 429.")
    add("--shutdown-timeout", type=natural, default=30, help="Seconds that requests get to end.")
    add("--root-path", default="", help="The prefix under which a proxy shows the server.")
    add("--enable-tokenizer-info-endpoint", action="store_true")
    levels = ("critical", "error", "warning", "info", "debug", "trace")
    add("--uvicorn-log-level", choices=levels, default="info")
    add("--disable-uvicorn-access-log", action="store_true")
    for name in _ALWAYS_ON:
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    add_other_flags(parser, IGNORED_FLAGS, LACKING_FLAGS, _IGNORED_SWITCHES)
    check_with(parser, LACKING_FLAGS, _check_other)


def _check_other(name: str, value: Any) -> None:
    checks.known_options({name: value}, (), IGNORED_FLAGS, LACKING_FLAGS)


def json_list(value: str) -> list[str]:
    names = json.loads(value)
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError
    return names


def read(args: argparse.Namespace) -> tuple[EngineArgs, Callable[[EngineArgs], Service]]:
    """The engine's options, and what starts a service with them or with a replica's."""
    for name in IGNORED_FLAGS:
        _check_other(name, getattr(args, name))
    engine_args, options = service_flags.read(args)
    return engine_args, partial(service_flags.start, options=options)


def run(args: argparse.Namespace) -> int:
    # The offline API does without uvicorn.
    from vllm_rocm.entrypoints.server.listener import one_engine, serve

    replicas = service_flags.take_replicas(args)
    engine_args, start = read(args)
    if replicas == 1:
        serve(args, one_engine(partial(start, engine_args)))
    elif engine_args.kv_transfer_config:
        raise ValueError("--data-parallel-size does not go with --kv-transfer-config")
    else:
        from vllm_rocm.entrypoints.server.fleet.launch import fleet

        serve(args, fleet([service_flags.for_replicas(engine_args)] * replicas, start))
    return 0
