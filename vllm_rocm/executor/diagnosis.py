"""When one rank fails, all do. This finds the one at fault."""

import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_rocm.distributed.rendezvous import CollectiveError


class RankError(RuntimeError):
    """Its first line says it all, and a rank's stack may follow."""


class Failure(NamedTuple):
    """An exception, as text: its class may not survive pickling."""

    summary: str
    stack: str
    refusal: str | None  # its message, if the user's options or files are the cause
    secondary: bool  # a collective failed, so the cause is most likely on another rank

    @staticmethod
    def of(error: Exception) -> "Failure":
        first_line = str(error).partition("\n")[0]
        return Failure(
            f"{type(error).__name__}: {first_line}",
            "".join(traceback.format_exception(error)),
            str(error) if isinstance(error, ValueError | OSError) else None,
            isinstance(error, CollectiveError),
        )


class RankStatus(NamedTuple):
    progress: int  # the rank with the least is the furthest behind
    trouble: str | None
    stack: str


def diagnose(
    failures: Mapping[int, Failure],
    ended: Mapping[int, str],
    answers: Sequence[RankStatus | None],
    waited: str,
    on_gpus: bool,
) -> str:
    """`ended` says how ranks died, and `answers` has None for each rank that gave none."""
    for rank, ending in ended.items():
        return f"Rank {rank} died with {ending}"
    for rank, failure in failures.items():
        if not failure.secondary:
            return f"Rank {rank} failed with {failure.summary}\n{failure.stack}"
    found = {rank: answer for rank, answer in enumerate(answers) if answer is not None}
    if silent := [rank for rank in range(len(answers)) if rank not in found]:
        return f"Rank {silent[0]} does not answer. {waited}".strip()
    last = min(found, key=lambda rank: found[rank].progress)
    behind = any(answer.progress > found[last].progress for answer in found.values())
    if behind and waited:
        return f"Rank {last} hangs. {waited}\nIt is at:\n{found[last].stack}"
    for rank, answer in found.items():
        if cause := answer.trouble or (rank in failures and failures[rank].summary):
            return f"{cause} (seen by rank {rank})"
    advice = " If the GPUs talk over PCIe, try NCCL_P2P_DISABLE=1." if on_gpus else ""
    return f"The ranks hang. {waited}{advice}\nRank {last} is at:\n{found[last].stack}"
