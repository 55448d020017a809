"""From a step's hidden states to its result: rules, tokens, scores and beams."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vllm_rocm.distributed.group import Group
from vllm_rocm.kernels.interface import NO_TOKEN, Kernels
from vllm_rocm.models.family import Model
from vllm_rocm.plan import Plan, PromptSpan, StepResult, TokenMasks
from vllm_rocm.worker.beam_choice import choose_beams
from vllm_rocm.worker.logit_rules import LogitRules
from vllm_rocm.worker.scoring import PendingScores, SampleScorer, score
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows
from vllm_rocm.worker.transfer import download

PendingResult = Callable[[], StepResult]


@dataclass(frozen=True, slots=True)
class Forward:
    """What a forward pass leaves. Padding may follow the real tokens and rows."""

    hidden: Tensor  # of every token
    last_hidden: Tensor  # and, like the rest, of each row
    slots: Tensor
    seq_lens: Tensor
    token_slots: Tensor


class StepSampler:
    def __init__(self, model: Model, kernels: Kernels, tables: SlotTables, group: Group) -> None:
        self._group = group
        self._model, self._sample, self._tables = model, kernels.sample, tables
        self._rules, self._scorer = LogitRules(tables, model.vocab_size), SampleScorer()

    def prepare(
        self, plan: Plan, rows: Rows, order: list[int], output: Forward
    ) -> Callable[[TokenMasks | None], PendingResult]:
        """Queues all that needs no mask, and returns the rest. Row i is the plan's `order[i]`."""
        self._rules.update(plan)
        self._scorer.update(plan)
        count, sampling = len(order), [plan.tickets[i] if plan.samples[i] else None for i in order]
        row_of = {plan.tickets[entry]: row for row, entry in enumerate(order)}
        spans = [
            (span, self._score_prompt(span, row_of[span.ticket], rows, output.hidden))
            for span in plan.prompt_spans
        ]
        slots, lens = output.slots[:count], output.seq_lens[:count]
        raw, scored = self._model.logits(output.last_hidden[:count]), self._scorer.is_wanted
        ruled = self._rules.apply(raw, rows, slots, lens, keep=scored or bool(plan.beams))

        def sample(masks: TokenMasks | None) -> PendingResult:
            logits = ruled
            if masks is not None:
                logits = self._rules.mask(ruled, [row_of[t] for t in masks.tickets], masks.bits)
            tokens = self._sample(logits, self._tables.settings, slots, lens)
            if self._group.size > 1:  # another host's rounding must not part the ranks for good
                tokens = self._group.all_gather(tokens)[:count]
            self._tables.tokens[output.token_slots[:count], lens] = tokens
            wait = download(tokens)
            scores = self._scorer.scores(raw, tokens, rows.slots, sampling) if scored else dict
            beams = choose_beams(plan.beams, row_of, raw, logits)

            def result() -> StepResult:
                sampled = [
                    (t, token) for t, token in zip(sampling, wait(), strict=True) if t is not None
                ]
                return StepResult(
                    tokens={t: [token] for t, token in sampled if token != NO_TOKEN},
                    failed=[t for t, token in sampled if token == NO_TOKEN],
                    scores=scores(),
                    prompt_scores=[(span, pending()) for span, pending in spans],
                    beams=beams(),
                )

            return result

        return sample

    def _score_prompt(
        self, span: PromptSpan, row: int, rows: Rows, hidden: Tensor
    ) -> PendingScores:
        # The row's last token is at position max_len - 1.
        shift = int(rows.num_new[: row + 1].sum() - rows.max_lens[row])
        states, model = hidden[span.first + shift : span.end + shift], self._model
        following = self._tables.tokens[int(rows.slots[row]), span.first + 1 : span.end + 1]
        return score(
            lambda at: model.logits(states[at]), following, span.alternatives, model.vocab_size
        )
