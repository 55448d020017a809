"""Who may reach a server: web pages, names and keys. The guard is called directly."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.server.guards import Access, Guard

LOOPBACK, PUBLIC = Access(loopback_name="127.0.0.1"), Access()
ROUTES = [
    ("POST", "/v1/completions"),
    ("GET", "/v1/models"),
    ("GET", "/metrics"),
    ("GET", "/health"),
]
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}
MAY_READ = "access-control-allow-origin"


def ask(access, headers, method="POST", path="/v1/completions"):
    reached = []

    async def app(*arguments):
        reached.append(True)
        await Response()(*arguments)

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Guard(app, access))) as http:
            plain = {"Content-Type": "text/plain", **headers}
            return await http.request(method, f"http://127.0.0.1:8000{path}", headers=plain)

    response = asyncio.run(send())
    assert bool(reached) == (response.status_code == 200 and method != "OPTIONS")
    return response


@pytest.mark.parametrize("root", ["/llm", "llm/"])
def test_a_root_path_opens_no_way_around_the_key(root):
    access = Access(keys=["key"], root_path=root)
    for path in ("/health", "/ping", "/llm/health", "/llm/ping"):
        assert ask(access, {}, path=path).status_code == 200
    for path in ("/load", "/llm/load", "/llm", "/llm/", "/llm/llm/health", "/llmhealth"):
        assert ask(access, {}, path=path).status_code == 401
        assert ask(access, {"x-api-key": "wrong"}, path=path).status_code == 401
        assert ask(access, {"x-api-key": "key"}, path=path).status_code == 200
    refusal = ask(access, {"Origin": "null"}, path="/llm/v1/messages").json()
    assert refusal["error"]["type"] == "permission_error"


def check_refused(response):
    assert response.status_code == 403
    assert "--allowed-origins" in response.json()["error"]["message"]
    assert MAY_READ not in response.headers
    assert response.headers["x-request-id"]


@pytest.mark.parametrize("access", [LOOPBACK, PUBLIC], ids=["loopback", "public"])
@pytest.mark.parametrize(
    "origin",
    [
        *("https://else.example", "null", "http://192.0.2.1:8000", "chrome-extension://abc"),
        *("http://localhost.else.example", "http://127.0.0.1.else.example:8000", b"http://\xe9"),
    ],
)
def test_a_foreign_page_can_neither_use_nor_read_any_route(access, origin):
    for route in ROUTES:
        check_refused(ask(access, {"Origin": origin}, *route))
    check_refused(ask(access, {"Origin": origin, **PREFLIGHT}, "OPTIONS"))


@pytest.mark.parametrize(
    "host",
    [
        "else.example",
        "else.example.:8000",
        "localhost.else.example",
        "127.0.0.1.else.example",
        "notlocalhost",
    ],
)
def test_a_page_that_points_its_name_at_the_server_is_refused(host):
    for route in ROUTES:
        check_refused(ask(LOOPBACK, {"Host": host}, *route))
    check_refused(ask(PUBLIC, {"Host": host, "Origin": f"http://{host}"}))


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LocalHost.:9000", "127.0.0.1:9000", "[::1]:8000", "[::1]", "0.0.0.0:8000"),
        *("192.0.2.1:9000", "llm.localhost", "host.docker.internal:8000", ""),
    ],
)
def test_programs_reach_a_loopback_server_directly_or_through_a_tunnel(host):
    assert ask(LOOPBACK, {"Host": host}).status_code == 200


def test_a_server_answers_to_the_name_it_was_given_and_a_public_one_to_any():
    assert ask(Access(loopback_name="Box"), {"Host": "box:8000"}).status_code == 200
    for route in ROUTES:
        assert ask(PUBLIC, {"Host": "llm.default.svc:8000"}, *route).status_code == 200


@pytest.mark.parametrize(
    "origin", ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:80"]
)
def test_local_pages_may_use_it_unless_the_flag_names_others(origin):
    assert ask(LOOPBACK, {"Origin": origin}).headers[MAY_READ] == origin
    for origins in ([], ["https://app.example"]):
        check_refused(ask(Access(origins=origins), {"Origin": origin}))


def test_an_allowed_origin_opens_its_page_and_its_name_but_still_needs_the_key():
    page = {"Origin": "https://app.example:8443"}
    access = Access(["key"], "127.0.0.1", [page["Origin"]])
    key = {"Authorization": "Bearer key"}
    for headers, method, status in (
        (PREFLIGHT, "OPTIONS", 200),
        ({}, "POST", 401),
        (key, "POST", 200),
    ):
        response = ask(access, page | headers, method)
        assert (response.status_code, response.headers[MAY_READ]) == (status, page["Origin"])
    assert ask(access, key | {"Host": "app.example"}).status_code == 200  # from a reverse proxy
    check_refused(ask(access, key | {"Host": "else.example"}))
    check_refused(ask(access, key | {"Origin": "https://app.example"}))


def test_a_star_opens_every_page_and_name():
    headers = {"Origin": "null", "Host": "else.example"}
    assert ask(Access((), "127.0.0.1", ["*"]), headers).headers[MAY_READ] == "*"


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_refused_before_the_model_loads(origin, capsys):
    assert main(["serve", "/absent", f'--allowed-origins=["{origin}"]']) == 1
    assert "--allowed-origins takes" in capsys.readouterr().err
