"""A batch's results: their format, and which of an earlier run's still count."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from vllm_rocm.entrypoints.batch.inputs import Input
from vllm_rocm.entrypoints.batch.output_file import OutputFile
from vllm_rocm.entrypoints.batch.provenance import Provenance, changes
from vllm_rocm.entrypoints.server.protocols.errors import ApiError
from vllm_rocm.entrypoints.server.protocols.wire import Json, dumps

FORMAT_VERSION = 1
_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_\d+_([0-9a-f]{16})")
_CUT_IN_OR_AFTER_ID = re.compile(re.escape(_START) + rb'\d+(_[0-9a-f]{0,16}|_[0-9a-f]{16}".*)?')
_SUCCEEDED, _FAILED = 1, 2
# A GPU's cache varies a little between starts. Without this, a reply that fills any context would
# fail until the luckiest start came again.
_SAME_CONTEXT = 0.98


class Result(NamedTuple):
    number: int  # of its line in the input
    id: str
    context: int  # of its engine, as fitted to the KV cache
    custom_id: str | None = None
    status: int = 200
    body: str = "{}"  # JSON text
    error: Json | None = None
    lacked_context: bool = False  # it was cut short or refused for that

    def failed(self, cause: ApiError) -> "Result":
        body = ApiError(cause.status, f"Line {self.number}: {cause}", cause.param).body
        error = body["error"] | {"code": body["error"]["type"], "line": self.number}
        return self._replace(status=cause.status, body=dumps(body), error=error)


class _Stored(NamedTuple):
    digest: int  # of its line in the input
    custom_id: str | None
    failure: int | None  # a hash of its id and error
    made_with: Provenance | None  # older results of this format lack it


class Results:
    def __init__(
        self, output: OutputFile, source: Input, made_with: Callable[[], Provenance]
    ) -> None:
        """Takes in the good results that are there. A file that it refuses stays as it is."""
        self._output, self._source = output, source
        self.made_with = cache(made_with)  # no model is downloaded just to refuse a wrong file
        self.done = bytearray(len(source.digests))  # by line number
        self.first_error: str | None = None
        self._old_failures: set[int] = set()  # those that are still in the file
        self._largest_context = 0  # that a good result had
        self._resume()

    @property
    def count(self) -> int:
        return len(self.done) - self.done.count(0)

    @property
    def failures(self) -> int:
        return self.done.count(_FAILED)

    def add(self, result: Result) -> bool:
        """False if its line has one already: Ray may run a task twice."""
        if self.done[result.number]:
            return False
        context_has_shrunk = result.context < _SAME_CONTEXT * self._largest_context
        if result.lacked_context and context_has_shrunk:
            message = (
                f"It needs more than this engine's context of {result.context} tokens, which is "
                f"all that its KV cache holds. Earlier results had {self._largest_context}. "
                "Run again with a larger KV cache, or give the line a max_tokens that fits."
            )
            result = result.failed(ApiError(400, message))
        if not result.error:
            self._largest_context = max(self._largest_context, result.context)
        if not result.error or _failure_hash(result.id, result.error) not in self._old_failures:
            head: Json = {"id": result.id, "custom_id": result.custom_id, "error": result.error}
            made_with = self.made_with() | {"max_model_len": result.context}
            head |= {"format_version": FORMAT_VERSION, "made_with": made_with}
            status = {"status_code": result.status, "request_id": result.id}
            response = _with_member(status, "body", result.body)
            text = _with_member(head, "response", response)
            self._output.write(text.encode() + b"\n")
        self.done[result.number] = _FAILED if result.error else _SUCCEEDED
        self.first_error = self.first_error or (result.error and result.error["message"]) or None
        return True

    def _resume(self) -> None:
        kept, failed_ids, unended, torn_bytes = bytearray(), set(), False, 0
        for number_in_output, line in enumerate(self._output.lines(), 1):
            stored, unended = _parse(line), not line.endswith(b"\n")
            if stored is None and unended and _is_start_of_result(line):
                torn_bytes = len(line)
            elif stored and stored.failure is not None:
                self._old_failures.add(stored.failure)
                failed_ids.add(stored.custom_id)
                kept.append(False)
            elif stored and (number := self._line_of(stored)):
                kept.append(not self.done[number])
                self.done[number] = _SUCCEEDED
                context = (stored.made_with or {}).get("max_model_len", 0)
                self._largest_context = max(self._largest_context, context)
            elif not self._output.is_shared:
                raise self._foreign_line_error(number_in_output)
        has_only_errors = failed_ids and not (self.count or self._output.is_shared)
        if has_only_errors and not self._may_be_of_this_input(failed_ids):
            raise self._foreign_line_error(1)
        self.made_with()  # a model that cannot load is refused before the file changes
        if torn_bytes:
            self._output.cut_off(torn_bytes)
        elif unended:
            self._output.write(b"\n")
        if 0 in kept and self._output.keep_only(bytes(kept)):
            self._old_failures.clear()

    def _may_be_of_this_input(self, failed_ids: set[str | None]) -> bool:
        """Any failed line may have been mended, so errors are known only by their custom_id."""
        return None in failed_ids or not failed_ids.isdisjoint(self._source.custom_ids())

    def _line_of(self, stored: _Stored) -> int:
        """The number of the line that a good result answers, or 0."""
        if not stored.made_with:
            return self._source.find(stored.digest, self._source.model)
        number = self._source.find(stored.digest, stored.made_with["model"])
        if number and (changed := changes(stored.made_with, self.made_with())):
            raise ValueError(
                f"{self._output.path} holds answers that were made differently. What changed: "
                f"{changed}. Undo that, or name another output file."
            )
        return number

    def _foreign_line_error(self, number_in_output: int) -> ValueError:
        return ValueError(
            f"{self._output.path} exists, and its line {number_in_output} is no result for this "
            "input and model. Name another output file, or remove that one."
        )


def _with_member(content: Json, name: str, text: str) -> str:
    """An object that is not empty, and one more member, which is JSON text already."""
    return f"{dumps(content)[:-1]},{dumps(name)}:{text}}}"


def _parse(line: bytes) -> _Stored | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        result = json.loads(line)
        if result["format_version"] == FORMAT_VERSION and (found := _ID.fullmatch(result["id"])):
            failure = _failure_hash(result["id"], result["error"]) if result["error"] else None
            return _Stored(int(found[1], 16), result["custom_id"], failure, result.get("made_with"))
    return None


def _is_start_of_result(line: bytes) -> bool:
    line = line.rstrip(b"\0")  # after a host's crash, what never reached the disk reads as zeros
    return _START.startswith(line) or bool(_CUT_IN_OR_AFTER_ID.fullmatch(line))


def _failure_hash(result_id: str, error: Json) -> int:
    return hash((result_id, error["message"]))
