"""Turns a step of a beam search into forks among its request's sequences."""

import itertools
import math

from vllm_rocm.core.beam_search import Path
from vllm_rocm.core.cache.manager import Start
from vllm_rocm.core.residents import Residents
from vllm_rocm.core.sequence import Family, Sequence
from vllm_rocm.plan import BeamChoice, BeamStep, Extension, StepResult, TokenScore


def beam_step(residents: Residents, family: Family) -> BeamStep:
    assert family.search is not None
    beams = list(family.members.values())
    return BeamStep(
        [beam.ticket for beam in beams if beam.ticket is not None],
        [beam.slot for beam in beams],
        [math.nan if beam.pending else beam.path.total for beam in beams],
        len(beams[0].tokens) + beams[0].pending,
        residents.kv.common_blocks(beams),
        family.search.width,
        tuple(sorted(family.request.stop_token_ids)),
    )


def advance(residents: Residents, family: Family, choice: BeamChoice, result: StepResult) -> bool:
    """Does what the device has done, and adds the beams that it had no slots for.

    Returns whether the search is over instead.
    """
    assert family.search is not None
    beams, (continued, ended) = list(family.members.values()), choice
    paths = _extended(beams, continued, result.scores)
    if family.search.record(_extended(beams, ended, result.scores) if ended else [], paths):
        return True
    parents = [beams[step.parent] for step in continued]
    at = residents.kv.fork(beams, parents) * residents.kv.block_size
    inherited = [(each.tokens[at:], each.grammar and each.grammar.copy()) for each in parents]
    for beam in beams:
        beam.pending -= 1
    children = beams + [_new_beam(family, beams[0]) for _ in parents[len(beams) :]]
    for child, step, path, (tail, grammar) in zip(
        children, continued, paths, inherited, strict=False
    ):
        child.tokens[at:] = [*tail, step.token]
        child.path, child.grammar = path, grammar
        if grammar is not None:
            grammar.advance(step.token)
    for beam in beams[len(continued) :]:
        residents.evict(family.members.pop(beam.index))
    return False


def _extended(
    beams: list[Sequence], steps: list[Extension], scores: dict[int, list[TokenScore]]
) -> list[Path]:
    paths = []
    for step in steps:
        parent = beams[step.parent]
        path, ticket = parent.path, parent.ticket
        alternatives = scores.get(ticket) if scores and ticket is not None else None
        paths.append(Path(path.total + step.logprob, path.length + 1, path, step, alternatives))
    return paths


def start_from_siblings(residents: Residents, beam: Sequence) -> Start:
    """The most KV that a running beam can lend. Each must be computed up to its last token."""
    prompt_len, running = len(beam.request.prompt), beam.family.members.values()

    def common(other: Sequence) -> int:
        pairs = zip(beam.tokens[prompt_len:-1], other.tokens[prompt_len:-1], strict=True)
        return prompt_len + sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))

    parent = max((other for other in running if other.ticket is not None), key=common)
    return residents.kv.forked_start(parent, common(parent))


def _new_beam(family: Family, sibling: Sequence) -> Sequence:
    beam = Sequence(family, next(reversed(family.members)) + 1)
    beam.tokens = sibling.tokens[:]
    family.members[beam.index] = beam
    return beam
