"""Whether two engines would compute the same KV."""

import hashlib
import json

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.models import files
from vllm_rocm.models.tensor_files import TensorFiles

_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype")
_SAMPLED_VALUES = 64


def model_digest(config: EngineConfig) -> str:
    """Of the config and of a sample from every tensor, so it tells fine-tunes apart."""
    values = {k: v for k, v in config.model.hf_config.to_dict().items() if k not in _INCIDENTAL}
    digest = hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode())
    if config.args.load_format != "dummy":
        stored = TensorFiles(files.weight_files(config.args)).tensors
        samples = {}
        for name, tensor in stored.items():  # in the order of the files
            flat = tensor.read().flatten()
            middle = flat[len(flat) // 2 :][:_SAMPLED_VALUES]
            samples[name] = middle.contiguous().view(torch.uint8).numpy().tobytes()
        digest.update(repr(sorted(samples.items())).encode())
    return digest.hexdigest()
