"""Finds a model's config files and its one set of weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.quantizations import ON_LOAD
from vllm_rocm.text_files import read_json
from vllm_rocm.weights.repository import Repository

_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"
_FORMATS = {"auto": [_SAFETENSORS, _PICKLES], "safetensors": [_SAFETENSORS], "pt": [_PICKLES]}
_FOREIGN = ("consolidated", "adapter_model")  # Mistral's own format, and a LoRA
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.\w+")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Each with its method, and the keys of which it must have one.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": ("modelopt", {"quantization", "quant_algo"}),
    "quantize_config.json": ("gptq", {"bits"}),
    "quant_config.json": ("awq", {"w_bit", "bits"}),
}


def _repository(args: EngineArgs) -> Repository:
    return Repository(args, args.model, args.revision, essential=("*.safetensors", "*.bin"))


def find(args: EngineArgs, name: str) -> Path | None:
    """The file, downloaded if need be, or None if the model has none of that name."""
    return _repository(args).find(name)


def read_if_present(args: EngineArgs, name: str) -> dict[str, Any]:
    """A JSON file of the model's. Empty if it has none of that name."""
    return read_json(path) if (path := find(args, name)) else {}


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Any error becomes a refusal that names the file."""
    try:
        yield
    except Exception as error:  # transformers has kinds of its own, and so may the model's code
        raise ValueError(f"{path} cannot be used: {error}") from error


def read_config(args: EngineArgs, path: Path) -> dict[str, Any]:
    """config.json, with the `quantization_config` that some tools write to a file of their own."""
    values, repository = read_json(path), _repository(args)
    levels = [each for each in (values, values.get("text_config")) if isinstance(each, dict)]
    if any(level.get(key) for level in levels for key in QUANTIZATION_KEYS):
        return values
    for name, (method, keys) in _QUANTIZATION_FILES.items():
        if method != "modelopt" and args.quantization in ON_LOAD:
            continue  # whoever quantizes on load has plain weights, and the file is a leftover
        if (found := repository.find(name, needed=False)) and keys & {*(own := read_json(found))}:
            return values | {"quantization_config": {"quant_method": method} | own}
    return values


def weight_files(args: EngineArgs) -> list[Path]:
    """Some repositories hold the weights twice, so the names that transformers reads come first."""
    repository, unsharded_names = _repository(args), _FORMATS[args.load_format]
    config = repository.find("config.json")
    if config and (named := read_json(config).get("transformers_weights")):
        return _shards_of(repository, *_listed_in(config, repository, [str(named)]))
    for unsharded in unsharded_names:
        for name in (unsharded, f"{unsharded}.index.json"):
            if path := repository.find(name):
                return _shards_of(repository, path)
        if shards := repository.matching(unsharded.replace(".", "-*-of-*.")):
            extras = _extras(repository) if unsharded == _SAFETENSORS else []
            return _one_set(args, repository, shards + extras)
    loose = repository.matching("*.safetensors") if _SAFETENSORS in unsharded_names else []
    if names := [name for name in loose if not name.startswith(_FOREIGN)] or loose:
        return _one_set(args, repository, names)
    kinds = " or ".join(unsharded_names)
    if repository.listing_failure:
        raise OSError(f"{args.model} has no {kinds}, and no index. {repository.listing_failure}")
    raise ValueError(f"{args.model} has no weights: there is no {kinds}, whole or in shards")


def _extras(repository: Repository) -> list[str]:
    """Such as a head that was saved apart, but no second copy, as model.fp16.safetensors is."""
    names = repository.matching("*.safetensors")
    return [n for n in names if not (n.startswith((*_FOREIGN, "model.")) or _SHARD.fullmatch(n))]


def _shards_of(repository: Repository, path: Path) -> list[Path]:
    """The shards of an index, or else the file itself."""
    if not path.name.endswith(".index.json"):
        return [path]
    shard_of = read_json(path).get("weight_map")
    names = list(shard_of.values()) if isinstance(shard_of, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} needs a weight_map that names the file of each tensor")
    return _listed_in(path, repository, sorted(set(names)))


def _listed_in(lister: Path, repository: Repository, names: list[str]) -> list[Path]:
    found = {name: repository.find(name) for name in names}
    if lost := [name for name, path in found.items() if path is None]:
        raise ValueError(f"{lister} lists {', '.join(lost)}, which the model lacks")
    return [path for path in found.values() if path]


def _one_set(args: EngineArgs, repository: Repository, names: list[str]) -> list[Path]:
    """With no index, only their names tell whether shards belong together."""
    sets = [shard.groups() for name in names if (shard := _SHARD.fullmatch(name))]
    are_mixed, are_too_few = len(set(sets)) > 1, sets and len(sets) < int(sets[0][1])
    if are_mixed or are_too_few:
        raise ValueError(
            f"{args.model} has no index, and its shards are not one whole set: {', '.join(names)}"
        )
    return [path for name in names if (path := repository.find(name))]
