"""What an `EngineClient` sends to its engine to start requests."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from vllm_rocm.engine.output_stream import OutputStream
from vllm_rocm.engine.request_builder import is_constrained
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.sampling_params import RequestOutputKind, SamplingParams
from vllm_rocm.text.reply_form import ReplyForm

_QUICK_ENTRIES, _QUICK_PROMPTS = 256, 4  # that the engine checks between two steps


@dataclass(frozen=True)
class Order:
    """Prompts with the same settings, which are sent and checked once for them all."""

    prompts: list[dict[str, Any]]  # each with its token ids
    params: SamplingParams  # a checked copy
    arrival: float
    priority: int
    form: ReplyForm | None = None
    seeds: list[int | None] | None = None  # one a prompt, for params that have none
    lora: LoRARequest | None = None

    def for_the_engine(self) -> "Order":
        """Log-probabilities come back a step at a time: all at once they would hold up a step."""
        params = copy.copy(self.params)
        if params.output_kind is RequestOutputKind.CUMULATIVE or params.logprobs is not None:
            params.output_kind = RequestOutputKind.DELTA
        return replace(self, prompts=[p | {"prompt": None} for p in self.prompts], params=params)

    def streams(self, request_ids: list[str]) -> list[OutputStream]:
        outputs = (
            RequestOutput(name, prompt.get("prompt"), prompt["prompt_token_ids"], None, [], False)
            for name, prompt in zip(request_ids, self.prompts, strict=True)
        )
        return [OutputStream(output, self.params) for output in outputs]

    @property
    def is_slow_to_check(self) -> bool:
        params = self.params
        lists = (params.allowed_token_ids, params.logit_bias, params.stop_token_ids)
        entries = sum(len(each or ()) for each in (*lists, *(params.stop or ())))
        is_long = entries > _QUICK_ENTRIES or len(self.prompts) > _QUICK_PROMPTS
        is_long |= any("images" in prompt for prompt in self.prompts)
        return bool(is_long or self.lora or params.bad_words or is_constrained(params, self.form))
