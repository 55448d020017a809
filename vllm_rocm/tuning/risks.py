"""Parts of a start, other than single kernels, that may take the process down."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property

import torch

from vllm_rocm import cache_dir
from vllm_rocm.config import EngineConfig
from vllm_rocm.logger import logger
from vllm_rocm.tuning import crash_notes
from vllm_rocm.tuning.trial import still_works, words_of
from vllm_rocm.tuning.verdicts import CRASHED, Verdict, VerdictFile, setup_fingerprint

GRAPHS, ALL_REDUCE, NATIVE_LIBRARY = "graphs", "the custom all-reduce", "the native library"
COMPILING = "compiling kernels side by side"
# No start can do without these.
MEASURING, WARM_UP = "the warm-up that measures memory", "the warm-up with the KV cache"
_SITE = "start"
_TO_RETRY = "To try again, run `vllm-rocm tune --clear`."
_TO_AVOID = (
    "That runs the whole model on the chosen kernels. If it crashes again, set "
    "VLLM_ROCM_REFERENCE_KERNELS=1, VLLM_ROCM_GRAPHS=0 and VLLM_ROCM_CUSTOM_ALL_REDUCE=0, "
    "or lower gpu_memory_utilization."
)


class Risks:
    """An optional one that crashed is left out of later starts with this shape and split."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config

    @cached_property
    def _file(self) -> VerdictFile:
        config = self._config
        model = {
            "shape": asdict(config.model.shape),
            "family": config.model.architecture,
            "weights": config.model.weight_format,
            "ranks": config.args.tensor_parallel_size,
        }
        folder = cache_dir.writable(config.env, "tuning")
        crash_notes.record_crashes(
            file := VerdictFile(folder, setup_fingerprint(config.device) | model)
        )
        return file

    def crashes(self) -> dict[str, str]:
        """By risk, a sentence for the user."""
        return {
            risk: f"An earlier start crashed in {risk} ({verdict.detail}). "
            + (_TO_AVOID if risk in (MEASURING, WARM_UP) else _TO_RETRY)
            for risk, verdict in self._file.verdicts.get(_SITE, {}).items()
        }

    @contextmanager
    def taking(self, risk: str) -> Iterator[None]:
        """The device must have finished its work by the end of the block."""
        try:
            with crash_notes.on_trial(self._file.path, _SITE, risk):
                yield
        except torch.OutOfMemoryError:
            raise  # it would fail the test below too
        except Exception as failure:
            if not still_works(self._config.device):  # a fault that raises, as on NVIDIA
                self._file.record(_SITE, risk, Verdict(CRASHED, detail=words_of(failure)))
                self._file.save({})
            raise

    @contextmanager
    def retrying(self, risk: str) -> Iterator[None]:
        """Nothing says which kernel was at fault. So a crash is told of until a start gets past."""
        if crash := self.crashes().get(risk):
            logger.warning("%s", crash)
        with self.taking(risk):
            yield
        if crash:
            self._file.save({}, forget=(_SITE, risk))
