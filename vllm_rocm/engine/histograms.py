"""The engine's histograms. Their bounds are vLLM's, so that series of both servers can be added."""

import bisect
import itertools
from collections.abc import Sequence

from vllm_rocm.metrics import Histogram

# fmt: off
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5,
                10, 20, 40, 80, 160, 640, 2560)
_LATER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10,
                20, 40, 80)
_PHASE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920,
          7680)
# fmt: on


class Tally:
    def __init__(self, name: str, bounds: Sequence[float]) -> None:
        self._name, self._bounds = name, [float(bound) for bound in bounds]
        self._counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def histogram(self, labels: dict[str, str]) -> Histogram:
        bounds = [*map(str, self._bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return Histogram(f"vllm:{self._name}", labels, buckets["+Inf"], self._sum, buckets)


class Histograms:
    def __init__(self, max_model_len: int) -> None:
        series = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        lengths = [length for length in series if length <= max_model_len]
        self.first_token = Tally("time_to_first_token_seconds", _FIRST_TOKEN)
        self.between_tokens = Tally("inter_token_latency_seconds", _LATER_TOKEN)
        self.per_token = Tally("request_time_per_output_token_seconds", _LATER_TOKEN)
        self.end_to_end = Tally("e2e_request_latency_seconds", _PHASE)
        self.queue = Tally("request_queue_time_seconds", _PHASE)
        self.prefill = Tally("request_prefill_time_seconds", _PHASE)
        self.decode = Tally("request_decode_time_seconds", _PHASE)
        self.inference = Tally("request_inference_time_seconds", _PHASE)
        self.prompt_len = Tally("request_prompt_tokens", lengths)
        self.output_len = Tally("request_generation_tokens", lengths)
        self.longest_output = Tally("request_max_num_generation_tokens", lengths)
        self.step_tokens = Tally("iteration_tokens_total", [1, *(2**n for n in range(3, 15))])

    def snapshot(self, labels: dict[str, str]) -> list[Histogram]:
        return [tally.histogram(labels) for tally in vars(self).values()]
