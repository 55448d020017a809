"""Run an OpenAI batch file. After an interruption, the same command goes on where it stopped."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vllm_rocm import checks
from vllm_rocm.entrypoints.async_engine import EngineDeadError
from vllm_rocm.entrypoints.cli import service_flags
from vllm_rocm.entrypoints.cli.batch_files import Line, Results, input_lines, open_results
from vllm_rocm.entrypoints.openai import protocol
from vllm_rocm.entrypoints.openai.chat import ChatJob
from vllm_rocm.entrypoints.openai.completions import CompletionJob
from vllm_rocm.entrypoints.openai.protocol import ApiError, Json
from vllm_rocm.entrypoints.openai.service import Job, Service

_JOBS: dict[str, type[Job]] = {"/v1/chat/completions": ChatJob, "/v1/completions": CompletionJob}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True)
    parser.add_argument("-o", "--output-file", type=Path, required=True)
    service_flags.add(parser)


def run(args: argparse.Namespace) -> int:
    engine_args, options = service_flags.read(args)
    expected = {line.result_id for line in input_lines(args.input_file, engine_args.model)}
    with open_results(args.output_file, expected) as results:
        if len(results.failed_by_id) < len(expected):
            service = service_flags.start(engine_args, options)
            bar = tqdm(total=len(expected), initial=len(results.failed_by_id), unit="request")
            try:
                lines = input_lines(args.input_file, engine_args.model)
                asyncio.run(_run_all(service, _pending(lines, results), results, bar))
            finally:
                bar.close()
                service.engine.shutdown()
    failed = sum(results.failed_by_id.values())
    print(
        f"{len(expected)} requests, {failed} failed. Results: {args.output_file}", file=sys.stderr
    )
    return 0


def _pending(lines: Iterator[Line], results: Results) -> Iterator[tuple[Line, str | None, Any]]:
    """Each line that has no result yet, its custom_id, and its fields or what is wrong with it."""
    first_use: dict[str, int] = {}
    for line in lines:
        custom_id = None
        found: Json | ValueError
        try:
            found = protocol.loads(line.text)
            custom_id = checks.text("custom_id", found.get("custom_id"))
            if (first := first_use.setdefault(custom_id, line.number)) != line.number:
                raise ValueError(f"Line {first} has the same custom_id")
            line.text.encode()
        except UnicodeEncodeError:
            found = ValueError("It holds bytes that are not UTF-8")
        except ValueError as error:
            found = error
        if line.result_id not in results.failed_by_id:
            yield line, custom_id, found


async def _run_all(service: Service, pending: Iterator[Any], results: Results, bar: Any) -> None:
    async def work() -> None:
        for line, custom_id, found in pending:
            status, error = 200, None
            try:
                body = await _answer(service, found)
            except EngineDeadError:
                raise  # the line is not at fault, so a later run tries it again
            except Exception as failure:
                refusal = ApiError.of(failure)
                refusal = ApiError(refusal.status, f"Line {line.number}: {refusal}", refusal.param)
                status, body = refusal.status, refusal.body
                error = body["error"] | {"code": body["error"]["type"], "line": line.number}
            response = {"status_code": status, "request_id": line.result_id, "body": body}
            results.add(line.result_id, custom_id, response, error)
            bar.update()

    # Enough to keep the engine's queue from running dry, and no more in memory than that.
    await asyncio.gather(*(work() for _ in range(2 * service.engine.max_num_seqs)))


async def _answer(service: Service, fields: Json | ValueError) -> Json:
    if isinstance(fields, ValueError):
        raise fields
    checks.one_of("method", fields.get("method", "POST"), ("POST",))
    checks.one_of("url", fields.get("url"), _JOBS)
    body = protocol.without_nulls("body", fields.get("body"))
    if protocol.flag(body, "stream"):
        raise ValueError("A batch cannot stream")
    job = await service.read(_JOBS[fields["url"]], body)
    async with service.running(job) as streams:
        return await job.response(streams)
