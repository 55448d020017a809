"""The documented engine that its caller drives a step at a time."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from vllm_rocm import checks, envs
from vllm_rocm.engine.request_builder import LACKING_REQUEST_OPTIONS
from vllm_rocm.engine.text_engine import TextEngine
from vllm_rocm.engine.training import ModelExecutor, Trainable
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.inputs import PromptType
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.metrics import Metric
from vllm_rocm.outputs import RequestOutput
from vllm_rocm.sampling_params import SamplingParams, checked_copy


class LLMEngine(Trainable):
    """Not thread-safe: call it from one thread at a time."""

    def __init__(self, engine_args: EngineArgs) -> None:
        envs.warn_of_unread()
        self.text_engine = TextEngine(engine_args)  # internal, like all that the docs do not show
        self.model_config, self.tokenizer = self.text_engine.model_info, self.text_engine.tokenizer
        self.model_executor = ModelExecutor(self.text_engine)

    def _in_turn(self) -> AbstractContextManager[TextEngine]:
        return nullcontext(self.text_engine)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | None = None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> str:
        """Queue a request, or raise ValueError and change nothing."""
        checks.known_options(options, (), ("trace_headers",), LACKING_REQUEST_OPTIONS)
        given = params or sampling_params  # the second is the older spelling
        settings = self.text_engine.builder.settings(checked_copy(given), None, lora_request)
        self.text_engine.add(request_id, prompt, settings, arrival_time, priority)
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are passed over."""
        self.text_engine.abort([request_ids] if isinstance(request_ids, str) else request_ids)

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns the requests that have news, which may be none."""
        return self.text_engine.step()

    def has_unfinished_requests(self) -> bool:
        return self.text_engine.has_unfinished_requests()

    def get_num_unfinished_requests(self) -> int:
        return len(self.text_engine.open_requests)

    def get_tokenizer(self) -> Any:
        if self.text_engine.tokenizer is None:
            raise ValueError("With skip_tokenizer_init there is no tokenizer")
        return self.text_engine.tokenizer

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read it now, and keep it as it is until it is removed."""
        self.text_engine.builder.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Requests that are open keep it."""
        return self.text_engine.builder.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self.text_engine.builder.adapters.ids()

    def get_metrics(self) -> list[Metric]:
        return self.text_engine.get_metrics()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Returns False, and does nothing, if requests are running and are not to be recomputed."""
        return self.text_engine.reset_prefix_cache(reset_running_requests)

    def check_health(self) -> None:
        """Raises RuntimeError if a rank has died."""
        self.text_engine.executor.check_health()

    def start_profile(self) -> None:
        self.text_engine.control.start_profile()

    def stop_profile(self) -> Path:
        """Write the trace under VLLM_TORCH_PROFILER_DIR and return its file."""
        return self.text_engine.control.stop_profile()
