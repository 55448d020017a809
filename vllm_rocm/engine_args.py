"""The engine's options. `LLM`'s keywords and the command line's flags are both these fields."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from vllm_rocm import checks, option_checks
from vllm_rocm.logger import warn_once
from vllm_rocm.option_flags import add_flag, add_other_flags
from vllm_rocm.option_values import integers, json_object, size
from vllm_rocm.options import takes_vllm_options
from vllm_rocm.pooling_params import TASKS
from vllm_rocm.quantizations import ON_LOAD, QUANTIZATION_ALIASES, QUANTIZATIONS
from vllm_rocm.speculation import Speculation
from vllm_rocm.vllm_options import IGNORED_OPTIONS, IGNORED_SWITCHES, LACKING_OPTIONS, STAND_INS

DTYPE_NAMES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
GENERATION_CONFIG_KEYWORDS = ("auto", "vllm")  # any other value names a folder


def _option(default: Any, parse: Callable[[str], Any], doc: str, *choices: Any) -> Any:
    return field(default=default, metadata={"parse": parse, "doc": doc, "choices": choices})


@takes_vllm_options(IGNORED_OPTIONS, LACKING_OPTIONS)
@dataclass
class EngineArgs:
    """None means the default."""

    model: str = _option("", str, "A name on the Hugging Face hub, or a folder.")
    tokenizer: str | None = _option(
        None, str, "A name or folder to load the tokenizer from. The default is the model's."
    )
    skip_tokenizer_init: bool = _option(False, bool, "Take and return token ids only.")
    trust_remote_code: bool = _option(False, bool, "Run config and tokenizer code from the hub.")
    revision: str | None = _option(None, str, "A branch, tag or commit of the model.")
    tokenizer_revision: str | None = _option(None, str, "A branch, tag or commit of the tokenizer.")
    download_dir: str | None = _option(None, str, "Where hub files are cached.")
    hf_token: str | bool | None = _option(
        None,
        str,
        "A hub token, for gated models. `True`, or the flag without a value, takes the token "
        "that `hf auth login` saved.",
    )
    served_model_name: str | None = _option(
        None, str, "The model's name in the server's API, and the metrics' `model_name` label."
    )
    dtype: str = _option(
        "auto",
        str,
        "The type that the model computes in. `auto` takes the checkpoint's, if the device is fast "
        "at it.",
        *DTYPE_NAMES,
    )
    load_format: str = _option(
        "auto",
        str,
        "The kind of weight files to read. `pt` reads `.bin` files, and `dummy` makes random "
        "weights. `fastsafetensors`, `instanttensor` and `mistral` all mean `safetensors`.",
        *("auto", "safetensors", "pt", "dummy", *STAND_INS["load_format"]),
    )
    model_impl: str = _option(
        "auto",
        str,
        "Whose code runs the model. `vllm` is the engine's own, and `auto` takes that of "
        "transformers for an architecture that the engine lacks. See fallback.md.",
        "auto",
        "vllm",
        "transformers",
    )
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = _option(
        None,
        json_object,
        "Values that replace those in config.json, or a function that changes the config.",
    )
    rope_scaling: Mapping[str, Any] | None = _option(
        None, json_object, "An older way to set `rope_scaling` in `hf_overrides`."
    )
    rope_theta: float | None = _option(
        None, float, "An older way to set `rope_theta` in `hf_overrides`."
    )
    generation_config: str = _option(
        "auto",
        str,
        "Where the default sampling parameters come from. `auto` reads the model's generation "
        "config, `vllm` reads none, and a folder's path reads the one there.",
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, json_object, "Values that replace those of the generation config."
    )
    chat_template: str | None = _option(None, str, "A Jinja chat template, or a file with one.")
    seed: int | None = _option(
        None,
        int,
        "The seed for requests that have none. The default is 0, but a server or a batch draws a "
        "random one.",
    )
    max_model_len: int | None = _option(
        None,
        size,
        "The most tokens that a prompt and its output may have together. By default, or with -1, "
        "it is the model's context, or what the KV cache holds if that is less.",
    )
    max_num_seqs: int | None = _option(
        None,
        size,
        "The most sequences in one step. The default is 1024 on a GPU of at least 70 GiB with a "
        "context of up to 524,288, 64 on a GPU that the model "
        "[nearly fills](cli.md#whether-a-model-fits), and otherwise 256.",
    )
    max_num_batched_tokens: int | None = _option(
        None,
        size,
        "The most tokens in one step. The default is 16384 on a GPU of at least 70 GiB, 8192 on a "
        "smaller one, 2048 on a nearly full one, and 512 on a CPU, or more if an image needs it.",
    )
    block_size: int | None = _option(
        None,
        int,
        "The tokens in a KV block. The default is 16, or 64 for DeepSeek V4.",
        *(2**n for n in range(9)),
    )
    gpu_memory_utilization: float | None = _option(
        None,
        float,
        "The share of the GPU's memory that this engine takes. The default is 0.9, or what is free "
        "if that is less. It is 0.92 on a nearly full GPU, and lower on one "
        "that uses the host's memory.",
    )
    kv_cache_memory_bytes: int | None = _option(
        None, size, "The exact size of the KV cache, in bytes."
    )
    num_gpu_blocks_override: int | None = _option(
        None,
        size,
        "The exact number of KV blocks for each layer. A model with recurrent layers also gets "
        "room for one state.",
    )
    enable_prefix_caching: bool = _option(True, bool, "Reuse the KV of tokens seen before.")
    enable_chunked_prefill: bool = _option(True, bool, "Split prompts over several steps.")
    scheduling_policy: str = _option(
        "fcfs",
        str,
        "With `fcfs`, requests run in their order of arrival. With `priority`, lower numbers run "
        "first.",
        "fcfs",
        "priority",
    )
    enforce_eager: bool = _option(False, bool, "Capture no graphs.")
    disable_log_stats: bool = _option(
        False, bool, "Do not log the throughput at intervals. For `LLM`, the default is True."
    )
    quantization: str | None = _option(
        None,
        str,
        "By default it is the checkpoint's. `fp8`, `int4` and `ptpc_fp8` (or `fp8_per_channel`: a "
        "scale for each channel and token) quantize a checkpoint that is not quantized. Any other "
        "value must agree with the checkpoint, and changes nothing.",
        *dict.fromkeys((*QUANTIZATIONS, *ON_LOAD, *QUANTIZATION_ALIASES)),
    )
    max_logprobs: int = _option(
        20,
        int,
        "The most log-probabilities that a request may ask for at each position. -1 allows the "
        "whole vocabulary.",
    )
    disable_cascade_attn: bool = _option(False, bool, "Turn off shared-prefix attention.")
    kv_cache_dtype: str = _option(
        "auto",
        str,
        "The type of the KV cache. `auto` is the model's type, and FP8 holds twice as many tokens."
        " If you name a 16-bit type, it must be the model's.",
        *("auto", "fp8", "fp8_e4m3", "bfloat16", "float16"),
    )
    tensor_parallel_size: int = _option(
        1, size, "The number of GPUs that the model is split over. Its short flag is `-tp`."
    )
    enable_expert_parallel: bool = _option(
        False,
        bool,
        "Give each rank whole experts, instead of a slice of every expert. Its short flag is "
        "`-ep`.",
    )
    distributed_executor_backend: str | None = _option(
        None,
        str,
        "Where ranks run: in this process (`uni`), in processes on this host (`mp`), or on Ray. "
        "The default is `uni` for one rank, and `mp` for more. With `external_launcher`, each "
        "process of torchrun is a rank: see training.md.",
        "uni",
        "mp",
        "ray",
        "external_launcher",
    )
    device_ids: Sequence[int] | None = _option(
        None,
        integers,
        "With the `mp` backend, the GPU of each rank, counted among the visible ones. The default "
        "is 0, 1, and so on.",
    )
    disable_custom_all_reduce: bool = _option(False, bool, "Use RCCL for every all-reduce.")
    speculative_config: Mapping[str, Any] | None = _option(
        None,
        json_object,
        "Turns on speculative decoding, with drafts from `ngram`, `draft_model` or `mtp`. See "
        "speculation.md.",
    )
    enable_lora: bool = _option(False, bool, "Let requests name LoRA adapters. See lora.md.")
    max_loras: int = _option(1, int, "The most adapters in one step. Others take turns.")
    max_lora_rank: int = _option(16, int, "The highest rank that an adapter may have.")
    max_cpu_loras: int | None = _option(
        None,
        int,
        "How many adapters stay in host memory after use. It is never fewer than `max_loras`.",
    )
    kv_transfer_config: Mapping[str, Any] | None = _option(
        None,
        json_object,
        "This server's role when prefill and decode run on separate servers. See fleet.md.",
    )
    reasoning_parser: str | None = _option(
        None,
        str,
        "How the model marks its reasoning: see tools.md. Structured output then applies after "
        "the reasoning, and chat replies give the reasoning separately.",
    )
    structured_outputs_config: Mapping[str, Any] | None = _option(
        None, json_object, "Another way to set `reasoning_parser`, as a key of this dict."
    )
    tokenizer_mode: str = _option(
        "auto",
        str,
        "`deepseek_v32`, `deepseek_v4` and `kimi_k3` select the engine's own chat template for "
        "that family. For `mistral`, see differences.md.",
        *("auto", "hf", "mistral", "deepseek_v32", "deepseek_v4", "kimi_k3"),
    )
    config_format: str = _option(
        "auto", str, "The engine reads config.json with every value.", "auto", "hf", "mistral"
    )
    limit_mm_per_prompt: Mapping[str, int | Mapping[str, int]] | None = _option(
        None,
        json_object,
        'The most images in a prompt, as `{"image": 2}` or `{"image": {"count": 2}}`. The default '
        "is 999. With 0, the vision encoder is not loaded. Image sizes in the dict, and limits for "
        "other media, have no effect.",
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, json_object, "Arguments for the model's image processor. See images.md."
    )
    language_model_only: bool = _option(False, bool, "Take no images, and load no vision encoder.")
    allowed_local_media_path: str = _option(
        "", str, "Requests may use `file:` URLs for the images inside this folder."
    )
    allowed_media_domains: Sequence[str] | None = _option(
        None, list, "Fetch images only from these hosts. By default, any public host is allowed."
    )
    runner: str = _option(
        "auto",
        str,
        "Whether the model generates or pools. `auto` decides from its files. See pooling.md.",
        *("auto", "generate", "pooling"),
    )
    convert: str = _option(
        "auto",
        str,
        "A pooling model's task. By default, the model's files decide it.",
        "auto",
        "none",
        *TASKS,
    )
    task: str = _option(
        "auto",
        str,
        "An older way to set `runner` and `convert`.",
        *("auto", "generate", *TASKS, "embedding", "score"),
    )
    pooler_config: Mapping[str, Any] | None = _option(
        None, json_object, "Values that replace those of a pooling model's files. See pooling.md."
    )
    enable_sleep_mode: bool = _option(
        False, bool, "Allow `sleep`, which frees the GPU's memory. See training.md."
    )
    worker_extension_cls: str | None = _option(
        None, str, "A class, as `module.Class`, whose methods `collective_rpc` can call."
    )
    logprobs_mode: str = _option(
        "raw_logprobs",
        str,
        "What `logprobs` hold: log-probabilities or logits, from the model itself or as the "
        "sampler sees them. See training.md.",
        *("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
    )

    def __post_init__(self) -> None:
        self.dtype = str(self.dtype or "auto").removeprefix("torch.")
        for option in fields(self):
            value = option_checks.checked(option, getattr(self, name := option.name))
            if name in STAND_INS and value in STAND_INS[name]:
                warn_once(f"{name}={value!r} {STAND_INS[name][value][1]}")
                value = STAND_INS[name][value][0]
            setattr(self, name, value)
        if not self.model:
            raise ValueError("model is required: a name on the Hugging Face hub, or a folder")
        self._check_ranks()
        if config := self.structured_outputs_config:
            parser = option_checks.reasoning_parser_in(config)
            self.reasoning_parser = self.reasoning_parser or parser
            self.structured_outputs_config = None  # or each process would warn of its other keys

    @property
    def is_one_of_several_engines(self) -> bool:
        """Each rank then has a scheduler of its own, and all must plan alike."""
        is_launched = self.distributed_executor_backend == "external_launcher"
        return is_launched and self.tensor_parallel_size > 1

    def _check_ranks(self) -> None:
        ranks, backend = self.tensor_parallel_size, self.distributed_executor_backend
        if backend == "uni" and ranks > 1:
            raise ValueError(f"{ranks} ranks need distributed_executor_backend mp or ray, not uni")
        if self.device_ids is not None:
            ids = checks.items("device_ids", self.device_ids)
            self.device_ids = [checks.integer("device_ids", each, 0) for each in ids]
            if len(ids) != ranks or backend not in (None, "mp"):
                raise ValueError(
                    f"device_ids needs the mp backend, and {ranks} entries: one a rank"
                )

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("engine options")
        for option in fields(EngineArgs):
            parse, doc, choices = (option.metadata[key] for key in ("parse", "doc", "choices"))
            add_flag(group, option.name, parse, doc, choices or None)
        add_other_flags(group, IGNORED_OPTIONS, LACKING_OPTIONS, IGNORED_SWITCHES)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        names = (*(option.name for option in fields(cls)), *IGNORED_OPTIONS, *LACKING_OPTIONS)
        given: dict[str, Any] = {name: getattr(args, name, None) for name in names}
        return cls(**{name: value for name, value in given.items() if value is not None})


AsyncEngineArgs = EngineArgs


def check_alone(name: str, value: Any) -> None:
    """Raises what `EngineArgs` would for this option, whatever the others are."""
    if option := EngineArgs.__dataclass_fields__.get(name):
        option_checks.checked(option, value)
    else:
        checks.known_options({name: value}, (), (), LACKING_OPTIONS)


def with_absolute_paths(args: EngineArgs) -> EngineArgs:
    """For a process that has another working folder. Keywords stay, even beside such a folder."""
    names = ["model", "tokenizer", "download_dir", "allowed_local_media_path"]
    if args.generation_config not in GENERATION_CONFIG_KEYWORDS:
        names.append("generation_config")
    paths = {name: getattr(args, name) for name in names}
    found: dict[str, Any] = {
        name: os.path.abspath(path) for name, path in paths.items() if path and os.path.isdir(path)
    }
    if drafts := args.speculative_config:
        draft_model = Speculation.read(drafts).model
        if draft_model and os.path.isdir(draft_model):
            found["speculative_config"] = {**drafts, "model": os.path.abspath(draft_model)}
    return replace(args, **found)
