"""Torch profiler traces, with a named range for each part of a step."""

import os
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, record_function

from vllm_rocm.device_spec import DeviceSpec


class Profiler:
    def __init__(self, device: DeviceSpec, folder: Path) -> None:
        self._activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] * device.is_gpu)]
        self._folder = folder
        self._running: profile | None = None

    def span(self, name: str) -> AbstractContextManager[object]:
        return nullcontext() if self._running is None else record_function(f"vllm_rocm.{name}")

    def start(self) -> None:
        if self._running is not None:
            raise RuntimeError("A profile is already being taken")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._running = profile(activities=self._activities)
        self._running.start()

    def stop(self) -> Path:
        if self._running is None:
            raise RuntimeError("No profile is being taken; call start_profile first")
        running, self._running = self._running, None
        running.stop()
        path = self._folder / f"vllm_rocm.{os.getpid()}.{time.time_ns()}.pt.trace.json"
        running.export_chrome_trace(str(path))
        return path
