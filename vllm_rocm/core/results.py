"""Takes in a step's result: appends the new tokens, and ends the sequences that are done."""

import math

from vllm_rocm.core import beam_forks
from vllm_rocm.core.scheduler import NOT_FINITE, Scheduler
from vllm_rocm.core.sequence import Sequence, Update
from vllm_rocm.plan import StepResult


def apply_result(scheduler: Scheduler, result: StepResult) -> None:
    by_ticket = scheduler.batch.by_ticket
    for span, scores in result.prompt_scores:
        if (seq := by_ticket.get(span.ticket)) and seq.group.prompt_scores is not None:
            seq.group.prompt_scores[span.first : span.end] = scores
    for ticket, data in result.blocks.items():
        if seq := by_ticket.get(ticket):
            seq.group.exported_kv = data
    for ticket in result.failed:
        if (seq := by_ticket.get(ticket)) and not seq.group.search:  # one beam may just end
            _retry_or_fail(scheduler, seq)
    for ticket, tokens in result.tokens.items():
        if (seq := by_ticket.get(ticket)) and not seq.group.search:
            _append(scheduler, seq, ticket, tokens, result)
    for ticket, vector in result.vectors.items():
        if seq := by_ticket.get(ticket):
            name = seq.request.request_id
            scheduler.updates.append(Update(name, 0, [], None, seq.group, "length", vector=vector))
            scheduler.abort(name)
    for ticket, choice in result.beams.items():
        seq = by_ticket.get(ticket)
        if seq is None or (seq.grammar and _end_if_grammar_failed(scheduler, seq)):
            continue
        if math.isnan(sum([steps[0].logprob for steps in choice if steps])):
            _retry_or_fail(scheduler, seq)
        elif beam_forks.advance(scheduler.batch, seq.group, choice, result):
            scheduler.finish_search(seq.group)


def _append(
    scheduler: Scheduler, seq: Sequence, ticket: int, new_tokens: list[int], result: StepResult
) -> None:
    if seq.grammar is not None and _end_if_grammar_failed(scheduler, seq):
        return
    seq.num_pending -= 1
    request, tokens, reason = seq.request, seq.tokens, None
    scores = result.scores.get(ticket) if result.scores else None
    update = Update(request.request_id, seq.index, new_tokens, scores, seq.group)
    if ticket in result.drafted:
        # The scheduler counted all of its drafts as accepted. The rejected ones are taken back.
        speculation = scheduler.config.speculation
        assert speculation is not None
        update.drafted, update.accepted = result.drafted[ticket], len(new_tokens) - 1
        seq.num_pending -= speculation.num_speculative_tokens
        seq.num_computed -= speculation.num_speculative_tokens - update.accepted
        seq.draft_backoff.record(update.accepted * scheduler.draft_worth)
    old_length = len(tokens)
    for token in new_tokens:
        tokens.append(token)
        stopped = token in request.stop_token_ids and (not seq.grammar or seq.grammar.may_end)
        if stopped or len(tokens) >= request.max_len:
            update.tokens = tokens[old_length:]  # without the drafts that were accepted after it
            update.scores = scores and scores[: len(update.tokens)]
            update.finish_reason = reason = "stop" if stopped else "length"
            break
        if seq.grammar is not None:
            seq.grammar.advance(token)
    if len(tokens) // scheduler.config.block_size > seq.num_published_blocks:
        scheduler.kv.publish(seq)
    scheduler.updates.append(update)
    if reason is not None:
        scheduler.abort(request.request_id, seq.index)


def _end_if_grammar_failed(scheduler: Scheduler, seq: Sequence) -> bool:
    """A failed grammar allows only EOS, which must not pass for a good ending."""
    peers = seq.group.seqs.values() if seq.group.search else [seq]
    if error := next(filter(None, (p.grammar and p.grammar.error for p in peers)), None):
        scheduler.end_in_error(seq, f"The grammar failed while generating: {error}")
    return bool(error)


def _retry_or_fail(scheduler: Scheduler, seq: Sequence) -> None:
    """For a sequence whose logits were not finite.

    A NaN spreads to the earlier tokens of its chunk, so none of its blocks can be trusted. If it
    borrowed blocks, it may have caught the NaN from their owner, so it is recomputed without them.
    """
    group = seq.group
    for each in group.seqs.values() if group.search else [seq]:
        if each.ticket is not None:
            scheduler.kv.forget(each)
    group.exported_kv = None
    if seq.num_borrowed_blocks:
        group.reads_prefix_cache = False
        if group.prompt_scores and len(seq.tokens) == len(seq.request.prompt):
            group.prompt_scores.clear()
        scheduler.preempt(seq)
    else:
        scheduler.end_in_error(seq, NOT_FINITE)
