"""How a caller names an adapter."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_rocm import checks


@dataclass(unsafe_hash=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # a folder that PEFT saved, or its name on the hub
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)  # read the files, changed or not

    def __post_init__(self) -> None:
        self.lora_name = checks.text("lora_name", self.lora_name)
        self.lora_int_id = checks.integer("lora_int_id", self.lora_int_id, 1)
        path: Any = self.lora_path
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not checks.text("lora_path", path):
            raise ValueError("lora_path is required: the adapter's folder, or its name on the hub")
        path = os.path.expanduser(path)
        # The engine may be a process with another working folder.
        self.lora_path = os.fspath(Path(path).absolute()) if os.path.isdir(path) else path

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path
