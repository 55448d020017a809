"""Real servers on loopback."""

import json
import os
import re
import select
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

SMALL = ["--dtype=float32", "--num-gpu-blocks-override=512", "--max-num-seqs=32"]
SECRET = "only for these tests"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)
    return found


def children_of(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def descendants(root):
    """Their command lines, by process id."""
    parents, found = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            words = (folder / "cmdline").read_text(errors="replace")
            parents.setdefault(parent, {})[int(folder.name)] = words
    waiting = [root]
    while waiting:
        found |= (children := parents.get(waiting.pop(), {}))
        waiting += children
    return found


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def listening(pid):
    """The addresses of its TCP sockets that take connections."""
    links = (os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir())
    inodes = {link[8:-1] for link in links if link.startswith("socket:")}
    tables = (Path(f"/proc/{pid}/net/{kind}") for kind in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    found = [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]
    return ["127.0.0.1" if address.endswith("0100007F") else address for address in found]


def strict_json(text):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


def events_in(text):
    """Either each is named for its type, or the last is `[DONE]`."""
    if text.startswith("event: "):
        named = [each.split("\ndata: ") for each in text.split("\n\n")[:-1]]
        events = [strict_json(data) for _, data in named]
        assert [name for name, _ in named] == [f"event: {each['type']}" for each in events]
        return events
    *events, end = (line[6:] for line in text.split("\n\n") if line)
    assert end == "[DONE]"
    return list(map(strict_json, events))


def self_signed(folder):
    """A server's TLS flags, and a client's context that trusts its certificate."""
    key, certificate = folder / "key.pem", folder / "cert.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    return flags, ssl.create_default_context(cafile=certificate)


class Server:
    def __init__(self, process, log, key, verify):
        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Listening on (\S+)", log.read_text())

        self.process, self.log, self.url = process, log, wait_until(address, 300)[1]
        self.engine_pid = children_of(process.pid)[0]  # of a fleet: its first replica
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=120,
            trust_env=False,
            verify=verify,
        )
        import anthropic  # the other helpers do without these two
        import openai

        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, route, status=200, **body):
        response = self.http.post(route, content=json.dumps(body))
        assert response.status_code == status, response.text
        if status == 200 and body.get("stream"):
            return events_in(response.text)
        return strict_json(response.content.decode())

    def metric(self, name):
        found = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", self.http.get("/metrics").text, re.M)
        assert found, name
        return sum(map(float, found))


@contextmanager
def serving(folder, model, *flags, key="key", verify=True, command=("vllm_rocm", "serve")):
    log = folder / "server.log"
    with log.open("w") as output:
        words = [sys.executable, "-m", *command, "--model", model, "--port=0", *SMALL, *flags]
        process = subprocess.Popen(words, stdout=output, stderr=output)
    try:
        yield Server(process, log, key, verify)
    finally:
        process.kill()
        process.wait()


@contextmanager
def cutting_proxy(port, after, then=lambda: None):
    """The port of a relay to that one, for one connection. It passes so many bytes of the reply."""

    def relay(listener):
        with (
            suppress(OSError),
            listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", port)) as far,
        ):
            left = after
            while left:
                for end in select.select([near, far], [], [])[0]:
                    if not (data := end.recv(left)):
                        return
                    (far if end is near else near).sendall(data)
                    left -= len(data) * (end is far)
            then()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        yield listener.getsockname()[1]
