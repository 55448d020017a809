"""Reads generation_config.json: the ids that end a text, and the defaults for sampling."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine_args import GENERATION_CONFIG_KEYWORDS, EngineArgs
from vllm_rocm.logger import warn_once
from vllm_rocm.sampling_params import SamplingParams
from vllm_rocm.text_files import read_json
from vllm_rocm.weights import files

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
)


def read_generation_config(args: EngineArgs) -> dict[str, Any]:
    if args.generation_config in GENERATION_CONFIG_KEYWORDS:  # even `vllm` needs its EOS ids
        path = files.find(args, "generation_config.json")
    elif not (path := Path(args.generation_config, "generation_config.json")).is_file():
        raise ValueError(f"generation_config must be auto, vllm or a folder; {path} does not exist")
    if path is None:
        return {}
    if not path.read_bytes().strip():  # transformers goes by config.json then
        warn_once(f"{path} is empty, so the EOS ids come from config.json")
        return {}
    generation = read_json(path)
    with files.blaming(path):
        for token in _as_list(generation.get("eos_token_id")):
            checks.integer("eos_token_id", token)
    for name in _SAMPLING_DEFAULTS:
        try:
            SamplingParams(**_as_sampling_options({name: generation.get(name)}))
        except ValueError as error:  # transformers loads such a file, and greedy runs work
            warn_once(f"{path}: {error}. The engine's own default is used.")
            del generation[name]
    return generation


def eos_token_ids(generation: Mapping[str, Any], hf: Any) -> tuple[int, ...]:
    """config.json's id comes second, since it may be stale, or only its class's default."""
    ids = generation.get("eos_token_id", getattr(hf, "eos_token_id", None))
    return tuple(dict.fromkeys(_as_list(ids)))


def sampling_defaults(args: EngineArgs, generation: Mapping[str, Any]) -> dict[str, Any]:
    known = {} if args.generation_config == "vllm" else generation
    overrides = args.override_generation_config or {}
    wanted = {**known, **checks.known_options(overrides, _SAMPLING_DEFAULTS, (), {})}
    defaults = _as_sampling_options(wanted)
    if overrides:
        SamplingParams(**defaults)  # refuses a bad value now rather than at the first request
    return defaults


def _as_sampling_options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "max_tokens" if name == "max_new_tokens" else name: values[name]
        for name in _SAMPLING_DEFAULTS
        if values.get(name) is not None
    }


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
