"""What a batch's answers depend on. Each result records it, so that a resume cannot mix two."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from vllm_rocm import envs
from vllm_rocm.engine_args import DTYPE_NAMES, EngineArgs
from vllm_rocm.entrypoints.server.service import ServiceOptions
from vllm_rocm.text.tokenizer import load_tokenizer
from vllm_rocm.text_files import read_json
from vllm_rocm.weights.adapter_files import adapter_files

Provenance = dict[str, Any]

# Every field of EngineArgs, ServiceOptions and Env is in one of these three. One that is in none
# counts as changing answers, and only its digest is written, for it may be a secret.
BY_VALUE = (
    *("dtype", "quantization", "kv_cache_dtype", "fp8_activations", "seed", "trust_remote_code"),
    *("hf_overrides", "rope_scaling", "rope_theta", "skip_tokenizer_init"),
    *("tokenizer_mode", "mm_processor_kwargs", "logprobs_mode"),
    *("response_role", "tool_parser", "reasoning_parser", "default_chat_template_kwargs"),
)
BY_WHAT_THEY_LOAD = (
    *("model", "revision", "load_format", "tokenizer", "tokenizer_revision", "chat_template"),
    *("generation_config", "override_generation_config", "max_model_len"),
    *("config_format", "structured_outputs_config", "lora_modules"),
    *("runner", "convert", "task", "pooler_config"),
)
HARMLESS = (
    # Which lines are admitted.
    *("max_logprobs", "served_model_name", "model_names", "max_queued_sequences"),
    *("allow_long_max_model_len", "enable_tokenizer_info_endpoint", "server_dev_mode"),
    *("limit_mm_per_prompt", "language_model_only", "enable_lora", "max_lora_rank"),
    *("allowed_local_media_path", "allowed_media_domains"),
    # Speed. At most they round differently, as another batch size does.
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "scheduling_policy"),
    *("enable_prefix_caching", "enable_chunked_prefill", "enforce_eager", "speculative_config"),
    *("disable_cascade_attn", "disable_custom_all_reduce", "tuning_file", "model_impl"),
    *(name for name in envs.SWITCHES if name not in BY_VALUE),
    *("reference_kernels", "strict_kernels", "triton_interpret", "blas_preference"),
    *("accumulated_requests", "steps_between_polls"),
    # Placement and memory.
    *("tensor_parallel_size", "enable_expert_parallel", "distributed_executor_backend"),
    *("device_ids", "target_device", "kv_transfer_config", "ray_address", "host", "host_ip"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("cpu_kv_cache_gib", "host_memory_bytes", "max_loras", "max_cpu_loras"),
    *("enable_sleep_mode", "worker_extension_cls"),
    # Housekeeping.
    *("hf_token", "api_key", "kv_transfer_secret", "download_dir", "cache_root", "profiler_dir"),
    *("triton_cache_dir", "nccl_path", "rocm_path", "cuda_home", "rocm_archs"),
    *("disable_log_stats", "logging_level", "step_timeout", "ready_timeout"),
)
_IMAGE_FILES = ("processor_config", "preprocessor_config")
_CONTENTS = (
    *("weights", "config", "generation_config", "tokenizer", "chat_template", "pooling"),
    *_IMAGE_FILES,
)
# Lines that fail for want of one of these can be run again with it.
_MAY_BE_ADDED = ("chat_template", "tool_parser", *_IMAGE_FILES)
_ADAPTER = "adapter "  # and its name
_DIGEST_LENGTH = 12


def provenance_of(args: EngineArgs, options: ServiceOptions) -> Provenance:
    """Defaults are left out, so that a release with a new option still resumes older files.

    `max_model_len` is the most that an engine can have. A result records what its engine had.
    """
    from vllm_rocm.engine.startup import config_without_a_device  # imports torch
    from vllm_rocm.loading.pooling import pooling_digest
    from vllm_rocm.weights import files, identity

    model = config_without_a_device(args).model
    digests = {
        "weights": identity.weights_digest(args),
        "config": identity.config_digest(args),
        "generation_config": identity.digest_of([model.eos_token_ids, model.sampling_defaults]),
    }
    if model.pooling:
        digests["pooling"] = pooling_digest(args, model.pooling)
    for name in _IMAGE_FILES:
        if path := files.find(args, f"{name}.json"):
            digests[name] = identity.digest_of(read_json(path))
    for adapter in options.lora_modules:
        settings, weights = adapter_files(args, adapter.path)
        contents = [read_json(settings), hashlib.sha256(weights.read_bytes()).hexdigest()]
        digests[_ADAPTER + adapter.name] = identity.digest_of(contents)
    if not args.skip_tokenizer_init:
        tokenizer = load_tokenizer(args)
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        digests["tokenizer"] = identity.digest_of([rules, tokenizer.special_tokens_map])
        if template := options.chat_template or tokenizer.chat_template:
            digests["chat_template"] = identity.digest_of(template)
    values = {"model": os.path.normpath(args.model), "max_model_len": model.max_model_len}
    for name, value in _settings_given(args, options, envs.read()):
        if name in BY_VALUE:
            values[name] = DTYPE_NAMES[value] if name == "dtype" else value
        elif name not in (*BY_WHAT_THEY_LOAD, *HARMLESS):
            digests[name] = identity.digest_of(value)
    return values | {name: digest[:_DIGEST_LENGTH] for name, digest in digests.items()}


def changes(before: Provenance, now: Provenance) -> str:
    """In words, those that would change an answer. Empty if there are none."""
    found = []
    for name in before | now:
        old, new = before.get(name), now.get(name)
        has_grown = name == "max_model_len" and old is not None and now[name] > old
        is_adapter = name.startswith(_ADAPTER)
        is_added = (name in _MAY_BE_ADDED or is_adapter) and old is None
        if old == new or has_grown or is_added or name == "model":  # a folder may have moved
            continue
        shown = " to ".join("the default" if each is None else str(each) for each in (old, new))
        found.append(name if name in _CONTENTS or is_adapter else f"{name} (from {shown})")
    return ", ".join(found)


def _settings_given(*groups: Any) -> Iterator[tuple[str, Any]]:
    for group in groups:
        for field in fields(group):
            if (value := getattr(group, field.name)) != field.default:
                yield field.name, value
