"""vLLM's engine options that are no fields of `EngineArgs`, and values that stand for ours."""

from typing import Any

IGNORED_SWITCHES = (
    "async_scheduling",
    "disable_async_output_proc",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "enable_log_requests",
    "use_tqdm_on_load",
    "use_v2_block_manager",
    *("enable_dbo", "enable_eplb", "enable_ep_weight_filter", "enable_flashinfer_autotune"),
    *("disable_chunked_mm_input", "disable_mm_preprocessor_cache", "skip_mm_profiling"),
    *("fully_sharded_loras", "specialize_active_lora"),
)
IGNORED_OPTIONS = (
    *IGNORED_SWITCHES,
    "attention_backend",
    "attention_config",
    "compilation_config",
    "cudagraph_capture_sizes",
    "guided_decoding_backend",
    "kernel_config",
    "long_prefill_token_threshold",
    "max_context_len_to_capture",
    "max_cudagraph_capture_size",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "num_scheduler_steps",
    "optimization_level",
    "performance_mode",
    "preemption_mode",
    "prefix_caching_hash_algo",
    "profiler_config",
    "safetensors_load_strategy",
    "stream_interval",
    "swap_space",
    *("lora_extra_vocab_size", "lora_split_k_reduction"),
    *("moe_backend", "linear_backend", "all2all_backend", "gdn_prefill_backend"),
    *("mamba_backend", "mamba_block_size", "mamba_cache_mode"),
    *("eplb_config", "expert_placement_strategy", "model_loader_extra_config"),
    *("data_parallel_backend", "data_parallel_rpc_port", "master_addr", "master_port"),
    *("mm_encoder_attn_backend", "mm_encoder_tp_mode", "mm_processor_cache_gb"),
    *("mm_processor_cache_type", "mm_shm_cache_max_object_size_mb"),
)

# By name, the values that ask for nothing and so are accepted.
LACKING_OPTIONS: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "decode_context_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
    "nnodes": (1,),
    "node_rank": (0,),
    "data_parallel_size": (1,),
    "data_parallel_size_local": (),
    "data_parallel_rank": (),
    "data_parallel_start_rank": (),
    "data_parallel_address": (),
    "data_parallel_hybrid_lb": (False,),
    "data_parallel_external_lb": (False,),
    "calculate_kv_scales": (False,),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "reasoning_config": (),
    "reasoning_parser_plugin": ("",),
    "logits_processors": (),
    "lora_dtype": ("auto",),
    "lora_target_modules": (),
    "default_mm_loras": ({},),
    "enable_lora_embedding_modules": (False,),
    "enable_tower_connector_lora": (False,),
    "enable_mm_embeds": (False,),
    "media_io_kwargs": ({},),
    "video_pruning_rate": (0,),
    "enable_prompt_embeds": (False,),
    "cpu_offload_gb": (0,),
    "disable_sliding_window": (False,),
    "weight_transfer_config": ({"backend": "inproc"},),
    "enable_extensible_kv_cache": (False,),
    "device": ("auto", "cuda"),
    "worker_use_ray": (False,),
    "return_sampling_mask": (False,),
}

_SAFETENSORS = ("safetensors", "tunes how vLLM reads safetensors, and has no effect in vllm_rocm")
# By option and value: the value that takes its place, and the warning.
STAND_INS = {
    "load_format": {
        "fastsafetensors": _SAFETENSORS,
        "instanttensor": _SAFETENSORS,
        "mistral": ("safetensors", "reads the same weights from the model's Hugging Face files"),
    },
    "config_format": {"mistral": ("auto", "reads config.json, and not params.json")},
    "tokenizer_mode": {
        "mistral": (
            "auto",
            "uses the model's Hugging Face tokenizer and chat template, and not mistral_common. "
            "The template may add a default system prompt",
        )
    },
}
