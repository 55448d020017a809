"""Steps of made-up sequences that reach the peak of memory and every variant of every kernel."""

from collections.abc import Collection, Sequence

import numpy as np

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.kernels.encodings.base import tensors_of
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.dispatch import Choices
from vllm_rocm.plan import Admission, Image, Plan, Sampling, TokenMasks
from vllm_rocm.worker.model_runner import ModelRunner

_PLAIN = Sampling(temperature=1.0, top_p=0.9)
_EVERY_RULE = Sampling(
    temperature=1.0,
    repetition_penalty=1.1,
    logit_bias=((0, 1.0),),
    allowed_token_ids=(0, 1),
    bad_sequences=((0, 0),),
    logprobs=1,
)


def warm_up(
    runner: ModelRunner,
    limits: SchedulerConfig,
    operations: Collection[Operation],
    choices: Collection[Choices],
) -> None:
    """Call it before any request: the slots' block tables must still point at the scratch page."""
    longest, budget = runner.tables.max_len, limits.max_num_batched_tokens
    _step(runner, _lengths(budget, limits.max_num_seqs, longest), _EVERY_RULE)
    for length in sorted({min(n, longest) for each in operations for n in each.warm_up_prompts()}):
        prompts = min(limits.max_num_seqs, -(-budget // length))
        _step(runner, _lengths(budget, prompts, length), _PLAIN)
    _step(runner, [1, min(2, longest, budget - 1)][: limits.max_num_seqs], _PLAIN)
    if (drafts := limits.speculation) and (rows := drafts.num_speculative_tokens + 1) < longest:
        count = min(limits.max_num_seqs, drafts.disable_by_batch_size, budget // rows)
        for sequences in {1, count} if count else ():
            _step(runner, [1] * sequences, _EVERY_RULE, drafting=True)
    runner.warm_up_sharing(limits.max_num_seqs)
    sizes = {1}.union(*(each.warm_up_tokens() for each in choices))
    head = None if runner.model.pooling_head else runner.model.head
    head_sites = [site for each in choices for site in each.of(head.gemm)] if head else []
    most_scored = max((site.rows[1] for site in head_sites), default=0)
    for tokens in sorted(size for size in sizes if size <= budget):
        _step(runner, _lengths(tokens, min(tokens, limits.max_num_seqs), longest), _PLAIN)
        if head and limits.max_num_seqs < tokens <= most_scored:  # a prompt's scores take more rows
            like, size = tensors_of(head.weight)[0], (tokens, head.weight.shape[1])
            runner.model.logits(like.new_zeros(size, dtype=head.weight.dtype))


def warm_up_images(runner: ModelRunner, limits: SchedulerConfig, *, largest: bool) -> None:
    """In a step that is as full as one prompt can make it."""
    if runner.images is None:
        return
    from PIL.Image import new

    vision = runner.images.tower.vision
    size, options = vision.largest() if largest else ((224, 224), {})
    pixels, tokens, grid = vision.processed(new("RGB", size), options)
    image = Image(0, tokens, b"", np.arange(tokens), vision.two_way, grid[1], 0, pixels)
    length = min(limits.max_num_batched_tokens, runner.tables.max_len)
    if vision.two_way and tokens > length:  # it would be refused, but it bounds those that fit
        runner.images.tower([pixels])
    else:
        _step(runner, [length], _PLAIN, images=[image])
    runner.images.forget()


def _lengths(tokens: int, sequences: int, longest: int) -> list[int]:
    lengths, spare = [], tokens - sequences
    for _ in range(sequences):
        lengths.append(1 + min(spare, longest - 1))
        spare -= lengths[-1] - 1
    return lengths


def _step(
    runner: ModelRunner,
    lengths: list[int],
    sampling: Sampling,
    *,
    drafting: bool = False,
    images: Sequence[Image] = (),
) -> None:
    slots = list(range(len(lengths)))
    admissions = [Admission(slot, [0] * n, n, 0, sampling) for slot, n in enumerate(lengths)]
    admissions[0].images += images
    if runner.model.adapters:  # such a step runs the kernels of any other too
        admissions[0].adapter = 0
    plan = Plan(slots, admissions, [], slots, slots, lengths, lengths, [True] * len(slots))
    plan.drafting = slots if drafting else []
    runner.forward(plan)
    bits = np.full((1, -(-runner.model.vocab_size // 32)), -1, np.int32)
    runner.sample(TokenMasks([0], bits) if sampling is _EVERY_RULE else None)()
