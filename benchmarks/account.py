"""Where the GPU's time goes in race.py's workloads, kernel by kernel and gap by gap.

    python benchmarks/account.py llama-8b single beam

A kernel is charged from the end of the one before it, less the time in which none ran. The profiler
slows the host, so long gaps are somewhat shorter without it.
"""

import argparse
from collections import Counter

import race
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import vllm_rocm

LONG_GAP_NS = 20_000


def run(llm, workload: str, seed: int) -> dict:
    if workload in race.SCRIPTED:
        return race.SCRIPTED[workload]("vllm_rocm", llm, seed)
    return race.run("vllm_rocm", llm, workload, seed, 1 << 30 if seed else 4)


def account(llm, workload: str, lines: int, seed: int = 3) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds = run(llm, workload, seed)["seconds"]
    events = sorted(
        (event.end_ns(), event.start_ns(), event.correlation_id(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA
    )
    launched_together = Counter(launch for _, _, launch, _ in events)
    spent, calls, now = Counter(), Counter(), events[0][1]
    for end, start, launch, name in events:
        where, gap = "graph" if launched_together[launch] > 1 else "eager", max(0, start - now)
        name = name.replace("void ", "").replace("(anonymous namespace)::", "")
        waiting = "gaps: waiting for the host" if gap > LONG_GAP_NS else "gaps between launches"
        for what, time in (
            (name.replace("at::native::", "")[:64], end - now - gap),
            (waiting, gap),
        ):
            spent[where, what] += time
            calls[where, what] += 1
        now = end
    ends = ("", "gaps: before the first and after the last")
    spent[ends], calls[ends] = seconds * 1e9 - (now - events[0][1]), 1
    busy = 1 - sum(time for key, time in spent.items() if "gaps" in key[1]) / 1e9 / seconds
    print(f"\n{workload}: {seconds} s, {busy:.1%} of it in kernels and copies")
    print(f"{'ms':>8} {'share':>6} {'calls':>7} {'us each':>9}")
    for key, time in spent.most_common(lines):
        figures = f"{time / 1e6:8.1f} {time / 1e9 / seconds:6.1%} {calls[key]:7}"
        print(figures, f"{time / 1e3 / calls[key]:9.1f} {key[0]:5} {key[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=race.MODELS)
    parser.add_argument("workloads", nargs="+", choices=[*race.WORKLOADS, *race.SCRIPTED])
    parser.add_argument("--lines", type=int, default=20)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    llm = race.load(vllm_rocm, race.folder_of(args.model), args.workloads)
    for workload in args.workloads:
        run(llm, workload, 0)
        account(llm, workload, args.lines)


if __name__ == "__main__":
    main()
