"""From a step's hidden states to its result: rules, tokens, scores and beams."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.arguments import NO_TOKEN
from vllm_rocm.kernels.states import StateBatch
from vllm_rocm.kernels.transfer import download
from vllm_rocm.models.family import Model
from vllm_rocm.plan import BlockData, Plan, PromptSpan, StepResult, TokenMasks, TokenScore
from vllm_rocm.worker.beams import Beams
from vllm_rocm.worker.drafts.verifier import PendingVerdicts, Verifier
from vllm_rocm.worker.logit_rules import LogitRules
from vllm_rocm.worker.scoring import PendingScores, SampleScorer, score
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows

PendingResult = Callable[[], StepResult]


@dataclass(frozen=True, slots=True)
class Forward:
    """What a forward pass leaves. Padding may follow the real tokens and rows."""

    hidden: Tensor  # of every token, if a prompt is scored or drafts are made
    last_hidden: Tensor  # and, like the rest, of each row
    slots: Tensor
    seq_lens: Tensor
    token_slots: Tensor
    states: StateBatch | None = None


class StepSampler:
    def __init__(
        self,
        model: Model,
        tables: SlotTables,
        group: Group,
        verifier: Verifier | None,
        beams: Beams,
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        self._group, self._verifier, self._beams = group, verifier, beams
        self._model, self._sample, self._tables = model, model.sample, tables
        self._rules = LogitRules(tables, model.vocab_size)
        self._scorer = SampleScorer(logprobs_mode)

    def prepare(
        self,
        plan: Plan,
        rows: Rows,
        order: list[int],
        output: Forward,
        reads: Mapping[int, Callable[[], BlockData]],
    ) -> Callable[[TokenMasks | None], PendingResult]:
        """Queues all that needs no mask, and returns the rest. Row i is the plan's `order[i]`."""
        self._rules.update(plan)
        self._scorer.update(plan)
        count, sampling = len(order), [plan.tickets[i] if plan.samples[i] else None for i in order]
        row_of = {plan.tickets[order[row]]: row for row in reversed(range(count))}  # its first
        spans = [
            (span, self._score_prompt(span, row_of[span.ticket], rows, output.hidden))
            for span in plan.prompt_spans
        ]
        slots, lens = output.slots[:count], output.seq_lens[:count]
        raw, scored = self._model.logits(output.last_hidden[:count]), self._scorer.is_wanted
        keep = (scored and not self._scorer.is_processed) or bool(plan.beams)
        ruled = self._rules.apply(raw, rows, slots, lens, keep=keep)

        def sample(masks: TokenMasks | None) -> PendingResult:
            logits = ruled
            if masks is not None:
                logits = self._rules.mask(ruled, _rows_of(masks.tickets, row_of), masks.bits)
            tokens = self._sample(logits, self._tables.settings, slots, lens)
            if self._group.size > 1:  # another host's rounding must not part the ranks for good
                tokens = self._group.all_gather(tokens)[:count]
            self._tables.tokens[output.token_slots[:count], lens] = tokens
            wait = download(tokens)
            shown = logits if self._scorer.is_processed else raw
            scores = self._scorer.scores(shown, tokens, rows.slots, sampling) if scored else dict
            verdicts: PendingVerdicts = list
            if self._verifier is not None:
                made = output.hidden, output.states
                verdicts = self._verifier.settle(rows, *made, slots, lens, tokens)
            # Last, for a draft model has yet to write the blocks that beams copy.
            beams = self._beams.advance(plan.beams, row_of, raw, logits) if plan.beams else dict

            def result() -> StepResult:
                found = _result(sampling, wait(), scores(), verdicts(), self._tables.num_drafts)
                found.prompt_scores = [(span, pending()) for span, pending in spans]
                found.beams = beams()
                found.blocks = {ticket: pending() for ticket, pending in reads.items()}
                return found

            return result

        return sample

    def _score_prompt(
        self, span: PromptSpan, row: int, rows: Rows, hidden: Tensor
    ) -> PendingScores:
        # The row's last token is at position max_len - 1.
        shift = int(rows.num_new[: row + 1].sum() - rows.max_lens[row])
        states, model = hidden[span.first + shift : span.end + shift], self._model
        following = self._tables.tokens[int(rows.slots[row]), span.first + 1 : span.end + 1]
        how = span.alternatives, model.vocab_size, self._scorer.gives_logits
        return score(lambda at: model.logits(states[at]), following, *how)


def _rows_of(tickets: list[int], first_rows: Mapping[int, int]) -> list[int]:
    rows: list[int] = []
    for at, ticket in enumerate(tickets):
        rows.append(rows[-1] + 1 if at and ticket == tickets[at - 1] else first_rows[ticket])
    return rows


def _result(
    tickets: list[int | None],
    tokens: list[int],
    scores: dict[int, TokenScore],
    verdicts: list[tuple[int, int]],
    num_drafts: int,
) -> StepResult:
    """From what each row gave. The rows of the drafting sequences come first."""
    result, width = StepResult({}, []), num_drafts + 1
    if not (scores or verdicts or NO_TOKEN in tokens):  # the usual step, at a third of the cost
        pairs = zip(tickets, tokens, strict=True)
        result.tokens = {ticket: [token] for ticket, token in pairs if ticket is not None}
        return result
    runs = [(at * width, 1 + accepted) for at, (_, accepted) in enumerate(verdicts)]
    runs += [(row, 1) for row in range(len(verdicts) * width, len(tickets))]
    for at, (row, count) in enumerate(runs):
        if (ticket := tickets[row]) is None:
            continue
        if tokens[row] == NO_TOKEN:
            result.failed.append(ticket)
            continue
        result.tokens[ticket] = tokens[row : row + count]
        if row in scores:
            result.scores[ticket] = [scores[each] for each in range(row, row + count)]
        if at < len(verdicts):
            result.drafted[ticket] = verdicts[at][0]
    return result
