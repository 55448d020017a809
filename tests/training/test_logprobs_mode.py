"""Each `logprobs_mode` against transformers' logits processors."""

import math

import pytest
import torch
import transformers as hf

from tests.support.engines import PROMPT, load_oracle, start
from vllm_rocm import SamplingParams

CASES = [
    ({"temperature": 0, "top_k": 3}, []),
    ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
    ({"top_p": 0.4}, [hf.TopPLogitsWarper(0.4)]),
    ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    (
        {"logit_bias": {7: 3.0}, "repetition_penalty": 1.5, "temperature": 1.3}
        | {"min_p": 0.02, "top_k": 40, "top_p": 0.8},
        [
            hf.SequenceBiasLogitsProcessor({(7,): 3.0}),
            hf.RepetitionPenaltyLogitsProcessor(1.5),
            hf.TemperatureLogitsWarper(1.3),
            hf.MinPLogitsWarper(0.02),
            hf.TopKLogitsWarper(40),
            hf.TopPLogitsWarper(0.8),
        ],
    ),
]


def as_row(scores):
    return torch.tensor([scores[token].logprob for token in range(384)])


@pytest.mark.parametrize("drafts", [None, {"method": "draft_model", "num_speculative_tokens": 2}])
@pytest.mark.parametrize("kind", ["logprobs", "logits"])
@pytest.mark.parametrize("stage", ["raw", "processed"])
def test_a_mixed_batch_matches_transformers(tiny, stage, kind, drafts):
    drafts = drafts and drafts | {"model": str(tiny)}
    llm = start(tiny, logprobs_mode=f"{stage}_{kind}", max_logprobs=-1, speculative_config=drafts)
    common = {"max_tokens": 5, "ignore_eos": True, "logprobs": -1, "prompt_logprobs": -1}
    params = [SamplingParams(**common, **options) for options, _ in CASES]
    outputs, oracle = llm.generate([PROMPT] * len(CASES), params, use_tqdm=False), load_oracle(tiny)

    def check(scores, logits):
        expected = logits if kind == "logits" else logits.log_softmax(-1)
        torch.testing.assert_close(as_row(scores), expected, atol=1e-4, rtol=0)

    for output, (_, processors) in zip(outputs, CASES, strict=True):
        made = output.outputs[0]
        ids = torch.tensor([PROMPT + made.token_ids])
        raw = oracle(ids).logits[0].detach()
        check(output.prompt_logprobs[-1], raw[len(PROMPT) - 2])
        for at, scores in enumerate(made.logprobs, len(PROMPT)):
            process = hf.LogitsProcessorList(processors if stage == "processed" else [])
            check(scores, (logits := process(ids[:, :at], raw[None, at - 1].clone())[0]))
            drawn = scores[token := int(ids[0, at])]
            assert drawn.logprob > -math.inf
            assert drawn.rank == 1 + (logits > logits[token]).sum()
