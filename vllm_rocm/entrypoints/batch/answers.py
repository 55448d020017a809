"""From a batch's line to its result."""

from vllm_rocm import checks
from vllm_rocm.entrypoints.async_engine import EngineDeadError
from vllm_rocm.entrypoints.batch.inputs import Line, custom_id_of
from vllm_rocm.entrypoints.batch.results import FORMAT_VERSION, Result
from vllm_rocm.entrypoints.openai import protocol
from vllm_rocm.entrypoints.openai.chat import ChatJob
from vllm_rocm.entrypoints.openai.completions import CompletionJob
from vllm_rocm.entrypoints.openai.job import Job
from vllm_rocm.entrypoints.openai.protocol import ApiError, Json, dumps, with_member
from vllm_rocm.entrypoints.openai.service import Service

_JOBS: dict[str, type[Job]] = {"/v1/chat/completions": ChatJob, "/v1/completions": CompletionJob}


async def answer(service: Service, line: Line) -> Result:
    custom_id, status, error = None, 200, None
    try:
        fields = protocol.loads(line.text)
        custom_id = custom_id_of(fields)
        _check(line)
        body = await _run(service, fields)
    except EngineDeadError:
        raise  # the line is not at fault, so it will be tried again
    except Exception as failure:
        refusal = ApiError.of(failure)
        refusal = ApiError(refusal.status, f"Line {line.number}: {refusal}", refusal.param)
        status, body, error = refusal.status, dumps(refusal.body), refusal.body["error"]
        error |= {"code": error["type"], "line": line.number}
    response = with_member({"status_code": status, "request_id": line.result_id}, "body", body)
    head = {"id": line.result_id, "custom_id": custom_id, "error": error}
    text = with_member(head | {"format_version": FORMAT_VERSION}, "response", response)
    return Result(line.number, text, error and error["message"])


def _check(line: Line) -> None:
    if line.repeats:
        raise ValueError(f"Line {line.repeats} has the same custom_id")
    try:
        line.text.encode()
    except UnicodeEncodeError:
        raise ValueError(
            "It holds bytes that are not UTF-8, or not UTF-16 in such a file"
        ) from None


async def _run(service: Service, fields: Json) -> str:
    checks.one_of("method", fields.get("method", "POST"), ("POST",))
    checks.one_of("url", fields.get("url"), _JOBS)
    body = protocol.body_of("body", fields.get("body"))
    if protocol.flag(body, "stream"):
        raise ValueError("A batch cannot stream")
    job = await service.read(_JOBS[fields["url"]], body)
    async with job.running() as streams:
        return "".join(await job.response(streams))
