"""The adapters that requests name, read once and kept in host memory."""

import threading
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from vllm_rocm import checks
from vllm_rocm.config import EngineConfig
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.plan import Adapter
from vllm_rocm.weights.adapter_files import adapter_files


class AdapterStore:
    """Any thread may call it."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._lock = config, threading.Lock()
        self._added: dict[LoRARequest, Adapter] = {}  # these stay as they were read
        self._on_the_hub: dict[str, tuple[Path, Path]] = {}
        # By the state of their files. Open requests keep theirs alive.
        self._read = WeakValueDictionary[tuple[Any, ...], Adapter]()
        self._by_digest = WeakValueDictionary[bytes, Adapter]()  # equal ones take room once
        self._recent = OrderedDict[LoRARequest, Adapter]()

    def add(self, request: LoRARequest) -> None:
        """In the place of any that was added with its id."""
        adapter = self.get(request)
        with self._lock:
            others = (old for old in self._added.items() if old[0].adapter_id != request.adapter_id)
            self._added = dict(others) | {request: adapter}

    def remove(self, lora_int_id: int) -> bool:
        with self._lock:
            found = [each for each in self._added | self._recent if each.adapter_id == lora_int_id]
            for each in found:
                self._added.pop(each, None)
                self._recent.pop(each, None)
        return bool(found)

    def ids(self) -> set[int]:
        with self._lock:
            return {each.adapter_id for each in self._added | self._recent}

    def get(self, request: Any) -> Adapter:
        if not isinstance(request, LoRARequest):
            raise checks.invalid("lora_request", "a LoRARequest", request)
        if not (args := self._config.args).enable_lora:
            raise ValueError("lora_request needs an engine that was started with enable_lora")
        if (adapter := self._added.get(request)) and not request.load_inplace:
            return adapter
        with self._lock:
            try:
                adapter = self._recent[request] = self._current(request)
            except (ValueError, OSError, RuntimeError) as error:  # torch's, for odd tensors
                raise ValueError(f"The adapter {request.path} cannot be used. {error}") from None
            if request in self._added:
                self._added[request] = adapter
            self._recent.move_to_end(request)
            if len(self._recent) > max(args.max_cpu_loras or 0, args.max_loras):
                self._recent.popitem(last=False)
        return adapter

    def _current(self, request: LoRARequest) -> Adapter:
        from vllm_rocm.loading.adapter import read_adapter  # imports torch

        is_folder = Path(request.path).is_dir()
        if not (is_folder or request.load_inplace) and request in self._recent:
            return self._recent[request]  # trainers delete a folder once it has been read
        if not (files := self._on_the_hub.get(request.path)) or is_folder or request.load_inplace:
            files = adapter_files(self._config.args, request.path)
        if not is_folder:
            self._on_the_hub[request.path] = files
        state = _state_of(files)
        if request.load_inplace or (adapter := self._read.get(state)) is None:
            adapter = read_adapter(self._config, self._shapes, *files)
            if _state_of(files) != state:  # it may be part old and part new
                raise ValueError("Its files changed while they were being read")
            adapter = self._read[state] = self._by_digest.setdefault(adapter.digest, adapter)
        return adapter

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        from vllm_rocm.loading.survey import survey

        return survey(self._config).adaptable


def _state_of(files: tuple[Path, Path]) -> tuple[Any, ...]:
    return tuple((s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
