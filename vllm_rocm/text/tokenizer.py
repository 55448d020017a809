"""Loads a tokenizer from its files."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.text.own_templates import TEMPLATE_PARTS, own_template
from vllm_rocm.text_files import read_json, read_text
from vllm_rocm.weights.repository import Repository

_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "additional_chat_templates/tool_use.jinja",  # by name too, for a hub that gives no list
)
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
_TOKENIZER_JSON = "tokenizer.json"
_TIKTOKEN = "tiktoken.model"
_PART_FILES = (  # from which transformers converts a tokenizer
    _TIKTOKEN,
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model",
    "*.model",
    "tokenizer.model.*",
)
_FOR_REMOTE_CODE = ("*.py", "*.tiktoken", *_PART_FILES)
# The rest of config.json does not concern the tokenizer, and hf_overrides may be mending it.
_FROM_CONFIG = ("model_type", "tokenizer_class", "transformers_version")


def load_tokenizer(args: EngineArgs, **options: Any) -> Any:
    """`options` are those of transformers' `from_pretrained`."""
    name = args.tokenizer or args.model
    revision = args.tokenizer_revision or (None if args.tokenizer else args.revision)
    try:
        repository = Repository(args, name, revision, essential=(_TOKENIZER_JSON, *_PART_FILES))
        files = repository.fetch(*_SETTINGS_FILES)
        settings = read_json(path) if (path := files.get("tokenizer_config.json")) else {}
        if not isinstance(limit := settings.get("model_max_length") or 0, int | float):
            raise checks.invalid(f"model_max_length in {path}", "a number", limit)
        is_replaced = _is_kimi_tokenizer(settings) or _is_ernie_vl_tokenizer(settings)
        remote_code = args.trust_remote_code and "auto_map" in settings and not is_replaced
        files |= _rule_files(repository, settings, remote_code)
        with tempfile.TemporaryDirectory() as folder:
            _copy_as_utf8(files, Path(folder))
            try:
                tokenizer = _load(Path(folder), settings, remote_code, options)
            except Exception as error:  # transformers does not say which file it was reading
                for path in files.values():
                    _refuse_if_damaged(path)
                cause = str(error).replace(folder, name)
                raise ValueError(f"{cause} (from {', '.join(files)})") from error
        config = read_json(path) if (path := files.get("config.json")) else {}
        _choose_chat_template(tokenizer, args.tokenizer_mode, config.get("model_type"), repository)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"The tokenizer of {name} did not load: {error}\n"
            "Name another with `tokenizer`, or use `skip_tokenizer_init` and token ids."
        ) from error
    tokenizer.name_or_path = name
    # A file keeps the settings of the training run that saved it.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _choose_chat_template(
    tokenizer: Any, mode: str, model_type: Any, repository: Repository
) -> None:
    # A model with towers may keep its template with its processor alone.
    if not tokenizer.chat_template and (path := repository.find("chat_template.json")):
        template = read_json(path).get("chat_template")
        tokenizer.chat_template = checks.text(f"chat_template in {path}", template)
    if mode in TEMPLATE_PARTS:
        tokenizer.chat_template = own_template(mode, repository)
    elif not tokenizer.chat_template and str(model_type) in TEMPLATE_PARTS:
        tokenizer.chat_template = own_template(model_type, repository)


def _is_kimi_tokenizer(settings: dict[str, Any]) -> bool:
    """Its class is not backed by the tokenizers library, so it never runs."""
    return "tokenization_kimi.TikTokenTokenizer" in repr(settings.get("auto_map"))


def _is_ernie_vl_tokenizer(settings: dict[str, Any]) -> bool:
    """Nor is that of ERNIE 4.5 VL, which is SentencePiece with no BOS and no leading space."""
    return "Ernie4_5_VLTokenizer" in repr(settings.get("auto_map"))


