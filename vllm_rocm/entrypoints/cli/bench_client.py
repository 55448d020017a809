"""Sends a benchmark's requests to a server, and notes when each chunk comes."""

import asyncio
import itertools
import json
import math
import random
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest

_REFUSALS = tuple(f"HTTP {status}:" for status in (400, 401, 403, 404, 405, 413, 422))


@dataclass
class Timing:
    due: float  # it is sent later if it waits for a place
    sent: float
    chunks: list[float] = field(default_factory=list)
    input_len: int = 0
    output_len: int = 0
    error: str | None = None


@dataclass
class Client:
    url: str  # of completions or chat completions
    key: str | None = None
    concurrency: int | None = None

    @property
    def chats(self) -> bool:
        return self.url.endswith("/chat/completions")

    def _session(self) -> Any:
        import aiohttp

        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
        )

    async def models(self) -> dict[str, dict[str, Any]]:
        import aiohttp
        from yarl import URL

        url = self.url.removesuffix("/completions").removesuffix("/chat") + "/models"
        try:
            async with self._session() as session, session.get(url, raise_for_status=True) as reply:
                first, *others = (await reply.json())["data"]
                return {card["id"]: card for card in (first, *others)}
        except (aiohttp.ClientError, ValueError, KeyError, TypeError) as error:
            shown = URL(url).with_user(None)  # without a password
            raise OSError(f"The server did not list its models at {shown}: {error}") from None

    async def warm_up(self, request: BenchRequest, fields: dict[str, Any], count: int) -> None:
        # Without a salt of its own, each would leave the prompt in the cache for the next.
        salted = (fields | {"cache_salt": secrets.token_hex(16)} for _ in range(count))
        for timing in await self._send([self._body(request, each) for each in salted], math.inf, 0):
            if timing.error:
                raise RuntimeError(f"A warm-up request failed: {timing.error}")

    async def load(
        self,
        requests: list[BenchRequest],
        fields: dict[str, Any],
        rate: float = math.inf,
        seed: int = 0,
    ) -> list[Timing]:
        return await self._send([self._body(each, fields) for each in requests], rate, seed)

    def _body(self, request: BenchRequest, fields: dict[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"prompt": request.prompt, "max_tokens": request.output_len}
        if self.chats:
            messages = [{"role": "user", "content": request.text}]
            body = {"messages": messages, "max_completion_tokens": request.output_len}
        return body | fields | {"stream": True, "stream_options": {"include_usage": True}}

    async def _send(self, bodies: list[dict[str, Any]], rate: float, seed: int) -> list[Timing]:
        import aiohttp

        places, rng = asyncio.Semaphore(self.concurrency or len(bodies)), random.Random(seed)

        async def one(body: dict[str, Any], delay: float) -> Timing:
            await asyncio.sleep(delay)
            due = time.perf_counter()
            async with places:
                timing = Timing(due, time.perf_counter())
                try:
                    async with session.post(self.url, json=body) as response:
                        await _read(response, timing)
                except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
                    timing.error = str(error) or repr(error)
            # The flags are then wrong for this server, and a slow run would take long to say so.
            if body is bodies[0] and (timing.error or "").startswith(_REFUSALS):
                raise RuntimeError(f"The server refused the first request: {timing.error}")
            return timing

        delays = itertools.accumulate((rng.expovariate(1) / rate for _ in bodies[1:]), initial=0.0)
        async with self._session() as session:
            return list(await asyncio.gather(*map(one, bodies, delays)))


async def _read(response: Any, timing: Timing) -> None:
    if response.status != 200:
        raise ValueError(f"HTTP {response.status}: {(await response.text())[:500]}")
    usage = reason = None
    async for line in response.content:
        if line.startswith((b"data: {", b"data:{")):
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise ValueError(chunk["error"])
            for choice in chunk.get("choices") or ():
                if (reason := choice.get("finish_reason") or reason) in ("error", "abort"):
                    raise ValueError(f"The request ended with the reason {reason}")
                # A chat opens with a chunk that has only the role, and may precede any token.
                delta = choice.get("delta") or {}
                if not delta.pop("role", None) or any(delta.values()):
                    timing.chunks.append(time.perf_counter())
            usage = chunk.get("usage") or usage
    if not (usage and reason and timing.chunks):
        raise ValueError("The stream ended early")
    timing.input_len, timing.output_len = usage["prompt_tokens"], usage["completion_tokens"]
