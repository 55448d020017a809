"""vLLM's offline API with no model. A test copies this in as `vllm`, and sets `FAULTS` after it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0.mock"
FAULTS = {}
sys.modules[f"{__name__}.sampling_params"] = SimpleNamespace(
    SamplingParams=SimpleNamespace, BeamSearchParams=SimpleNamespace
)


@dataclass
class EngineArgs:
    dtype: str = "auto"
    hf_token: str = ""
    load_format: str = "auto"
    max_model_len: int = 0
    gpu_memory_utilization: float = 0.5


class LLM:
    def __init__(self, model, **options):
        seen = options | {"no_stats": os.environ.get("VLLM_NO_USAGE_STATS")}
        Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
        if EngineArgs(**options).max_model_len > FAULTS.get("cache_tokens", 10**6):
            raise ValueError("4.00 GiB KV cache is needed, which is larger than the available")
        if "crash" in FAULTS:
            print(f"RootError: {FAULTS['crash']} {options}", *range(50), sep="\n", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def generate(self, prompts, settings, use_tqdm):
        time.sleep(0.001)
        fault = FAULTS.get(len(prompts))
        if fault == "memory":
            raise RuntimeError("HIP out of memory")
        if fault == "interrupt":  # as if the user pressed Ctrl-C now
            core = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            Path(__file__).with_name("core.pid").write_text(str(core.pid))
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(60)
        if not isinstance(settings, list):
            settings = [settings] * len(prompts)
        made = [[0] * (each.max_tokens - (fault == "short")) for each in settings]
        return [
            SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids)] * getattr(each, "n", 1))
            for ids, each in zip(made, settings, strict=True)
        ]

    def beam_search(self, prompts, params):
        tail = [0] * params.max_tokens
        beams = [SimpleNamespace(tokens=each["prompt_token_ids"] + tail) for each in prompts]
        return [SimpleNamespace(sequences=[beam] * params.beam_width) for beam in beams]
