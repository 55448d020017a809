"""How much memory sleep frees, and how long it and waking take.

    python benchmarks/sleep.py llama-8b

It prints a line for each sleep. The first at level 1 also pins memory on the host. The share is of
all that the driver counts beyond an idle process. After level 2, the weights are loaded again
between the two halves of waking, and that is not timed.
"""

import argparse
import json
import time
from collections.abc import Callable

import race
import torch

import vllm_rocm


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return round(time.perf_counter() - started, 2)


def measure(llm: vllm_rocm.LLM, level: int, idle: int) -> dict:
    def generate() -> None:
        params = vllm_rocm.SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
        llm.generate([[5] * 2000] * 8, params, use_tqdm=False)

    generate()
    awake = torch.cuda.mem_get_info()[0]
    figures = {"level": level, "engine_gib": round((idle - awake) / 2**30, 1)}
    figures["sleep_seconds"] = seconds(lambda: llm.sleep(level))
    figures["freed_share"] = round((torch.cuda.mem_get_info()[0] - awake) / (idle - awake), 4)
    if level == 1:
        figures["wake_seconds"] = seconds(llm.wake_up)
    else:
        weights = seconds(lambda: llm.wake_up(["weights"]))
        llm.collective_rpc("reload_weights")
        figures["wake_seconds"] = round(weights + seconds(lambda: llm.wake_up(["kv_cache"])), 2)
    return figures | {"next_call_seconds": seconds(generate)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=race.MODELS)
    model, idle = parser.parse_args().model, torch.cuda.mem_get_info()[0]
    llm = race.load(vllm_rocm, race.folder_of(model), enable_sleep_mode=True)
    for level in (1, 1, 2):
        print(json.dumps(dict(model=model, **measure(llm, level, idle))), flush=True)


if __name__ == "__main__":
    main()
