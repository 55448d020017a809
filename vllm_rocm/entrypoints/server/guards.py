"""What stands between the network and the routes: who may ask, and request ids."""

import ipaddress
import re
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_rocm.entrypoints.server.bodies import error_response, route_of
from vllm_rocm.entrypoints.server.protocols.errors import ApiError

_OPEN_PATHS = ("/health", "/ping", "/metrics")
_PLAIN_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[^/\s*]*")
_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
# Nobody can register these. The last two are what containers call the machine that runs them.
_LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.docker\.internal|host\.containers\.internal")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    loopback_name: str | None = None  # how `--host` gave the address, if that is on loopback
    origins: Sequence[str] | None = None  # None: the pages of the browser's own machine
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    credentials: bool = False
    root_path: str = ""  # under which a proxy shows the server

    def __post_init__(self) -> None:
        if not all(self.keys):
            raise ValueError("--api-key must not be empty")
        for origin in self.origins or ():
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"--allowed-origins takes the likes of https://app.example, not {origin!r}"
                )


class Guard:
    """Plain ASGI: Starlette's own kind of middleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._keys = app, [key.encode() for key in access.keys]
        self._root = f"/{access.root_path.strip('/')}".rstrip("/")
        origins = access.origins or ()
        self._takes_any_name = access.loopback_name is None or "*" in origins
        self._names = {_name_in(each.partition("://")[2]) for each in origins}
        self._names.add(_name_in(access.loopback_name or ""))
        # Outside the key's check, since a browser's preflight carries none.
        self._cors = CORSMiddleware(
            self._check_key,
            allow_origins=origins,
            allow_origin_regex=_LOCAL_PAGE.pattern if access.origins is None else None,
            allow_methods=access.methods,
            allow_headers=access.headers,
            allow_credentials=access.credentials,
            expose_headers=["x-request-id"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if root := self._root:  # a proxy may or may not have stripped it
            path = scope["path"] if scope["path"].startswith(f"{root}/") else root + scope["path"]
            scope = {**scope, "path": path, "root_path": root}
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        refusal = self._refusal(headers)
        app = error_response(ApiError(403, refusal), scope) if refusal else self._cors
        await app(scope, receive, send_with_id)

    def _refusal(self, headers: Headers) -> str | None:
        """CORS alone only hides the reply from a page, after its request has run."""
        # An origin that equals the Host is no exception: a page that rebinds its name has one.
        if (origin := headers.get("origin")) and not self._cors.is_allowed_origin(origin):
            return f"Pages of {origin[:200]!r} may not use this server. See --allowed-origins"
        if not self._answers_to(name := _name_in(headers.get("host", ""))):
            return (
                f"This server is on loopback, and does not answer to the name {name[:200]!r}. "
                "Add the URL that has this name to --allowed-origins"
            )
        return None

    def _answers_to(self, name: str) -> bool:
        """A page can point its own name at loopback, and then reads with no Origin at all."""
        if self._takes_any_name or not name or name in self._names or _LOCAL_NAME.fullmatch(name):
            return True
        try:
            ipaddress.ip_address(name)  # unlike a name, it cannot be pointed elsewhere
        except ValueError:
            return False
        return True

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self._keys and route_of(scope) not in _OPEN_PATHS and not self._has_key(scope):
            app = error_response(ApiError(401, "The API key is missing or wrong"), scope)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(
            secrets.compare_digest(each.encode("latin-1"), key)
            for each in given
            for key in self._keys
        )


def _name_in(host: str) -> str:
    """Without the port, an IPv6 address's brackets, or a name's last dot."""
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