def _rule_files(
    repository: Repository, settings: dict[str, Any], remote_code: bool
) -> dict[str, Path]:
    """The files that hold the vocabulary, and say how to use it."""
    from transformers.tokenization_utils_base import get_fast_tokenizer_file

    versions = checks.items("fast_tokenizer_files", settings.get("fast_tokenizer_files") or [])
    json_file = repository.find(get_fast_tokenizer_file(list(map(str, versions))))
    if json_file := json_file or repository.find(_TOKENIZER_JSON):
        files = {_TOKENIZER_JSON: json_file}
    elif not (files := repository.fetch(*_PART_FILES)) and not remote_code:
        raise ValueError("there is no tokenizer.json, tokenizer.model or vocab.json")
    if remote_code:
        files |= repository.fetch(*_FOR_REMOTE_CODE) | _modules(repository, settings["auto_map"])
    names_its_tokens = json_file and settings.keys() & {"added_tokens_decoder", "eos_token"}
    return files | repository.fetch(*_TOKEN_LISTS, needed=not names_its_tokens)


def _modules(repository: Repository, auto_map: Any) -> dict[str, Path]:
    """The tokenizer's code and what that imports, by name, for a hub that gives no list."""
    from transformers.dynamic_module_utils import get_relative_imports

    wanted, found = re.findall(r"'(\w+)\.\w+'", repr(auto_map)), {}
    for module in wanted:
        if (name := f"{module}.py") not in found and (path := repository.find(name)):
            found[name] = path
            wanted += get_relative_imports(path)
    return found


def _copy_as_utf8(files: dict[str, Path], folder: Path) -> None:
    """transformers would take a byte order mark for text."""
    for name, path in files.items():
        (copy := folder / name).parent.mkdir(exist_ok=True)
        if name == "config.json":
            config = read_json(path)
            if "tokenizer.model" in files and config.get("model_type") in ("mistral", "mixtral"):
                config["model_type"] = "llama"  # else transformers 5.17 loses the leading space
            copy.write_text(json.dumps({key: config[key] for key in _FROM_CONFIG if key in config}))
        elif name == "tokenizer_config.json":
            settings = read_json(path)
            settings.pop("fast_tokenizer_files", None)  # the chosen one is tokenizer.json here
            copy.write_text(json.dumps(settings))
        elif name.endswith((".json", ".jinja", ".txt")):
            copy.write_text(read_text(path).replace("\r\n", "\n"), encoding="utf-8")
        else:
            shutil.copyfile(path, copy)


def _load(
    folder: Path, settings: dict[str, Any], remote_code: bool, options: dict[str, Any]
) -> Any:
    """A family's class rebuilds the rules of tokenizer.json in its own way, and loses some."""
    from transformers import AutoTokenizer, LlamaTokenizer, TokenizersBackend  # takes seconds

    if _is_kimi_tokenizer(settings) and (folder / _TIKTOKEN).is_file():
        from vllm_rocm.text.kimi_tokenizer import kimi_rules

        kimi_rules(folder / _TIKTOKEN, settings).save(str(folder / _TOKENIZER_JSON))
    has_json, special = (folder / _TOKENIZER_JSON).is_file(), {}
    if _is_ernie_vl_tokenizer(settings) and not has_json:
        plain = {"add_bos_token": False, "add_eos_token": False, "add_prefix_space": False}
        return _usable(LlamaTokenizer.from_pretrained(folder, **plain | options))
    # Files such as GPT-2's leave it to the class to name the special tokens.
    names_bos_and_eos = settings.keys() >= {"bos_token", "eos_token"}
    if remote_code or not (has_json and names_bos_and_eos):
        by_class = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code, **options)
        if not has_json or (remote_code and isinstance(by_class, TokenizersBackend)):
            return _usable(by_class)
        special = by_class.special_tokens_map
    return _usable(TokenizersBackend.from_pretrained(folder, **special | options))


def _usable(tokenizer: Any) -> Any:
    # Some families make up an empty tokenizer when a file is missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
    return tokenizer


def _refuse_if_damaged(path: Path) -> None:
    if path.suffix == ".json":
        read_json(path)
    elif path.name == "tokenizer.model":
        from sentencepiece import SentencePieceProcessor

        try:
            SentencePieceProcessor(model_file=str(path))
        except (RuntimeError, OSError):
            raise ValueError(f"{path} is damaged, or is not a SentencePiece model") from None
