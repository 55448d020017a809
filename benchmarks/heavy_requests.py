"""For soak.py: requests that are small or within the limits, but heavy. What does each one cost?

The server has SmolLM2's tokenizer and a context of 32k, on a model so small that its own work is
all that shows. Its memory is capped. Another client streams throughout.
"""

import asyncio
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from vllm_rocm.text.reasoning import ReasoningParser
from vllm_rocm.text.reply_reader import ReplyReader
from vllm_rocm.text.syntaxes import TOOL_PARSERS

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VOCABULARY, CONTEXT = 49152, 32768
SHRUNK = {
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT},
}
CAP_BYTES = 2**30  # for each process, beyond what it holds at rest
PLAIN = {"prompt": "Hello", "max_tokens": 2, "temperature": 0}


class Case(NamedTuple):
    name: str
    body: dict
    route: str = TEXT
    clients: int = 1
    leave_after: float | None = None  # seconds


def cases() -> Iterator[Case]:
    """Each kind at a size that once did harm, and then at the largest that the limits admit."""
    yield Case("a plain request", {})
    yield Case("a plain request, n=128", {"n": 128})
    for count in (2048, 20_000, 60_000, 524_000):
        yield Case(f"regex of {count} optional parts", {"guided_regex": "a?" * count + "b"})
    yield Case("regex, 4 abandoned", {"guided_regex": "a?" * 2048 + "b"}, TEXT, 4, 0.05)
    classes = {"guided_regex": "(?i)" + r"[\s\S]" * 3000}
    yield Case("regex of 3000 Unicode classes", classes)
    yield Case("regex of classes, 4 abandoned", classes, TEXT, 4, 0.5)
    yield Case("regex in Lark, 60000 parts", {"guided_grammar": f"start: /{'a?' * 60_000}b/"})
    yield Case("GBNF of 200000 optional parts", {"guided_grammar": "root ::= " + '"a"? ' * 200_000})
    words = [f"w{at}" for at in range(4095)]
    yield Case("bad_words, 4096, n=128", {"bad_words": [*words[:4095], "7" * 120], "n": 128})
    short = [f"{a}{b}{c}" for a in "bcdfghjklmnpqrst" for b in "aeiouy" for c in "abcdefghijklmnop"]
    yield Case("bad_words, short, n=128", {"bad_words": [*short, "7" * 120], "n": 128})
    longest = [f"{at:0126}" for at in range(128)]
    yield Case("bad_words, 32384 tokens, n=128", {"bad_words": longest, "n": 128})
    every = range(VOCABULARY)
    yield Case("logit_bias of all, n=128", {"logit_bias": dict.fromkeys(every, 1), "n": 128})
    many = {"prompt": ["a"] * 2048, "max_tokens": 1}
    yield Case("2048 prompts", many)
    yield Case("2048 prompts, allowed_token_ids", many | {"allowed_token_ids": list(every)})
    yield Case("2048 prompts, bad_words", many | {"bad_words": short})
    yield Case("stop of 1 MB, 1000 prompts", {"prompt": ["a"] * 1000, "stop": "s" * 10**6})
    stops = [f"{at:04}" * 8 for at in range(1024)]
    yield Case("stop of 32768, 2048 prompts", many | {"stop": stops, "cache_salt": "s" * 1024})
    yield Case("cache_salt of 1 MB", many | {"cache_salt": "s" * 10**6})
    for tokens, n in ((1000, 20), (CONTEXT - 2, 128)):
        echo = {"prompt": list(range(tokens)), "echo": True, "logprobs": 20, "n": n}
        yield Case(f"no echo of {tokens}, n={n}", echo | {"logprobs": None, "echo": False})
        yield Case(f"echo of {tokens}, n={n}, streamed", echo | {"stream": True})
        yield Case(f"echo of {tokens}, n={n}", echo)
    prose = "The quick brown fox jumps over the lazy dog. "
    yield Case("prompt of 2.6 MB", {"prompt": prose * 58_000})
    yield Case("prompt of 2.6 MB, one word", {"prompt": "a" * 2_600_000})
    yield Case("prompt of 0.5 MB, 6 at once", {"prompt": prose * 11_500}, TEXT, 6)
    yield Case("prompt of 0.5 MB of blanks", {"prompt": " " * 2**19, "max_tokens": CONTEXT})
    messages = [{"role": "user", "content": "a"}] * (CONTEXT - 1)
    yield Case("prompt of 32767 messages", {"messages": messages}, CHAT)
    ids = [list(range(10_000, 10_512))] * 2047
    yield Case("body of 6 MB of ids", {"prompt": [*ids, [VOCABULARY]]})
    yield Case("body of 12 MB of ids", {"prompt": [list(range(10_000, 11_000))] * 2048})
    yield Case("body of 4 MB of text", {"prompt": [*[prose * 45] * 2047, ""]})
    yield Case("body of 16 MB of text", {"prompt": [prose * 180] * 2048})
    yield Case("body of the most values", {"unknown": [[0.5] * 4] * (2**18 - 10)})


