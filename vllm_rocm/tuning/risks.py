"""Optional parts of a start, other than single kernels, that may take the process down."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property

import torch

from vllm_rocm import cache_dir
from vllm_rocm.config import EngineConfig
from vllm_rocm.tuning import crash_notes
from vllm_rocm.tuning.trial import still_works, words_of
from vllm_rocm.tuning.verdicts import CRASHED, Verdict, VerdictFile, setup_fingerprint

GRAPHS, ALL_REDUCE, NATIVE_LIBRARY = "graphs", "the custom all-reduce", "the native library"
_SITE = "start"


class Risks:
    """One that has crashed is left out of later starts, with this model's shape and split."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config

    @cached_property
    def _file(self) -> VerdictFile:
        config = self._config
        use = {"shape": asdict(config.model.shape), "ranks": config.args.tensor_parallel_size}
        folder = cache_dir.writable(config.env, "tuning")
        crash_notes.record_crashes(
            file := VerdictFile(folder, setup_fingerprint(config.device) | use)
        )
        return file

    def crashes(self) -> dict[str, str]:
        """By risk, a sentence for the user."""
        return {
            risk: f"An earlier start crashed in {risk} ({verdict.detail}). "
            "To try again, run `vllm-rocm tune --clear`."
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
