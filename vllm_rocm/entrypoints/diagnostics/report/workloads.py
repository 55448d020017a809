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
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

Figures = dict[str, Any]
MAX_MODEL_LEN, LONG_MODEL_LEN, MEMORY_SHARE, ID_LIMIT = 32768, 65536, 0.9, 100000


class Workload(NamedTuple):
    requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    sampling: dict[str, Any]
    # In a conversation, all requests share a system prompt, and a reply follows each answer.
    turns: int = 1
    system_length: int = 0
    reply_length: int = 0

    @property
    def context(self) -> int:
        """The `max_model_len` that it needs."""
        talk = self.turns * self.output_lengths[1] + (self.turns - 1) * self.reply_length
        return self.system_length + self.prompt_lengths[1] + talk

    def shrunk(self, by: int) -> "Workload":
        counts = (self.requests, *self.prompt_lengths, *self.output_lengths)
        requests, a, b, c, d = (max(1, count // by) for count in counts)
        system, reply = self.system_length // by, self.reply_length // by
        return Workload(requests, (a, b), (c, d), self.sampling, self.turns, system, reply)


_GREEDY, _SAMPLED = {"temperature": 0.0}, {"temperature": 0.8, "top_p": 0.95}
WORKLOADS = {
    "single": Workload(1, (128, 128), (512, 512), _GREEDY),
    "batch32": Workload(32, (1024, 1024), (128, 128), _GREEDY),
    "mixed": Workload(256, (100, 1024), (100, 1024), _SAMPLED),
    "prefill": Workload(32, (4096, 4096), (1, 1), _GREEDY),
    "long": Workload(4, (16384, 16384), (256, 256), _GREEDY),
    "samples": Workload(16, (4096, 4096), (256, 256), {**_SAMPLED, "n": 16}),
    "beam": Workload(16, (1024, 1024), (64, 64), {"beam_width": 8}),
    "short": Workload(4096, (16, 64), (4, 16), _GREEDY),
    "first_token": Workload(40, (40, 274), (1, 1), _GREEDY),
    "agents": Workload(24, (1500, 1500), (48, 48), {"temperature": 0.7}, 6, 6000, 300),
    "prompt60k": Workload(1, (60000, 60000), (1, 1), _GREEDY),
}


def model_len_for(context: int) -> int:
    """The `max_model_len` that an engine gets, if its longest workload needs this context."""
    return MAX_MODEL_LEN if context <= MAX_MODEL_LEN else LONG_MODEL_LEN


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
    workload, ids = WORKLOADS[name].shrunk(shrink), range(10, min(vocab_size, ID_LIMIT))
    params = importlib.import_module(f"{engine}.sampling_params")
    if script := _SCRIPTS.get(name):
        return {"workload": name} | script(llm, params, workload, ids, seed)
    count, prompt_range, output_range, sampling = workload[:4]
    lengths, tokens = random.Random(0), random.Random(f"{name}{seed}")
    prompts = [
        {"prompt_token_ids": tokens.choices(ids, k=lengths.randint(*prompt_range))}
        for _ in range(count)
    ]
    limits = [min(lengths.randint(*output_range), output_cap) for _ in range(count)]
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
    _check_count(generated, sum(limits) * (width or sampling.get("n", 1)))
    return {
        "workload": name,
        "seconds": round(seconds, 3),
        "output_tok_s": round(generated / seconds, 1),
        "total_tok_s": round((generated + prompt_tokens) / seconds),
    }


def _first_token(llm: Any, params: Any, workload: Workload, ids: range, seed: int) -> Figures:
    """One prompt at a time, each longer than the last: the median wait for its first token."""
    (shortest, longest), tokens, waits = workload.prompt_lengths, random.Random(f"first{seed}"), []
    settings = params.SamplingParams(max_tokens=1, **workload.sampling)
    for index in range(workload.requests):
        length = shortest + (longest - shortest) * index // max(1, workload.requests - 1)
        prompt = {"prompt_token_ids": tokens.choices(ids, k=length)}
        started = time.perf_counter()
        llm.generate([prompt], settings, use_tqdm=False)
        waits.append(time.perf_counter() - started)
    return {"seconds": round(sum(waits), 3), "ttft_ms": round(1e3 * statistics.median(waits), 2)}


def _agents(llm: Any, params: Any, workload: Workload, ids: range, seed: int) -> Figures:
    """Conversations behind one system prompt, which grow by an answer and a reply in each turn."""
    tokens, limit = random.Random(f"agents{seed}"), workload.output_lengths[1]
    system, opening = tokens.choices(ids, k=workload.system_length), workload.prompt_lengths[1]
    talks = [system + tokens.choices(ids, k=opening) for _ in range(workload.requests)]
    settings = params.SamplingParams(max_tokens=limit, ignore_eos=True, **workload.sampling)
    generated, started = 0, time.perf_counter()
    for _ in range(workload.turns):
        prompts = [{"prompt_token_ids": talk} for talk in talks]
        answers = [o.outputs[0].token_ids for o in llm.generate(prompts, settings, use_tqdm=False)]
        generated += sum(map(len, answers))
        talks = [
            talk + list(answer) + tokens.choices(ids, k=workload.reply_length)
            for talk, answer in zip(talks, answers, strict=True)
        ]
    seconds = time.perf_counter() - started
    _check_count(generated, workload.requests * workload.turns * limit)
    return {"seconds": round(seconds, 3), "output_tok_s": round(generated / seconds, 1)}


_SCRIPTS = {"first_token": _first_token, "agents": _agents}


def _check_count(generated: int, expected: int) -> None:
    if generated != expected:
        raise SystemExit(f"{generated} tokens came back, {expected} were asked for")


def start(engine: str, load: Callable[[Any], Any], **sizes: int) -> tuple[Any, Figures]:
    """`load` makes an LLM of the engine's module. Start-up runs from import to the first tokens."""
    started = time.perf_counter()
    llm = load(importlib.import_module(engine))
    run(engine, llm, "single", seed=-1, output_cap=2, **sizes)
    return llm, {"workload": "startup", "seconds": round(time.perf_counter() - started, 1)}


def measure(engine: str, llm: Any, name: str, **sizes: int) -> Figures:
    """Twice on fresh prompts, and the faster run counts. A batch first runs small to warm up."""
    if name not in _SCRIPTS:
        run(engine, llm, name, seed=0, output_cap=4, **sizes)
    runs = [run(engine, llm, name, seed, **sizes) for seed in (1, 2)]
    return min(runs, key=lambda figures: figures["seconds"])


def speed(figures: Figures) -> float:
    """In tokens a second. Where there is next to no output, the prompts count."""
    if "ttft_ms" in figures:
        return float(1e3 / figures["ttft_ms"])
    reads = figures["workload"] in ("prefill", "prompt60k")
    return float(figures["total_tok_s" if reads else "output_tok_s"])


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
    if engine == "vllm":  # ours sends none, and would warn of the variable
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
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
