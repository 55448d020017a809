"""Finds the files of a LoRA adapter."""

from pathlib import Path

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.weights.repository import Repository

_SETTINGS, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def adapter_files(args: EngineArgs, name: str) -> tuple[Path, Path]:
    """Its settings and its weights, from a folder or the hub."""
    repository = Repository(args, name, None, essential=_WEIGHTS)
    if not (settings := repository.find(_SETTINGS)):
        raise ValueError(f"{name} has no {_SETTINGS}")
    if not (weights := next(filter(None, map(repository.find, _WEIGHTS)), None)):
        raise ValueError(f"{name} has no {' or '.join(_WEIGHTS)}")
    return settings, weights
