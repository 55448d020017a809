"""Turns a step of a beam search into forks among its request's sequences."""

import itertools
import math

from vllm_rocm.core.beam_search import BeamPath
from vllm_rocm.core.cache.manager import Prefix
from vllm_rocm.core.running_batch import RunningBatch
from vllm_rocm.core.sequence import Sequence, SequenceGroup
from vllm_rocm.plan import BeamChoice, BeamStep, Extension, StepResult, TokenScore


def beam_step(batch: RunningBatch, group: SequenceGroup) -> BeamStep:
    assert group.search is not None
    beams = list(group.seqs.values())
    return BeamStep(
        [beam.ticket for beam in beams if beam.ticket is not None],
        [beam.slot for beam in beams],
        [math.nan if beam.num_pending else beam.path.total for beam in beams],
        len(beams[0].tokens) + beams[0].num_pending,
        batch.kv.num_common_blocks(beams),
        group.search.width,
        tuple(sorted(group.request.stop_token_ids)),
    )


def advance(
    batch: RunningBatch, group: SequenceGroup, choice: BeamChoice, result: StepResult
) -> bool:
    """Does what the device has done, and adds the beams that it had no slots for.

    Returns whether the search is over instead.
    """
    assert group.search is not None
    beams, (continued, ended) = list(group.seqs.values()), choice
    paths = _extended(beams, continued, result.scores)
    if group.search.record(_extended(beams, ended, result.scores) if ended else [], paths):
        return True
    parents = [beams[step.parent] for step in continued]
    # A child keeps the tokens of the blocks that all share, and takes the rest from its parent.
    num_common = batch.kv.fork(beams, parents) * batch.kv.block_size
    inherited = [(p.tokens[num_common:], p.grammar and p.grammar.copy()) for p in parents]
    for beam in beams:
        beam.num_pending -= 1
    children = beams + [_new_beam(group, beams[0]) for _ in parents[len(beams) :]]
    for child, step, path, (tail, grammar) in zip(
        children, continued, paths, inherited, strict=False
    ):
        child.tokens[num_common:] = [*tail, step.token]
        child.path, child.grammar = path, grammar
        if grammar is not None:
            grammar.advance(step.token)
    for beam in beams[len(continued) :]:
        batch.evict(group.seqs.pop(beam.index))
    return False


def _extended(
    beams: list[Sequence], steps: list[Extension], scores: dict[int, list[TokenScore]]
) -> list[BeamPath]:
    paths = []
    for step in steps:
        parent = beams[step.parent]
        path, ticket = parent.path, parent.ticket
        alternatives = scores.get(ticket) if scores and ticket is not None else None
        paths.append(BeamPath(path.total + step.logprob, path.length + 1, path, step, alternatives))
    return paths


def prefix_from_siblings(batch: RunningBatch, beam: Sequence) -> Prefix:
    """The most KV that a running beam can lend. Each must be computed up to its last token."""
    prompt_len, siblings = len(beam.request.prompt), beam.group.seqs.values()

    def common_length(other: Sequence) -> int:
        pairs = zip(beam.tokens[prompt_len:-1], other.tokens[prompt_len:-1], strict=True)
        return prompt_len + sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))

    parent = max((other for other in siblings if other.ticket is not None), key=common_length)
    prefix = batch.forked_prefix(parent, common_length(parent))
    assert prefix is not None, "beams keep their windows"
    return batch.kv.with_state(beam, prefix)


def _new_beam(group: SequenceGroup, sibling: Sequence) -> Sequence:
    beam = Sequence(group, next(reversed(group.seqs)) + 1)
    beam.tokens = sibling.tokens[:]
    group.seqs[beam.index] = beam
    return beam
