"""Run an OpenAI batch file. After an interruption, the same command goes on where it stopped."""

import argparse
import asyncio
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from vllm_rocm.entrypoints.batch.answers import answer
from vllm_rocm.entrypoints.batch.inputs import Input, Line
from vllm_rocm.entrypoints.batch.results import Result, open_results
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.openai.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True)
    parser.add_argument("-o", "--output-file", type=Path, required=True)
    service_flags.add(parser)


def run(args: argparse.Namespace) -> int:
    replicas = service_flags.take_replicas(args)
    engine_args, options = service_flags.read(args)
    source = Input(args.input_file, engine_args.model)
    with open_results(args.output_file, source.digests) as results:
        if left := source.count - results.count:
            lines = partial(source.lines_without, bytes(results.done))
            with tqdm(total=source.count, initial=results.count, unit="request", delay=1) as bar:

                def keep(result: Result) -> None:
                    bar.update(results.add(result))

                if replicas == 1:
                    _run_here(service_flags.start(engine_args, options), lines(), keep)
                else:
                    from vllm_rocm.entrypoints.batch.replicas import run_on_replicas

                    start = partial(
                        service_flags.start, service_flags.for_replicas(engine_args), options
                    )
                    ranks = engine_args.tensor_parallel_size
                    for result in run_on_replicas(start, lines, left, replicas, ranks):
                        keep(result)
    if missing := source.count - results.count:
        raise RuntimeError(f"{missing} lines have no result. Did {args.input_file} change?")
    summary = f"{source.count} requests, {results.failures} failed. Results: {args.output_file}"
    print(summary, *filter(None, [results.first_error]), sep="\n", file=sys.stderr)
    return 0


def _run_here(service: Service, lines: Iterator[Line], keep: Callable[[Result], None]) -> None:
    async def work() -> None:
        for line in lines:
            keep(await answer(service, line))

    async def work_in_parallel() -> None:
        # Enough to keep the engine's queue from running dry, and no more in memory than that.
        await asyncio.gather(*(work() for _ in range(2 * service.engine.max_num_seqs)))

    try:
        asyncio.run(work_in_parallel())
    finally:
        service.engine.shutdown()
