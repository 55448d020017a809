#!/usr/bin/env python3
"""Send a server of your own mixed requests: a tenth of them bad, and a tenth leaving early.

With --heavy, start a server instead, and measure what each heavy request costs it and its others.
"""

import argparse
import asyncio
import json
import random
import re
from collections import Counter
from pathlib import Path

import aiohttp

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = [
    {},
    {"n": 3, "stop": "e"},
    {"n": 2, "use_beam_search": True},
    {"guided_choice": ["yes", "no"]},
    {"response_format": {"type": "json_object"}},
    {"logprobs": 1, "repetition_penalty": 1.2},
]
BAD = [{"temperature": -1}, {"n": 10**6}, {"guided_regex": "("}, {"logit_bias": {"99999999": 1}}]


def megabytes(pids: list[int]) -> int:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) for status in statuses) // 1024


async def send(session: aiohttp.ClientSession, number: int) -> str:
    rng = random.Random(number)
    text = " ".join(rng.choices(["the", "quick", "brown", "fox"], k=rng.randint(1, 40)))
    chat = {"messages": [{"role": "user", "content": text}]}
    route, body = rng.choice([(TEXT, {"prompt": text}), (CHAT, chat)])
    body |= {"max_tokens": rng.randint(1, 12), "stream": rng.random() < 0.5}
    body |= rng.choice(BAD if number % 10 == 0 else GOOD)
    if number % 10 == 5:
        endless = {"prompt": text, "max_tokens": 1500, "ignore_eos": True, "stream": body["stream"]}
        try:
            await asyncio.wait_for(_read(session, TEXT, endless), rng.uniform(0.001, 0.2))
        except asyncio.TimeoutError:
            return "left"
    return await _read(session, route, body)


async def _read(session: aiohttp.ClientSession, route: str, body: dict) -> str:
    async with session.post(route, json=body) as response:
        text = await response.text()
        return "broken" if 'data: {"error"' in text else str(response.status)


async def _soak(url: str, key: str, requests: int, clients: int, pids: list[int]) -> dict:
    numbers, statuses, report = iter(range(requests)), Counter(), {}
    headers, connector = {"Authorization": f"Bearer {key}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as session:

        async def client() -> None:
            for number in numbers:
                if number == requests // 2:
                    report["megabytes_halfway"] = megabytes(pids)
                status = await send(session, number)
                statuses[status] += 1

        await asyncio.gather(*(client() for _ in range(clients)))
        for _ in range(50):  # the last aborts take a few steps
            async with session.get("/metrics") as response:
                usage = re.search(
                    r"^vllm:kv_cache_usage_perc.* (\S+)$", await response.text(), re.M
                )
            if not float(usage[1]):
                break
            await asyncio.sleep(0.1)
    ending = {"megabytes_at_the_end": megabytes(pids), "kv_cache_usage": float(usage[1])}
    return {"statuses": dict(statuses), **report, **ending}


def soak(url: str, key: str, requests: int, clients: int, pids: list[int]) -> dict:
    return asyncio.run(_soak(url, key, requests, clients, pids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--key", default="")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--pids", type=int, nargs="*", default=[], help="Whose memory to watch.")
    parser.add_argument("--heavy", nargs="*", metavar="WORD", help="Only cases with these words.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="To shrink.")
    options = vars(parser.parse_args())
    model, words = options.pop("model"), options.pop("heavy")
    if words is None:
        print(json.dumps(soak(**options)))
    else:
        import heavy_requests

        heavy_requests.main(model, words)