def _status(pid: int, field: str) -> int:
    with suppress(OSError, TypeError):  # it has ended
        return (
            int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
        )
    return 0


def _family(pid: int) -> list[int]:
    """Until a child runs its own program, it shows its parent's memory. It is left out so long."""
    found = [pid]
    with suppress(OSError):
        program = Path(f"/proc/{pid}/cmdline").read_bytes()
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                if Path(f"/proc/{child}/cmdline").read_bytes() != program:
                    found += _family(int(child))
    return found


@contextmanager
def _server(model: str) -> Iterator[tuple[str, int]]:
    flags = [model, "--port=0", "--load-format=dummy", f"--hf-overrides={json.dumps(SHRUNK)}"]
    flags += ["--dtype=float32", "--num-gpu-blocks-override=16384"]
    with tempfile.NamedTemporaryFile("w+") as log:
        command = [sys.executable, "-m", "vllm_rocm", "serve", *flags]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (found := re.search(r"Listening on (\S+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            yield found[1], process.pid
        finally:
            process.kill()


async def _send(session: aiohttp.ClientSession, route: str, body: bytes) -> tuple[int, int]:
    """The status, and the size of the reply."""
    async with session.post(route, data=aiohttp.BytesPayload(body)) as response:
        return response.status, sum([len(piece) async for piece in response.content.iter_any()])


async def _measure(session: aiohttp.ClientSession, pid: int, case: Case, at_rest: int) -> str:
    body, plain = (json.dumps(each).encode() for each in (PLAIN | case.body, PLAIN))
    endless = PLAIN | {"max_tokens": CONTEXT - 8, "ignore_eos": True, "stream": True, "logprobs": 0}
    worst = {"gap": 0.0, "plain": 0.0, "bytes": 0}

    async def stream(response: aiohttp.ClientResponse) -> None:
        last = time.monotonic()
        async for _ in response.content.iter_any():
            worst["gap"], last = max(worst["gap"], time.monotonic() - last), time.monotonic()

    async def ask() -> None:
        while True:
            started = time.monotonic()
            await _send(session, TEXT, plain)
            worst["plain"] = max(worst["plain"], time.monotonic() - started)
            await asyncio.sleep(0.1)

    async def watch() -> None:
        while True:
            worst["bytes"] = max(worst["bytes"], sum(_status(p, "VmRSS") for p in _family(pid)))
            await asyncio.sleep(0.02)

    async with session.post(TEXT, json=endless) as other:
        await other.content.readany()
        tasks = [asyncio.ensure_future(each) for each in (stream(other), ask(), watch())]
        started, answers = time.monotonic(), [("left", 0)]
        with suppress(asyncio.TimeoutError):
            sending = asyncio.gather(
                *(_send(session, case.route, body) for _ in range(case.clients))
            )
            answers = await asyncio.wait_for(sending, case.leave_after)
        seconds = time.monotonic() - started
        await asyncio.sleep(1)  # for what a request leaves behind
        for task in tasks:
            task.cancel()
    status, size = answers[0]
    cells = (case.name, status, f"{size / 1e6:.0f}", f"{seconds:.2f}")
    grown = f"{(worst['bytes'] - at_rest) / 1e6:.0f}"
    return _row(*cells, grown, f"{worst['gap']:.2f}", f"{worst['plain']:.2f}")


def _row(name: str, *cells: object) -> str:
    return f"{name:34}" + "".join(f"{cell:>12}" for cell in cells)


async def _run(url: str, pid: int, chosen: list[Case]) -> None:
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(url, timeout=timeout) as session:
        await _send(session, TEXT, json.dumps(PLAIN | {"guided_regex": "a"}).encode())
        for each in _family(pid):
            resource.prlimit(each, resource.RLIMIT_DATA, (_status(each, "VmData") + CAP_BYTES,) * 2)
        print(_row("", "status", "reply MB", "seconds", "peak MB", "stream gap", "plain, s"))
        for case in chosen:
            at_rest = sum(_status(each, "VmRSS") for each in _family(pid))
            print(await _measure(session, pid, case, at_rest), flush=True)


def _parse_a_long_reply(characters: int) -> float:
    """A server parses it in the same pieces, or on a thread when it comes whole."""
    reader = ReplyReader(ReasoningParser("possible"), TOOL_PARSERS["hermes"]({}), ("<think>",))
    started = time.monotonic()
    for _ in range(characters // 2):
        reader.feed("\u65e5\u672c")
    return time.monotonic() - started


def main(model: str, words: list[str]) -> None:
    chosen = [case for case in cases() if not words or any(word in case.name for word in words)]
    with _server(model) as (url, pid):
        asyncio.run(_run(url, pid, chosen))
    for characters in (128_000, 1_280_000):
        seconds = _parse_a_long_reply(characters)
        print(f"Parsing a reply of {characters} non-ASCII characters, in pairs: {seconds:.2f} s")
