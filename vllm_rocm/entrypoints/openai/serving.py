"""Runs the app on uvicorn until a signal comes or the engine dies."""

import asyncio
import gc
import signal
import socket
import ssl
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing

import uvicorn

from vllm_rocm import envs
from vllm_rocm.entrypoints.openai.app import build_app
from vllm_rocm.entrypoints.openai.service import Service
from vllm_rocm.kv_transfer_config import Address
from vllm_rocm.logger import logger

_LAST_WORDS_SECONDS = 1.0  # for errors to reach their clients, and a probe to see health fail


def serve(args: Namespace, start: Callable[[], Service]) -> None:
    """What can fail quickly is tried before the model loads."""
    env = envs.read()
    host, keys = args.host or env.host, args.api_key or list(filter(None, [env.api_key]))
    if not all(keys):
        raise ValueError("--api-key must not be empty")
    _check_tls(args)
    inherited = args.listen_fd is not None
    listener = socket.socket(fileno=args.listen_fd) if inherited else bound(host, args.port)
    with closing(listener):
        service = start()
        cors = {
            "allow_origins": args.allowed_origins,
            "allow_methods": args.allowed_methods,
            "allow_headers": args.allowed_headers,
            "allow_credentials": args.allow_credentials,
        }
        config = uvicorn.Config(
            build_app(service, keys, cors),
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            ssl_keyfile=args.ssl_keyfile,
            ssl_certfile=args.ssl_certfile,
            ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=args.ssl_cert_reqs,
            timeout_graceful_shutdown=args.shutdown_timeout,
            ws="none",
        )
        # uvicorn raises the signal that stopped it once more, when it is done.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        listener.listen(config.backlog)
        logger.info(
            "Listening on %s", url_of(*listener.getsockname()[:2], tls=bool(args.ssl_certfile))
        )
        gc.freeze()
        try:
            asyncio.run(_until_stopped(uvicorn.Server(config), listener, service))
        finally:
            service.engine.shutdown()


async def _until_stopped(server: uvicorn.Server, listener: socket.socket, service: Service) -> None:
    serving = asyncio.ensure_future(server.serve([listener]))
    died = asyncio.shield(asyncio.wrap_future(service.engine._router.died))
    await asyncio.wait([serving, died], return_when=asyncio.FIRST_COMPLETED)
    if died.done():
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        server.should_exit, server.config.timeout_graceful_shutdown = True, 1
    await serving
    if cut_short := server.server_state.tasks:
        await asyncio.wait(cut_short, timeout=_LAST_WORDS_SECONDS)
    if died.done():
        raise service.engine._router.error()


def url_of(host: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{Address(host, port)}"


def bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise OSError(f"Cannot listen on {host}, port {port}: {error}") from None
    return listener


def _check_tls(args: Namespace) -> None:
    if not args.ssl_certfile:
        if args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs:
            raise ValueError("The other --ssl flags need --ssl-certfile")
        return
    context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile and --ssl-keyfile"
    try:
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        if args.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(args.ssl_ca_certs)
    except OSError as error:
        raise OSError(f"{flags} did not load: {error}") from None
