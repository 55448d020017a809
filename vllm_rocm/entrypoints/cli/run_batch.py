"""Run an OpenAI batch file. After an interruption, the same command goes on where it stopped."""

import argparse
import asyncio
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from vllm_rocm.entrypoints.batch.answers import Answerer
from vllm_rocm.entrypoints.batch.inputs import Input, Line
from vllm_rocm.entrypoints.batch.output_file import open_output
from vllm_rocm.entrypoints.batch.provenance import provenance_of
from vllm_rocm.entrypoints.batch.results import Result, Results
from vllm_rocm.entrypoints.cli import service_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True)
    parser.add_argument("-o", "--output-file", type=Path, required=True)
    service_flags.add(parser)


def run(args: argparse.Namespace) -> int:
    replicas = service_flags.take_replicas(args)
    engine_args, options = service_flags.read(args)
    source = Input(args.input_file, engine_args.model)
    with open_output(args.output_file) as output:
        each_engine = engine_args if replicas == 1 else service_flags.for_replicas(engine_args)
        results = Results(output, source, partial(provenance_of, engine_args, options))
        if left := source.count - results.count:
            start = partial(
                Answerer, service_flags.start, each_engine, options, results.made_with()
            )
            lines = partial(source.lines_without, bytes(results.done))
            with tqdm(
                total=source.count,
                initial=results.count,
                unit="request",
                delay=1,
                disable=output.holds_the_log,
            ) as bar:

                def keep(result: Result) -> None:
                    bar.update(results.add(result))

                if replicas == 1:
                    _run_here(start(), lines(), keep)
                else:
                    from vllm_rocm.entrypoints.batch.replicas import run_on_replicas

                    ranks = engine_args.tensor_parallel_size
                    for result in run_on_replicas(start, lines, left, replicas, ranks):
                        keep(result)
    if missing := source.count - results.count:
        raise RuntimeError(f"{missing} lines have no result. Did {args.input_file} change?")
    summary = f"{source.count} requests, {results.failures} failed. Results: {args.output_file}"
    print(summary, *filter(None, [results.first_error]), sep="\n", file=sys.stderr)
    return 0


def _run_here(answerer: Answerer, lines: Iterator[Line], keep: Callable[[Result], None]) -> None:
    async def work() -> None:
        for line in lines:
            keep(await answerer.answer(line))

    async def work_in_parallel() -> None:
        # Enough to keep the engine's queue from running dry, and no more in memory than that.
        await asyncio.gather(*(work() for _ in range(2 * answerer.engine.max_num_seqs)))

    try:
        asyncio.run(work_in_parallel())
    finally:
        answerer.engine.shutdown()
