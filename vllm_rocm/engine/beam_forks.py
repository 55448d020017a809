"""Turns a step of a beam search into forks among its request's sequences."""

import itertools

from vllm_rocm.engine.beam_search import Path
from vllm_rocm.engine.kv_manager import Start
from vllm_rocm.engine.residents import Residents
from vllm_rocm.engine.sequence import Family, Sequence
from vllm_rocm.plan import BeamChoice, BeamStep, Extension, StepResult, TokenScore


def beam_step(family: Family) -> BeamStep:
    assert family.search is not None
    beams = family.members.values()
    return BeamStep(
        [beam.ticket for beam in beams if beam.ticket is not None],
        [beam.path.total for beam in beams],
        family.search.width,
        tuple(sorted(family.request.stop_token_ids)),
    )


def advance(residents: Residents, family: Family, choice: BeamChoice, result: StepResult) -> bool:
    """Returns whether the search is over. If not, the members are the new beams."""
    assert family.search is not None
    beams, (continued, ended) = list(family.members.values()), choice
    paths = _extended(beams, continued, result.scores)
    if family.search.record(_extended(beams, ended, result.scores) if ended else [], paths):
        return True
    # A beam's best child stays where it is. The others take the places of the dropped beams.
    parents = {step.parent for step in continued}
    dropped = [beam for place, beam in enumerate(beams) if place not in parents]
    rewrites, last = residents.plan.rewrites, len(beams[0].tokens)
    for (place, token, _, _), path in zip(continued, paths, strict=True):
        child = parent = beams[place]
        if parent.pending:
            child.tokens.append(token)
            # The device put its likeliest token in the slot, and that is nearly always this one.
            if child.ticket is None or result.tokens.get(child.ticket) != [token]:
                rewrites.append((child.slot, last, [token]))
        else:  # its best child has it by now
            child = dropped.pop() if dropped else _new_beam(family, parent)
            at = last if child.ticket is None else residents.follow(child, parent)
            child.tokens[at:] = tail = [*parent.tokens[at:last], token]
            child.grammar = parent.grammar and parent.grammar.copy()
            if child.ticket is not None:
                rewrites.append((child.slot, at, tail))
        child.path, child.pending = path, 0
    for beam in dropped:
        residents.evict(family.members.pop(beam.index))
    if family.request.grammar is not None:  # only now, for forks copy their parents' states
        for beam in family.members.values():
            assert beam.grammar is not None
            beam.grammar.advance(beam.tokens[last])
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


def _new_beam(family: Family, parent: Sequence) -> Sequence:
    beam = Sequence(family, next(reversed(family.members)) + 1)
    beam.tokens = parent.tokens[:]
    family.members[beam.index] = beam
    return beam
