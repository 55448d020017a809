"""From a batch's line to its result."""

from collections.abc import Callable
from random import Random

from vllm_rocm import checks
from vllm_rocm.engine.dispatcher import EngineDeadError
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.batch.inputs import Line, custom_id_of
from vllm_rocm.entrypoints.batch.provenance import Provenance, changes, provenance_of
from vllm_rocm.entrypoints.batch.results import Result
from vllm_rocm.entrypoints.server.protocols import wire
from vllm_rocm.entrypoints.server.protocols.chat import ChatJob
from vllm_rocm.entrypoints.server.protocols.completions import CompletionJob
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.job import Job
from vllm_rocm.entrypoints.server.protocols.pooling import POOLING_JOBS
from vllm_rocm.entrypoints.server.protocols.responses import ResponseJob
from vllm_rocm.entrypoints.server.protocols.wire import Json
from vllm_rocm.entrypoints.server.service import Service, ServiceOptions
from vllm_rocm.text.encoding import too_long

_JOBS: dict[str, type[Job]] = {job.PATH: job for job in (ChatJob, CompletionJob, ResponseJob)}
_JOBS |= POOLING_JOBS


class Answerer:
    def __init__(
        self,
        start_service: Callable[[EngineArgs, ServiceOptions], Service],
        args: EngineArgs,
        options: ServiceOptions,
        made_with: Provenance,
    ) -> None:
        self._service, self._seed = start_service(args, options), args.seed
        self.engine = self._service.engine
        # A replica may load hours after the job began, and from another host's disk.
        if changed := changes(made_with, provenance_of(args, options)):
            self.engine.shutdown()
            raise ValueError(f"The engine did not load what the job began with: {changed}")

    async def answer(self, line: Line) -> Result:
        result = Result(line.number, line.result_id, self.engine.max_model_len)
        try:
            fields = wire.loads(line.text)
            result = result._replace(custom_id=(custom_id := custom_id_of(fields)))
            _check_line(line)
            body, is_cut = await self._run(custom_id, fields)
        except EngineDeadError:
            raise  # the line is not at fault
        except Exception as failure:
            is_too_long = too_long(result.context) in str(failure)
            return result.failed(ApiError.of(failure))._replace(lacked_context=is_too_long)
        return result._replace(body=body, lacked_context=is_cut)

    async def _run(self, custom_id: str, fields: Json) -> tuple[str, bool]:
        """The response, and whether the context cut it short."""
        checks.one_of("method", fields.get("method", "POST"), ("POST",))
        checks.one_of("url", fields.get("url"), _JOBS)
        body = wire.body_of("body", fields.get("body"))
        if wire.flag(body, "stream"):
            raise ValueError("A batch cannot stream")
        job = await self._service.read(_JOBS[fields["url"]], body)
        # The engine's own seeds follow the order of arrival, and begin again in each engine.
        seeds = None if self._seed is None else Random(f"{self._seed} {custom_id}")
        async with job.running(seeds) as streams:
            return "".join(await job.response(streams)), job.is_cut_by_context


def _check_line(line: Line) -> None:
    if line.repeats:
        raise ValueError(f"Line {line.repeats} has the same custom_id")
    try:
        line.text.encode()
    except UnicodeEncodeError:
        raise ValueError(
            "It holds bytes that are not UTF-8, or not UTF-16 in such a file"
        ) from None
