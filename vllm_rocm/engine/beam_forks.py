"""Turns a step of a beam search into forks among its request's sequences."""

import itertools

from vllm_rocm.engine.beam_search import Path
from vllm_rocm.engine.kv_manager import Start
from vllm_rocm.engine.residents import Residents
from vllm_rocm.engine.sequence import Family, Sequence
from vllm_rocm.plan import BeamChoice, BeamStep, Extension, TokenScore


def beam_step(family: Family) -> BeamStep:
    assert family.search is not None
    beams = family.members.values()
    return BeamStep(
        [beam.ticket for beam in beams if beam.ticket is not None],
        [beam.path.total for beam in beams],
        family.search.width,
        tuple(sorted(family.request.stop_token_ids)),
    )


def advance(
    residents: Residents, family: Family, choice: BeamChoice, scores: dict[int, list[TokenScore]]
) -> bool:
    """Returns whether the search is over. If not, the members are the new beams."""
    assert family.search is not None
    beams = list(family.members.values())

    def extended(step: Extension) -> Path:
        parent = beams[step.parent]
        path, alternatives = (
            parent.path,
            None if parent.ticket is None else scores.get(parent.ticket),
        )
        return Path(path.total + step.logprob, path.length + 1, path, step, alternatives)

    paths = list(map(extended, choice.continued))
    if family.search.record(list(map(extended, choice.ended)), paths):
        return True
    # A beam's best child stays where it is. The others take the places of the dropped beams.
    heirs = {step.parent: index for index, step in reversed(list(enumerate(choice.continued)))}
    dropped = [beam for place, beam in enumerate(beams) if place not in heirs]
    children = []
    for index, step in enumerate(choice.continued):
        child = parent = beams[step.parent]
        at = len(parent.tokens)
        if heirs[step.parent] != index:
            child = dropped.pop() if dropped else _new_beam(family, parent)
            child.grammar = parent.grammar and parent.grammar.copy()
            if child.ticket is not None:
                at = residents.follow(child, parent)
        children.append((child, at))
    for (child, at), step, path in zip(children, choice.continued, paths, strict=True):
        child.tokens.append(step.token)
        child.path, child.pending = path, 0
        if child.grammar is not None:
            child.grammar.advance(step.token)
        if child.ticket is not None:
            residents.plan.rewrites.append((child.slot, at, child.tokens[at:]))
    for beam in dropped:
        residents.evict(family.members.pop(beam.index))
    return False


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
