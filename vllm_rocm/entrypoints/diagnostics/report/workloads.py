"""The benchmark workloads, and how they are timed through vLLM's offline API.

It imports only the standard library, because vLLM's interpreter may lack vllm_rocm. Run by its
path, it reads a job as a JSON line on standard input, and times the engine that the job names.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

Figures = dict[str, Any]
MAX_MODEL_LEN, MEMORY_SHARE, ID_LIMIT = 32768, 0.9, 100000


class Workload(NamedTuple):
    requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    sampling: dict[str, Any]

    @property
    def context(self) -> int:
        """The `max_model_len` that it needs."""
        return self.prompt_lengths[1] + self.output_lengths[1]

    def shrunk(self, by: int) -> "Workload":
        counts = (self.requests, *self.prompt_lengths, *self.output_lengths)
        requests, a, b, c, d = (max(1, count // by) for count in counts)
        return Workload(requests, (a, b), (c, d), self.sampling)


_GREEDY, _SAMPLED = {"temperature": 0.0}, {"temperature": 0.8, "top_p": 0.95}
WORKLOADS = {
    "single": Workload(1, (128, 128), (512, 512), _GREEDY),
    "batch32": Workload(32, (1024, 1024), (128, 128), _GREEDY),
    "mixed": Workload(256, (100, 1024), (100, 1024), _SAMPLED),
    "prefill": Workload(32, (4096, 4096), (1, 1), _GREEDY),
    "long": Workload(4, (16384, 16384), (256, 256), _GREEDY),
    "samples": Workload(16, (4096, 4096), (256, 256), {**_SAMPLED, "n": 16}),
    "beam": Workload(16, (1024, 1024), (64, 64), {"beam_width": 8}),
}


def run(
    engine: str,
    llm: Any,
    name: str,
    seed: int,
    output_cap: int = 1 << 30,
    *,
    vocab_size: int = ID_LIMIT,
    shrink: int = 1,
) -> Figures:
    """One timed pass. The seed changes the prompts' tokens, but not their lengths."""
    count, prompt_range, output_range, sampling = WORKLOADS[name].shrunk(shrink)
    lengths, tokens = random.Random(0), random.Random(f"{name}{seed}")
    ids = range(10, min(vocab_size, ID_LIMIT))
    prompts = [
        {"prompt_token_ids": tokens.choices(ids, k=lengths.randint(*prompt_range))}
        for _ in range(count)
    ]
    limits = [min(lengths.randint(*output_range), output_cap) for _ in range(count)]
    params = importlib.import_module(f"{engine}.sampling_params")
    prompt_tokens = sum(len(prompt["prompt_token_ids"]) for prompt in prompts)
    started = time.perf_counter()
    if width := sampling.get("beam_width"):
        outputs = llm.beam_search(
            prompts,
            params.BeamSearchParams(beam_width=width, max_tokens=limits[0], ignore_eos=True),
        )
        generated = (
            sum(len(beam.tokens) for o in outputs for beam in o.sequences) - prompt_tokens * width
        )
    else:
        settings = [
            params.SamplingParams(max_tokens=n, ignore_eos=True, **sampling) for n in limits
        ]
        outputs = llm.generate(prompts, settings, use_tqdm=False)
        generated = sum(len(choice.token_ids) for o in outputs for choice in o.outputs)
    seconds = time.perf_counter() - started
    expected = sum(limits) * (width or sampling.get("n", 1))
    if generated != expected:
        raise SystemExit(f"{name}: {generated} tokens came back, {expected} were asked for")
    return {
        "workload": name,
        "seconds": round(seconds, 3),
        "output_tok_s": round(generated / seconds, 1),
        "total_tok_s": round((generated + prompt_tokens) / seconds),
    }


def start(engine: str, load: Callable[[Any], Any], **sizes: int) -> tuple[Any, Figures]:
    """`load` makes an LLM of the engine's module. Start-up runs from import to the first tokens."""
    started = time.perf_counter()
    llm = load(importlib.import_module(engine))
    run(engine, llm, "single", seed=-1, output_cap=2, **sizes)
    return llm, {"workload": "startup", "seconds": round(time.perf_counter() - started, 1)}


def measure(engine: str, llm: Any, name: str, **sizes: int) -> Figures:
    """Once small to warm up, then twice on fresh prompts. The faster run counts."""
    run(engine, llm, name, seed=0, output_cap=4, **sizes)
    runs = [run(engine, llm, name, seed, **sizes) for seed in (1, 2)]
    return min(runs, key=lambda figures: figures["seconds"])


def speed(figures: Figures) -> float:
    """In tokens a second. `prefill` makes next to no output, so its prompts count."""
    return float(figures["total_tok_s" if figures["workload"] == "prefill" else "output_tok_s"])


def serve(work: Callable[[dict[str, Any], Callable[..., None]], None]) -> None:
    """In a child of `processes.run`. `work` gets the job, and a function that sends an event."""
    job = json.loads(sys.stdin.readline())

    def die_with_parent() -> None:
        os.read(0, 1)  # the parent writes no more, so this returns when it is gone
        os.killpg(os.getpid(), signal.SIGKILL)

    def send(**event: Any) -> None:
        os.write(job["events"], json.dumps(event).encode() + b"\n")

    threading.Thread(target=die_with_parent, daemon=True).start()
    try:
        work(job, send)
    finally:
        send(done=True)


def _versions(engine: str) -> dict[str, str]:
    """Without importing anything, which would shorten start-up, and might crash."""
    found = {}
    for package in (engine, "torch", "triton", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found | {"python": sys.version.split()[0]}


def _unknown_options(module: Any, options: dict[str, Any]) -> list[str]:
    """vLLM's options come and go between its versions."""
    if not (args := getattr(module, "EngineArgs", None)):
        return []
    known = {*dir(args), *inspect.signature(args).parameters}
    return sorted(options.keys() - known - inspect.signature(module.LLM).parameters.keys())


def is_installed(engine: str) -> bool:
    """Neither a mere folder of that name, nor compat/, with which we would race ourselves."""
    if (spec := importlib.util.find_spec(engine)) is None or spec.origin is None:
        return False
    return not os.path.exists(os.path.join(os.path.dirname(spec.origin), "_vllm_rocm_paths.py"))


def _time_engine(job: dict[str, Any], send: Callable[..., None]) -> None:
    engine, options, sizes = job["engine"], job["options"], job["sizes"]
    if not is_installed(engine):
        send(absent=True)
        return
    send(versions=(versions := _versions(engine)))

    def load(module: Any) -> Any:
        unknown = _unknown_options(module, options)
        version = getattr(module, "__version__", versions.get(engine, "unknown"))
        send(versions=versions | {engine: str(version)}, options_left_out=unknown)
        return module.LLM(job["model"], **{k: v for k, v in options.items() if k not in unknown})

    llm, figures = start(engine, load, **sizes)
    send(figures=figures)
    for name in job["workloads"]:
        send(figures=measure(engine, llm, name, **sizes))


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # this file's neighbours must not hide an engine's own imports
    serve(_time_engine)
