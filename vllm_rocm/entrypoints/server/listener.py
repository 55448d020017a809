"""Runs an app on uvicorn, behind the guard, until a signal comes or an engine dies."""

import asyncio
import gc
import ipaddress
import signal
import socket
import ssl
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp

from vllm_rocm import envs
from vllm_rocm.entrypoints.server.app import build_app
from vllm_rocm.entrypoints.server.guards import Access, Guard
from vllm_rocm.entrypoints.server.open_files import allow_many_streams
from vllm_rocm.entrypoints.server.service import Service
from vllm_rocm.kv_transfer_config import Address
from vllm_rocm.logger import logger

_GRACE_SECONDS = 1.0  # for errors to reach their clients, and a probe to see health fail


class Backend(NamedTuple):
    app: ASGIApp
    death: Future[str]  # why it can serve no more


@contextmanager
def one_engine(start: Callable[[], Service]) -> Iterator[Backend]:
    service = start()
    try:
        yield Backend(build_app(service), service.engine.death)
    finally:
        service.engine.shutdown()


def serve(args: Namespace, backend: AbstractContextManager[Backend]) -> None:
    """What can fail quickly is tried before `backend` is entered, which loads the model."""
    env = envs.read()
    host = args.host or env.host
    access = Access(
        keys=args.api_key or list(filter(None, [env.api_key])),
        origins=args.allowed_origins,
        methods=args.allowed_methods,
        headers=args.allowed_headers,
        credentials=args.allow_credentials,
        root_path=args.root_path,
    )
    _check_tls(args)
    with closing(bound(host, args.port)) as listener, backend as (app, death):
        address, port = listener.getsockname()[:2]
        if ipaddress.ip_address(address).is_loopback:
            access = replace(access, loopback_name=host)
        config = uvicorn.Config(
            Guard(app, access),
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
        logger.info("Listening on %s", url_of(address, port, tls=bool(args.ssl_certfile)))
        run(uvicorn.Server(config), listener, death)
        if death.done():
            raise RuntimeError(death.result())


def run(server: uvicorn.Server, listener: socket.socket, death: Future[str]) -> None:
    allow_many_streams()
    gc.freeze()
    asyncio.run(_until_stopped(server, listener, death))


async def _until_stopped(
    server: uvicorn.Server, listener: socket.socket, death: Future[str]
) -> None:
    serving = asyncio.ensure_future(server.serve([listener]))
    died: asyncio.Future[Any] = asyncio.shield(asyncio.wrap_future(death))
    await asyncio.wait([serving, died], return_when=asyncio.FIRST_COMPLETED)
    if died.done():
        await asyncio.sleep(_GRACE_SECONDS)
        server.should_exit, server.config.timeout_graceful_shutdown = True, 1
    await serving
    if cut_short := server.server_state.tasks:
        await asyncio.wait(cut_short, timeout=_GRACE_SECONDS)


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
