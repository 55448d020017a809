"""Images in files and URLs, and a site on loopback that serves them."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(width=40, height=24, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


class _Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        site, (route, _, query) = self.server, self.path.partition("?")
        site.asked.append((self.path, dict(self.headers)))
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
        self.send_header("Location", query if route == "/to" else "/loop")
        self.end_headers()
        with suppress(OSError):
            if route == "/stalls":
                self.rfile.read()  # until the client hangs up
                site.left.set()
            while route == "/endless":
                self.wfile.write(bytes(2**16))
            self.wfile.write(saved(noise()))

    def log_message(self, *_):
        pass


@contextmanager
def image_site():
    """Any route but those that `_Pages` names has the PNG of `noise()`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Pages) as site:
        site.asked, site.left, site.port = [], threading.Event(), site.server_address[1]
        site.url = f"http://127.0.0.1:{site.port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
