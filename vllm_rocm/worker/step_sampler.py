"""From a step's hidden states to its result: rules, tokens, scores and beams."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vllm_rocm.kernels.interface import NO_TOKEN, Kernels
from vllm_rocm.models.family import Model
from vllm_rocm.plan import Plan, PromptSpan, StepResult, TokenMasks
from vllm_rocm.worker.beam_choice import choose_beams
from vllm_rocm.worker.logit_rules import LogitRules, apply_masks
from vllm_rocm.worker.scoring import PendingScores, SampleScorer, score
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.step_layout import Rows
from vllm_rocm.worker.transfer import download


@dataclass(frozen=True, slots=True)
class Forward:
    """What a forward pass leaves. Padding may follow the real tokens and rows."""

    hidden: Tensor  # of every token
    last_hidden: Tensor  # and, like the rest, of each row
    slots: Tensor
    seq_lens: Tensor
    token_slots: Tensor


class StepSampler:
    def __init__(self, model: Model, kernels: Kernels, tables: SlotTables) -> None:
        self._model, self._sample, self._tables = model, kernels.sample, tables
        self._rules, self._scorer = LogitRules(tables, model.vocab_size), SampleScorer()

    def sample(
        self, plan: Plan, rows: Rows, order: list[int], output: Forward, masks: TokenMasks | None
    ) -> Callable[[], StepResult]:
        """Row i is entry `order[i]` of the plan."""
        self._rules.update(plan)
        self._scorer.update(plan)
        count, sampling = len(order), [plan.tickets[i] if plan.samples[i] else None for i in order]
        row_of = {plan.tickets[entry]: row for row, entry in enumerate(order)}
        spans = [
            (span, self._score_prompt(span, row_of[span.ticket], rows, output.hidden))
            for span in plan.prompt_spans
        ]
        slots, lens = output.slots[:count], output.seq_lens[:count]
        raw, keep = (
            self._model.logits(output.last_hidden[:count]),
            self._scorer.is_wanted or bool(plan.beams),
        )
        logits = self._rules.apply(raw, rows, slots, lens, keep=keep)
        if masks is not None:
            logits = logits.clone() if keep and logits is raw else logits
            apply_masks(logits, [row_of[ticket] for ticket in masks.tickets], masks.bits)
        tokens = self._sample(logits, self._tables.settings, slots, lens)
        self._tables.tokens[output.token_slots[:count], lens] = tokens
        wait = download(tokens)
        scores = self._scorer.scores(raw, tokens, rows.slots.tolist(), sampling) if keep else dict
        beams = choose_beams(plan.beams, row_of, raw, logits)

        def result() -> StepResult:
            sampled = list(zip(sampling, wait(), strict=True))
            return StepResult(
                tokens={t: [token] for t, token in sampled if t is not None and token != NO_TOKEN},
                failed=[t for t, token in sampled if t is not None and token == NO_TOKEN],
                scores=scores(),
                prompt_scores=[(span, pending()) for span, pending in spans],
                beams=beams(),
            )

        return result

    def _score_prompt(
        self, span: PromptSpan, row: int, rows: Rows, hidden: Tensor
    ) -> PendingScores:
        # The row's last token is at position max_len - 1.
        shift = int(np.sum(rows.num_new[: row + 1]) - rows.max_lens[row])
        states = hidden[span.first + shift : span.end + shift]
        following = self._tables.tokens[int(rows.slots[row]), span.first + 1 : span.end + 1]
        model = self._model
        return score(
            lambda at: model.logits(states[at]), following, span.alternatives, model.vocab_size
        )
