#!/usr/bin/env python3
"""Time the same requests through the server, from streaming clients, and through the offline API.

The model is one of race.py's. Lengths are those of its `mixed` workload. With --tools the
requests are chats that bring tools, so the tool parser reads every token. It finds no calls.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import race

from vllm_rocm import LLM, EngineArgs, SamplingParams
from vllm_rocm.entrypoints.cli.bench_client import Client
from vllm_rocm.entrypoints.cli.bench_figures import summarize
from vllm_rocm.entrypoints.cli.bench_workload import BenchRequest, random_requests
from vllm_rocm.text.tokenizer import load_tokenizer

TEMPLATE = "{{ tools | tojson }}{% for message in messages %} {{ message.content }}{% endfor %}"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("read", "edit", "search", "run")
]


def as_chat(tokenizer, request: BenchRequest) -> BenchRequest:
    """Its prompt is what the server will make of its text."""
    text = tokenizer.decode(request.prompt)
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False)
    return BenchRequest(prompt, request.output_len, text)


def served(folder: str, batches: list[list[BenchRequest]], tool_parser: str | None) -> dict:
    flags = "--load-format=dummy --max-model-len=32768 --port=0 --disable-uvicorn-access-log"
    route, fields = "/v1/completions", {"model": folder, "ignore_eos": True}
    if tool_parser:
        flags += f" --enable-auto-tool-choice --tool-call-parser={tool_parser}"
        route, fields["tools"] = "/v1/chat/completions", TOOLS
    command = [sys.executable, "-m", "vllm_rocm", "serve", folder, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (print(line, end="", file=sys.stderr) or line for line in server.stderr)
            found = filter(None, (re.search(r"Listening on (\S+)", line) for line in lines))
            client = Client((next(found, None) or sys.exit("The server did not start"))[1] + route)
            for batch in batches:
                results = summarize(asyncio.run(client.load(batch, fields)))
        finally:
            server.terminate()
    asked = sum(len(each.prompt) for each in batch), sum(each.output_len for each in batch)
    if (results["total_input_tokens"], results["total_output_tokens"]) != asked:
        sys.exit(f"The server did not read and write {asked} tokens: {results}")
    return results


def offline(folder: str, batches: list[list[BenchRequest]]) -> float:
    llm = LLM(folder, load_format="dummy", max_model_len=32768)
    for batch in batches:
        settings = [SamplingParams(max_tokens=each.output_len, ignore_eos=True) for each in batch]
        started = time.perf_counter()
        llm.generate([each.prompt for each in batch], settings, use_tqdm=False)
    return sum(each.output_len for each in batch) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama-8b", choices=["llama-8b", "qwen3-0.6b"])
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tools", action="store_true")
    parser.add_argument("--tool-call-parser", help="It implies --tools. Default: hermes.")
    args, rng = parser.parse_args(), random.Random(0)
    tool_parser = args.tool_call_parser or ("hermes" if args.tools else None)
    batches = [  # the first warms up
        random_requests(rng, 100000, args.clients, 100, 4),
        random_requests(rng, 100000, args.clients, 562, 562, spread=462 / 562),
    ]
    with tempfile.TemporaryDirectory() as folder:
        race.write_model(Path(folder), race.MODELS[args.model])
        if tool_parser:
            Path(folder, "chat_template.jinja").write_text(TEMPLATE)
            tokenizer = load_tokenizer(EngineArgs(folder))
            batches = [[as_chat(tokenizer, each) for each in batch] for batch in batches]
        results, alone = served(folder, batches, tool_parser), offline(folder, batches)
    ratio = round(results["output_throughput"] / alone, 3)
    results |= {"tool_call_parser": tool_parser, "offline_output_throughput": alone, "ratio": ratio}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
