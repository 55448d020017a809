"""From what the image parts of a chat hold, URLs or objects, to pictures."""

import asyncio
import base64
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.media.pictures import MAX_BYTES, Picture, picture_of

THREADS = min(16, os.cpu_count() or 1)
MAX_BYTES_IN_ALL = 2**28  # of one request's files, which may all be read from a folder
_DOWNLOADS = 128  # requests at once. A batch would otherwise open thousands of connections.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageSources:
    def __init__(self, args: EngineArgs) -> None:
        self._hosts, folder = args.allowed_media_domains or (), args.allowed_local_media_path
        if folder and not os.path.isdir(folder):
            raise ValueError(f"allowed_local_media_path is not a folder: {folder!r}")
        self._folder = os.path.realpath(folder) if folder else None
        self._threads = ThreadPoolExecutor(THREADS)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)

    async def pictures(self, sources: list[Any]) -> list[Picture]:
        """One is decoded at a time, so requests take turns, and a cancelled one stops soon."""
        files: dict[str, bytes] = {}
        if urls := {each for each in sources if _scheme(each) in ("http", "https")}:
            from vllm_rocm.media.downloads import Download  # aiohttp is slow to import

            async with self._downloads:
                files = await Download(self._hosts).of(urls)
        bytes_left = MAX_BYTES_IN_ALL

        def load(source: Any) -> Picture:
            nonlocal bytes_left
            if isinstance(source, str):
                source = files[source] if source in files else self._read(source)
                if (bytes_left := bytes_left - len(source)) < 0:
                    raise ValueError(f"A request's files may have {MAX_BYTES_IN_ALL >> 20} MiB")
            return picture_of(source)

        found: list[Picture] = []
        try:
            for source in sources:
                found.append(await asyncio.wrap_future(self._threads.submit(load, source)))
        except ValueError as error:
            raise ValueError(f"Image {len(found)}: {error}" if sources[1:] else error) from None
        return found

    def _read(self, url: str) -> bytes:
        if _scheme(url) == "data":
            return _data_in(url)
        if _scheme(url) != "file":
            raise ValueError("An image's URL must begin with data:, https:, http: or file:")
        if self._folder is None:
            raise ValueError("An image may be a local file only with allowed_local_media_path")
        path = unquote(url[5:].removeprefix("//localhost/"), errors="surrogateescape")
        try:
            return self._file(os.path.realpath(f"/{path}"), self._folder)
        except OSError as error:
            raise ValueError(f"The image's file cannot be read: {error.strerror}") from None

    @staticmethod
    def _file(path: str, folder: str) -> bytes:
        outside = ValueError("The image's file is not inside allowed_local_media_path")
        if not Path(path).is_relative_to(folder):  # first, so as not to tell what exists elsewhere
            raise outside
        # Without O_NONBLOCK, a FIFO would wait for a writer.
        with open(path, "rb", opener=lambda *_: os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
            if not Path(os.readlink(f"/proc/self/fd/{file.fileno()}")).is_relative_to(folder):
                raise outside  # a link has appeared meanwhile
            if not stat.S_ISREG((about := os.fstat(file.fileno())).st_mode):
                raise ValueError("The image's file is not a regular file")
            return file.read(min(about.st_size, MAX_BYTES + 1))


def _scheme(source: Any) -> str:
    return source[:6].partition(":")[0].lower() if isinstance(source, str) else ""


def _data_in(url: str) -> bytes:
    """Its media type is often wrong, so the bytes alone tell the format."""
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise ValueError("An image's data URL must begin like data:image/png;base64,")
    data = unquote_to_bytes(text).translate(_URL_SAFE, b" \t\r\n=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise ValueError("An image's data URL holds something other than base64") from None
