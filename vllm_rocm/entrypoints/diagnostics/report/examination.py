"""The child that reads the model's limits, runs the doctor's checks, and fetches the weights."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm_rocm.engine.startup import config_without_a_device
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.entrypoints.diagnostics import doctor_report
from vllm_rocm.entrypoints.diagnostics.report.workloads import serve
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.weights.files import weight_files


def _examine(job: dict[str, Any], send: Callable[..., None]) -> None:
    try:
        args = EngineArgs(job["model"], **job["options"])
        model = config_without_a_device(args).model
        vocab_size = model.shape.vocab_size
        if not args.skip_tokenizer_init:  # some versions of vLLM refuse the ids that only pad
            vocab_size = min(vocab_size, len(load_tokenizer(args)))
    except (ValueError, OSError, RuntimeError) as error:
        send(refusal=str(error))
        return
    send(limits={"vocab_size": vocab_size, "max_model_len": model.max_model_len})
    send(checks=(checks := doctor_report.examine(args, named=True, card=None, prompt=None)))
    if args.load_format != "dummy" and checks.get("fit", {}).get("fits", True):
        # Else the first engine's start-up would count the download. A failure shows there too.
        with suppress(ValueError, OSError):
            weight_files(args)


if __name__ == "__main__":
    serve(_examine)
