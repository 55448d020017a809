"""A fleet's replica: a server that takes only its router's key, and ends when its channel closes.

It sends None once it is ready, and a text if it fails. Any message after the first stops it.
"""

import socket
import threading
from queue import SimpleQueue
from types import FrameType
from typing import Any

import uvicorn

from vllm_rocm.distributed.channel import Channel
from vllm_rocm.entrypoints.server import listener
from vllm_rocm.entrypoints.server.guards import Access, Guard
from vllm_rocm.executor import child


class _ServerIgnoringSignals(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Signals to the whole group are for the router, which decides when requests are done."""


def main(channel_descriptor: int, listener_descriptor: int) -> None:
    channel, inbox = Channel(channel_descriptor), SimpleQueue[Any]()
    child.listen_until_closed(channel, inbox.put)
    start, key = inbox.get()
    try:
        with listener.one_engine(start) as (app, death):
            guarded = Guard(app, Access([key], loopback_name="localhost", origins=()))
            server = _ServerIgnoringSignals(uvicorn.Config(guarded, log_level="error", ws="none"))

            def stop_when_told() -> None:
                inbox.get()
                server.should_exit = True

            threading.Thread(target=stop_when_told, daemon=True).start()
            channel.send(None)
            death.add_done_callback(lambda _: channel.send(death.result()))
            listener.run(server, socket.socket(fileno=listener_descriptor), death)
    except (ValueError, OSError, RuntimeError) as error:
        channel.send(str(error))
