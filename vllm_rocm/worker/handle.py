"""What users' code sees of a worker, under vLLM's names. See docs/training.md."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from vllm_rocm.config import EngineConfig
from vllm_rocm.worker.reloadable import Reloadable

Weights = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
_NOT_PAIRS = "New weights must be pairs of a name and a tensor, but found {}"


class ModelInfo:
    """`model_config`: the fields of ours, and those of vLLM's that tools read."""

    max_model_len: int
    sampling_defaults: dict[str, Any]

    def __init__(self, config: EngineConfig) -> None:
        args, model = config.args, config.model
        vars(self).update(vars(model))
        self.model, self.tokenizer = args.model, args.tokenizer or args.model
        self.served_model_name = args.served_model_name or args.model
        self.dtype: torch.dtype = getattr(torch, model.shape.dtype)
        self.hf_text_config, self.architectures = model.hf_config, [model.architecture]
        self.is_multimodal_model, self.shape = model.vision is not None, model.shape
        self.seed, self.trust_remote_code = args.seed or 0, args.trust_remote_code
        self.max_logprobs, self.logprobs_mode = args.max_logprobs, args.logprobs_mode
        self.enable_sleep_mode = args.enable_sleep_mode

    def get_vocab_size(self) -> int:
        return self.shape.vocab_size

    def get_hidden_size(self) -> int:
        return self.shape.hidden_size


def _pairs(weights: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(weights, str) or not isinstance(weights, Iterable):
        raise ValueError(_NOT_PAIRS.format(type(weights).__name__))
    for each in weights.items() if isinstance(weights, Mapping) else weights:
        match each:
            case (str(name), Tensor() as tensor):
                yield name, tensor
            case (first, second):
                kinds = f"{type(first).__name__} and {type(second).__name__}"
                raise ValueError(_NOT_PAIRS.format(kinds))
            case _:
                raise ValueError(_NOT_PAIRS.format(type(each).__name__))


class ModelHandle:
    def __init__(self, worker: Reloadable) -> None:
        self._worker = worker

    def load_weights(self, weights: Weights) -> set[str]:
        """Returns the names that it was given."""
        names = set()
        for name, tensor in _pairs(weights):
            self._worker.load_weight(name, tensor)
            names.add(name)
        return names


class RunnerHandle:
    def __init__(self, worker: Reloadable) -> None:
        self._worker, self.model = worker, ModelHandle(worker)

    def get_model(self) -> ModelHandle:
        return self.model

    def reload_weights(
        self,
        weights_iterator: Weights | None = None,
        weights_path: str | os.PathLike[str] | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """From the pairs, or else from that folder, or else from the files last loaded."""
        if not is_checkpoint_format:
            raise ValueError("is_checkpoint_format=False is not supported: send whole weights")
        if weights_iterator is not None:
            self.model.load_weights(weights_iterator)
        else:
            self._worker.load_files(None if weights_path is None else os.fspath(weights_path))


class WorkerHandle:
    """The `self` of a worker extension, and what a function in `collective_rpc` gets."""

    def __init__(self, worker: Reloadable, config: EngineConfig, rank: int, device: Any) -> None:
        self.model_runner, self.model_config = RunnerHandle(worker), ModelInfo(config)
        self.rank, self.device, self.local_rank = rank, device, device.index or 0

    def get_model(self) -> ModelHandle:
        return self.model_runner.model

    def apply_model(self, func: Callable[[ModelHandle], Any]) -> Any:
        return func(self.model_runner.model)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.reload_weights(*args, **kwargs)


def handle_class(extension_name: str | None) -> type[WorkerHandle]:
    if not extension_name:
        return WorkerHandle
    try:
        extension = resolve_name(extension_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"worker_extension_cls must be `module.Class`, in a module that every worker can "
            f"import, but {extension_name!r} is not: {error}"
        ) from None
    if not isinstance(extension, type):
        raise ValueError(f"worker_extension_cls must name a class, but {extension_name!r} is none")
    if taken := [n for n in vars(WorkerHandle) if n[0] != "_" and hasattr(extension, n)]:
        raise ValueError(f"worker_extension_cls defines {taken[0]}, which workers already have")
    return type(extension.__name__, (WorkerHandle, extension), {})
