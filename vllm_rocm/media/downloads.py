"""Fetches the URLs that a request names, without letting it reach into the host's network."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from yarl import URL

from vllm_rocm.media.pictures import MAX_BYTES
from vllm_rocm.version import __version__

MAX_SECONDS, MAX_BYTES_IN_ALL = 30, 2**26  # for all the URLs of one request
MAX_REDIRECTS = 5
_CONNECTIONS = 4  # of one request
_HEADERS = {"User-Agent": f"vllm_rocm/{__version__}", "Accept-Encoding": "identity"}
_NAT64, _UNICAST = ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("2000::/3")
# Python may call them global: a tunnel to any IPv4 address, and two of clouds' own services.
_INNER = [*map(ipaddress.ip_network, ("2002::/16", "192.0.0.0/24", "168.63.129.16"))]
_lookups = ThreadPoolExecutor(32)  # a slow one must not take a thread of the event loop's


def is_public(address: str) -> bool:
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:  # such as 127.1, which sockets take
        return False
    if ip in _NAT64:
        ip = ipaddress.IPv4Address(ip.packed[-4:])
    is_plain = ip.version == 4 or ip in _UNICAST  # so none that has an IPv4 address mapped into it
    return is_plain and ip.is_global and not ip.is_multicast and all(ip not in n for n in _INNER)


def _not_public(host: str) -> ValueError:
    return ValueError(f"{host[:200]!r} has no public address. Name it in allowed_media_domains")


class _Resolver(aiohttp.abc.AbstractResolver):
    """The connection goes to what it returns, so a name cannot change its address in between."""

    def __init__(self, takes_any: bool) -> None:
        self._takes_any = takes_any

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[Any]:
        lookup = _lookups.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        found = [
            {"hostname": host, "host": ip, "port": port, "family": kind, "proto": 0, "flags": flags}
            for kind, _, _, _, (ip, *_) in await asyncio.wrap_future(lookup)
            if self._takes_any or is_public(str(ip))
        ]
        if not found:
            raise _not_public(host)
        return found

    async def close(self) -> None:
        pass


class Download:
    """For one request. Errors name only the host, since the rest of a URL may be a secret."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._hosts = {host.lower().strip("[]").removesuffix(".") for host in allowed_hosts}
        self._bytes_left = MAX_BYTES_IN_ALL

    async def of(self, urls: Collection[str]) -> dict[str, bytes]:
        async with aiohttp.ClientSession(  # it reads neither proxy variables nor .netrc
            connector=aiohttp.TCPConnector(
                resolver=_Resolver(bool(self._hosts)), limit=_CONNECTIONS
            ),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        ) as session:
            tasks = [asyncio.ensure_future(self._get(session, url)) for url in urls]
            try:
                done, _ = await asyncio.wait(
                    tasks, timeout=MAX_SECONDS, return_when=asyncio.FIRST_EXCEPTION
                )
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        files = {url: task.result() for url, task in zip(urls, tasks, strict=True) if task in done}
        if len(files) < len(urls):
            raise ValueError(f"The images did not arrive in {MAX_SECONDS} seconds")
        return files

    async def _get(self, session: aiohttp.ClientSession, location: str) -> bytes:
        url = URL()
        for _ in range(MAX_REDIRECTS + 1):
            url = self._checked(url, location)
            failure = f"An image could not be fetched from {str(url.host)[:200]!r}"
            try:
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status == 200:
                        return await self._body(reply)
                    location = reply.headers.get("Location", "")
                    if reply.status not in (301, 302, 303, 307, 308) or not location:
                        raise ValueError(f"{failure}: status {reply.status}")
            except (aiohttp.ClientError, OSError, UnicodeError) as error:
                raise ValueError(f"{failure}: {type(error).__name__}") from None
        raise ValueError(f"{failure}: more than {MAX_REDIRECTS} redirects")

    def _checked(self, base: URL, location: str) -> URL:
        try:
            # Quoting it anew would break the signature of a signed URL.
            is_quoted = location.isascii() and location.isprintable() and " " not in location
            url = base.join(URL(location, encoded=is_quoted))
            host, names = url.raw_host, (url.raw_host, url.host)
            is_valid = url.scheme.lower() in ("http", "https") and url.port
        except ValueError:
            host = None
        if not (host and is_valid):
            raise ValueError("An image's URL, or its redirect, is not a valid http or https URL")
        if self._hosts:
            if self._hosts.isdisjoint(str(name).lower().removesuffix(".") for name in names):
                raise ValueError(f"{host[:200]!r} is not among allowed_media_domains")
        elif (":" in host or host.replace(".", "").isdigit()) and not is_public(host):
            raise _not_public(host)  # aiohttp asks no resolver about an address
        return url

    async def _body(self, reply: aiohttp.ClientResponse) -> bytes:
        data = bytearray()
        async for piece in reply.content.iter_any():
            data += piece
            self._bytes_left -= len(piece)
            if max(len(data), reply.content_length or 0) > MAX_BYTES or self._bytes_left < 0:
                raise ValueError(
                    f"An image's file may have {MAX_BYTES >> 20} MiB, and those that a request "
                    f"fetches {MAX_BYTES_IN_ALL >> 20} MiB in all"
                )
        return bytes(data)
