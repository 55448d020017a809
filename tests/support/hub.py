"""A model hub on loopback, which fails when it is told to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

DROP = "drop the connection"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.paths = {}, None, []
        self.failures = {}  # a status or DROP, by a part of the path

    def publish(self, folder):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.paths.append(path)
        if failure := next((how for part, how in hub.failures.items() if part in path), None):
            return None if failure == DROP else self._answer(failure)
        kind, revision, name = re.search(r"own/model/?(\w*)/?(\w*)/?(.*)", path).groups()
        commit = revision if revision in hub.commits else hub.main
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if kind == "tree":
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return self._answer(200, json.dumps(listed).encode())
        if kind != "resolve":
            return self._answer(200, json.dumps({"id": "own/model", "sha": commit}).encode())
        if name not in files:
            return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self._answer(200, files[name], headers | {"ETag": _digest(files[name])})

    do_HEAD = do_GET

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
