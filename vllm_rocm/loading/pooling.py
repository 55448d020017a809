"""Finds out whether a model pools, and how: from the options, its files and its architecture."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

from vllm_rocm import checks
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.loading.sentence_files import (
    MODULES,
    SentenceFiles,
    activation_named,
    read_sentence_files,
)
from vllm_rocm.logger import warn_once
from vllm_rocm.models.registry import FAMILIES, own_family
from vllm_rocm.pooling import Dense, Pooling
from vllm_rocm.pooling_params import POOLING_TYPES, PoolerConfig, PoolingParams
from vllm_rocm.weights import files
from vllm_rocm.weights.identity import digest_of, files_digest
from vllm_rocm.weights.tensor_files import Stored, TensorFiles

_OLDER_TASKS = {"embedding": "embed", "score": "classify"}
_BY_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}
_FOR_GENERATION = ("speculative_config", "kv_transfer_config", "chat_template")


def load_pooling(
    args: EngineArgs, hf: Any, named: str, is_fallback: bool
) -> tuple[Pooling | None, int | None]:
    """None if it generates. `named` is the architecture that its config names.

    The number is the length of prompt that its files mean it for.
    """
    options = PoolerConfig(**(args.pooler_config or {}))
    asked = {_OLDER_TASKS.get(args.task, args.task), args.convert, options.get("task", "auto")}
    if len(asked := asked - {"auto", "none"}) > 1:
        raise ValueError(f"task, convert and pooler_config ask for {' and '.join(sorted(asked))}")
    if not _pools(args, task := next(iter(asked), None), hf, named, is_fallback):
        return None, None
    if is_fallback:
        raise ValueError(f"Pooling is not supported for {named} through transformers' own code")
    if given := [name for name in _FOR_GENERATION if getattr(args, name)]:
        raise ValueError(f"{given[0]} is not supported with a pooling model")
    if getattr(hf, "classifier_from_token", None):
        raise ValueError("classifier_from_token is not supported. Use a checkpoint with a head.")
    found = read_sentence_files(args)
    by_name = named.endswith("ForSequenceClassification") and not found.modes
    classifies = found.is_cross_encoder or by_name
    pooling = _pooling(hf, found, options, task or ("classify" if classifies else "embed"))
    if pooling.is_encoder and pooling.task == "embed" and not (found.modes or args.pooler_config):
        warn_once(
            f"No {MODULES} of {args.model} names a pooling, so its first token is the embedding. "
            "If it was trained for another, set pooling_type in pooler_config."
        )
    if pooling.dimensions:
        pooling.checked(PoolingParams(dimensions=pooling.dimensions), pooling.task)
    has_usual_length = pooling.is_encoder or found.modes or found.is_cross_encoder
    return pooling, found.max_seq_length if has_usual_length else None


def _pools(args: EngineArgs, task: str | None, hf: Any, named: str, is_fallback: bool) -> bool:
    is_encoder = own_family(hf).IS_ENCODER
    if "generate" in (args.runner, task):
        if is_encoder:
            raise ValueError(f'{named} is an encoder, which cannot generate. Set runner="pooling".')
        if args.runner == "pooling" or task not in (None, "generate") or args.pooler_config:
            raise ValueError("runner, task, convert and pooler_config ask to generate and to pool")
        return False
    is_bare = named.endswith("Model") and not (named in FAMILIES or "LMHead" in named)
    is_headless = is_bare and not getattr(hf, "tie_word_embeddings", False)
    by_name = is_encoder or is_headless or named.endswith("ForSequenceClassification")
    by_option = args.runner == "pooling" or task or args.pooler_config
    return bool(by_option or by_name or (not is_fallback and files.find(args, MODULES)))


def _pooling(hf: Any, found: SentenceFiles, options: PoolerConfig, task: str) -> Pooling:
    family, embeds = own_family(hf), task == "embed"
    # Such modules make embeddings, or else scores. They serve only the task that they are for.
    has_modules = bool(found.modes) and embeds != found.is_cross_encoder
    modes = found.modes if has_modules else ("cls" if family.IS_ENCODER else "lasttoken",)
    if "pooling_type" in options:
        modes = (POOLING_TYPES[options["pooling_type"]],)
    width = len(modes) * getattr(hf, "word_embed_proj_dim", hf.hidden_size)
    has_head = not (has_modules or embeds)
    dense = family.classifier(hf, width) if has_head else tuple(found.dense) * has_modules
    for layer in dense:
        checks.one_of(f"in_features of {layer.name}", layer.inputs, (width,))
        width = layer.outputs
    if has_modules and found.normalizes and not embeds:
        raise ValueError("The module Normalize is not supported in a cross-encoder")
    listed = checks.items("matryoshka_dimensions", getattr(hf, "matryoshka_dimensions", 0) or [])
    dimensions = options.get("dimensions", found.dimensions)
    by_default = found.normalizes or not (has_modules and embeds)
    return Pooling(
        task=task,
        modes=modes,
        dense=dense,
        width=width,
        activation="normalize" if embeds else _activation(hf, found, width),
        use_activation=options.get("use_activation", by_default),
        dimensions=dimensions,
        may_shorten=bool(listed or dimensions or getattr(hf, "is_matryoshka", False)),
        allowed_dimensions=tuple(listed),
        labels=() if embeds else tuple(hf.id2label.get(n, f"LABEL_{n}") for n in range(width)),
        is_encoder=family.IS_ENCODER,
        token_types=hf.type_vocab_size if family.IS_ENCODER else 1,
        text_prefix=found.text_prefix,
        lowers_case=found.lowers_case,
        ends_with_eos=embeds and found.ends_with_eos,
        trailing_pad=hf.pad_token_id if has_head and modes == ("lasttoken",) else None,
    )


def _activation(hf: Any, found: SentenceFiles, labels: int) -> str:
    newer = (getattr(hf, "sentence_transformers", None) or {}).get("activation_fn")
    if path := found.activation or newer or getattr(hf, "sbert_ce_default_activation_function", 0):
        return activation_named(path, ("identity", "sigmoid", "softmax", "tanh"))
    return _BY_PROBLEM.get(hf.problem_type, "softmax" if labels > 1 else "sigmoid")


def _files_of(args: EngineArgs, pooling: Pooling) -> dict[Dense, Path]:
    found = {layer: files.find(args, layer.file) for layer in pooling.dense if layer.file}
    return {layer: path for layer, path in found.items() if path}


def dense_tensors(args: EngineArgs, pooling: Pooling) -> dict[str, Stored]:
    """Those that lie in folders of their own."""
    return {
        layer.name.removesuffix("linear") + name: tensor
        for layer, path in _files_of(args, pooling).items()
        for name, tensor in TensorFiles([path]).tensors.items()
    }


def pooling_digest(args: EngineArgs, pooling: Pooling) -> str:
    weights = [files_digest([path]) for path in _files_of(args, pooling).values()]
    return digest_of([astuple(pooling), weights])
