"""The flags that `serve` and `run-batch` share."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_rocm import checks, envs, logger
from vllm_rocm.engine.client import EngineClient
from vllm_rocm.engine_args import EngineArgs, with_absolute_paths
from vllm_rocm.entrypoints.cli import shared_flags
from vllm_rocm.entrypoints.cli.parsing import check_with, flags_of
from vllm_rocm.entrypoints.server.protocols.wire import without_nulls
from vllm_rocm.entrypoints.server.service import Service, ServiceOptions
from vllm_rocm.lora.request import LoRARequest
from vllm_rocm.media.sources import ImageSources
from vllm_rocm.option_values import json_object
from vllm_rocm.text import chat
from vllm_rocm.text.syntaxes import REASONING_PARSERS, TOOL_PARSERS
from vllm_rocm.weights.adapter_files import adapter_files


def add(parser: argparse.ArgumentParser) -> None:
    flags = flags_of(parser)
    flags["--served-model-name"].nargs = "+"  # here a model has aliases
    replicas = flags["--data-parallel-size"]
    replicas.type, replicas.help = shared_flags.positive, "Engines, each with GPUs of its own."
    check_with(parser, ("served_model_name", "data_parallel_size"), lambda *_: None)
    parser.add_argument("--response-role", default="assistant")
    parser.add_argument("--enable-auto-tool-choice", action="store_true")
    parser.add_argument("--tool-call-parser", choices=TOOL_PARSERS)
    adapters = "Adapters, each as NAME=FOLDER. A request names one as its model."
    parser.add_argument("--lora-modules", nargs="+", action="extend", help=adapters)
    variables = "Variables for the chat template, as JSON. A request's own win."
    parser.add_argument("--default-chat-template-kwargs", type=json_object, help=variables)
    check_with(parser, ["default_chat_template_kwargs"], _check_template_variables)


def _check_template_variables(name: str, value: Any) -> None:
    """With one of these, every chat would be refused."""
    from transformers import PreTrainedTokenizerBase  # takes seconds

    if refused := chat.reserved_among(without_nulls(name, value), PreTrainedTokenizerBase):
        raise ValueError(f"{name} cannot set {', '.join(sorted(refused))}")


def take_replicas(args: argparse.Namespace) -> int:
    """The command starts them. An engine knows of no others."""
    replicas, args.data_parallel_size = args.data_parallel_size or 1, None
    return replicas


def for_replicas(args: EngineArgs) -> EngineArgs:
    """Refuses once what each of them would."""
    from vllm_rocm.engine.startup import config_without_a_device

    if args.device_ids is not None or args.distributed_executor_backend == "ray":
        raise ValueError("Replicas are given their GPUs: drop --device-ids and the ray backend")
    return with_absolute_paths(config_without_a_device(args).args)


def read(args: argparse.Namespace) -> tuple[EngineArgs, ServiceOptions]:
    names = args.served_model_name
    args.served_model_name = names and names[0]
    engine_args = shared_flags.engine_args(args)
    if engine_args.reasoning_parser:  # it may come from --structured-outputs-config
        checks.one_of("reasoning_parser", engine_args.reasoning_parser, REASONING_PARSERS)
    names = tuple(names or [engine_args.model])
    variables = without_nulls("the variables", args.default_chat_template_kwargs or {})
    return engine_args, ServiceOptions(
        model_names=names,
        chat_template=chat.read_template(engine_args.chat_template),
        default_chat_template_kwargs=variables or None,
        response_role=args.response_role,
        tool_parser=args.tool_call_parser,
        reasoning_parser=engine_args.reasoning_parser,
        max_queued_sequences=getattr(args, "max_queued_sequences", None),
        enable_tokenizer_info_endpoint=getattr(args, "enable_tokenizer_info_endpoint", False),
        lora_modules=tuple(_adapters(args.lora_modules or [], engine_args, names)),
    )


def _adapters(
    modules: list[str], args: EngineArgs, model_names: Sequence[str]
) -> Iterator[LoRARequest]:
    """Each is NAME=PATH, or JSON with those keys and perhaps base_model_name."""
    names = {*model_names}
    for number, module in enumerate(filter(None, modules), 1):
        if not args.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora")
        name, _, path = module.partition("=")
        given = json_object(module) if module.startswith("{") else {"name": name, "path": path}
        given = checks.known_options(given, ("name", "path", "base_model_name"), (), {})
        if not (given.get("name") and given.get("path")):
            raise checks.invalid("Each of --lora-modules", "NAME=PATH", module)
        adapter = LoRARequest(given["name"], number, given["path"], given.get("base_model_name"))
        if adapter.name in names:
            raise ValueError(f"--lora-modules: two models have the name {adapter.name!r}")
        names.add(adapter.name)
        adapter_files(args, adapter.path)  # the engine is slow to start
        yield adapter


def start(engine_args: EngineArgs, options: ServiceOptions) -> Service:
    logger.configure(envs.read().logging_level)
    images = ImageSources(engine_args)  # it may refuse, and the engine is slow to start
    return Service(EngineClient(engine_args, options.lora_modules), options, images)
