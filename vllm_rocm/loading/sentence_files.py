"""Reads the files of sentence-transformers. What they ask for is applied, or refused by name."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.layers.pooling_head import ACTIVATIONS
from vllm_rocm.pooling import MODES, Dense
from vllm_rocm.text_files import read_any_json
from vllm_rocm.weights import files

MODULES = "modules.json"
_OLDER_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# For each module, those that may come just before it. Dropout does nothing, wherever it is.
_MAY_FOLLOW = {
    "Transformer": ("",),
    "Pooling": ("Transformer",),
    "Dense": ("Pooling", "Dense"),
    "Normalize": ("Pooling", "Dense", "Normalize"),
}
_SETTINGS_FILES = ("bert", "roberta", "camembert", "xlm-roberta")
_LACKING_SETTINGS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("tokenizer_name_or_path", "model_args", "model_kwargs", "tokenizer_args"),
    *("processor_kwargs", "config_args", "config_kwargs"),
)


@dataclass
class SentenceFiles:
    """The defaults are those of a model that has none."""

    modes: tuple[str, ...] = ()
    dense: list[Dense] = field(default_factory=list)
    normalizes: bool = False
    is_cross_encoder: bool = False
    activation: str | None = None  # of a cross-encoder, as torch's path
    max_seq_length: int | None = None
    lowers_case: bool = False
    ends_with_eos: bool = False
    text_prefix: str = ""
    dimensions: int | None = None


def read_sentence_files(args: EngineArgs) -> SentenceFiles:
    found, tokenizer = SentenceFiles(), files.read_if_present(args, "tokenizer_config.json")
    if type(length := tokenizer.get("model_max_length")) is int and length > 0:
        found.max_seq_length = length  # newer releases of sentence-transformers keep it there
    # transformers 5 passes over this, but embedders such as e5-mistral were trained with it.
    found.ends_with_eos = bool(tokenizer.get("add_eos_token") and tokenizer.get("eos_token"))
    if (path := files.find(args, MODULES)) is None:
        return found
    try:
        _read_whole_model(found, files.read_if_present(args, "config_sentence_transformers.json"))
        last = ""
        for kind, folder in _modules(path):
            if last not in _MAY_FOLLOW[kind]:
                raise ValueError(f"The module {kind} cannot come after {last or 'no other'} here")
            _read_module(found, args, kind, folder)
            last = kind
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The sentence-transformers files in {path.parent} cannot be used: {error}"
        ) from None
    return found


def activation_named(path: Any, known: Collection[str]) -> str:
    """From a class of torch's."""
    name = checks.text("An activation", path).rpartition(".")[2].lower()
    if not path.startswith("torch.nn.") or name not in known:
        raise checks.invalid(f"The activation {path}", f"torch's {' or '.join(known)}", name)
    return str(name)


def _modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    modules = []
    for module in checks.items(MODULES, read_any_json(path)):
        name = checks.text("A module's type", module.get("type"))
        kind, folder = name.rpartition(".")[2], checks.text("A path", module.get("path", ""))
        if not name.startswith("sentence_transformers.") or kind not in (*_MAY_FOLLOW, "Dropout"):
            raise ValueError(f"The module {name} is not supported")
        if Path(folder).is_absolute() or ".." in Path(folder).parts:
            raise ValueError(f"The path {folder} leads out of the model's folder")
        if kind != "Dropout":
            modules.append((kind, folder))
    return modules


def _read_whole_model(found: SentenceFiles, config: dict[str, Any]) -> None:
    kind = config.get("model_type") or "SentenceTransformer"
    checks.one_of("model_type", kind, ("SentenceTransformer", "CrossEncoder"))
    found.is_cross_encoder, found.activation = kind == "CrossEncoder", config.get("activation_fn")
    if name := config.get("default_prompt_name"):
        found.text_prefix = checks.text(f"The prompt {name}", config.get("prompts", {}).get(name))
    if size := config.get("truncate_dim"):
        found.dimensions = checks.integer("truncate_dim", size, 1)


def _read_module(found: SentenceFiles, args: EngineArgs, kind: str, folder: str) -> None:
    if kind == "Transformer":
        checks.one_of("The path of the module Transformer", folder, ("", "."))
        configs = (
            files.read_if_present(args, f"sentence_{name}_config.json") for name in _SETTINGS_FILES
        )
        _read_transformer(found, next(filter(None, configs), {}))
        return
    file = Path(folder, "config.json").as_posix()
    if kind != "Normalize" and files.find(args, file) is None:
        raise ValueError(f"{file} is missing")
    config = files.read_if_present(args, file)
    for name in ("module_input_name", "module_output_name"):
        features = ("sentence_embedding", *["scores"] * found.is_cross_encoder)
        checks.one_of(f"{name} of {folder}", config.get(name) or features[0], features)
    if kind == "Pooling":
        older = [mode for key, mode in _OLDER_MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or older or "mean"
        found.modes = (modes,) if isinstance(modes, str) else tuple(modes)
        for mode in found.modes:
            checks.one_of("pooling_mode", mode, MODES)
        if found.text_prefix and not config.get("include_prompt", True):
            raise ValueError("include_prompt=false is not supported with a default prompt")
    elif kind == "Dense":
        found.dense.append(_dense(args, folder, config))
    else:
        found.normalizes = True


def _read_transformer(found: SentenceFiles, config: dict[str, Any]) -> None:
    tasks = ("feature-extraction", "sequence-classification")
    checks.one_of("transformer_task", config.get("transformer_task", tasks[0]), tasks)
    if lacking := [name for name in _LACKING_SETTINGS if config.get(name)]:
        raise ValueError(f"{lacking[0]} of the module Transformer is not supported")
    if "message" in (config.get("modality_config") or ()):
        raise ValueError("modality_config asks for the chat template, which is not supported")
    if length := config.get("max_seq_length"):
        found.max_seq_length = checks.integer("max_seq_length", length, 1)
    found.lowers_case = bool(config.get("do_lower_case"))


def _dense(args: EngineArgs, folder: str, config: dict[str, Any]) -> Dense:
    if config.get("use_residual"):
        raise ValueError(f"use_residual of {folder} is not supported")
    sizes = (checks.integer(name, config.get(name), 1) for name in ("in_features", "out_features"))
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"), ACTIVATIONS)
    names = (Path(folder, name).as_posix() for name in ("model.safetensors", "pytorch_model.bin"))
    file = next((name for name in names if files.find(args, name)), None)
    if file is None and args.load_format != "dummy":
        raise ValueError(f"{folder} has no weights")
    bias = bool(config.get("bias", True))
    return Dense(f"{folder}.linear", next(sizes), next(sizes), activation, bias, file)
