"""Where vLLM's names are in vllm_rocm. One that is not listed has the same path there.

The installer, `doctor` and `report` tell this package from a real vLLM by this file's name.
"""

from collections.abc import Mapping

_HELPERS = "vllm_rocm.entrypoints.offline.vllm_helpers"
_TRANSFER = "vllm_rocm.entrypoints.offline.weight_transfer"
_CLEANUP = dict.fromkeys(
    ("destroy_model_parallel", "destroy_distributed_environment", "cleanup_dist_env_and_memory"),
    f"{_HELPERS}:release_memory",
)


def _from(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names}


# By module and name. None can be imported but not used: TRL imports what its server mode needs,
# in every mode.
MOVED: dict[str, Mapping[str, str | None]] = {
    "vllm.config.pooler": _from("vllm_rocm.config", "PoolerConfig"),
    "vllm.distributed": _CLEANUP,
    "vllm.distributed.parallel_state": _CLEANUP,
    "vllm.distributed.weight_transfer.base": _from(_TRANSFER, "ParamMeta", "WeightSource"),
    "vllm.distributed.weight_transfer.clients": {
        **_from(_TRANSFER, "LLMWeightSyncClient"),
        "HTTPVLLMWeightSyncClient": None,
    },
    "vllm.distributed.weight_transfer.inproc_engine": _from(
        _TRANSFER, "InprocTrainerInitInfo", "InprocTrainerWeightTransferEngine"
    ),
    "vllm.distributed.weight_transfer.nccl_common": {"trainer_init": None},
    "vllm.distributed.weight_transfer.nccl_engine": {
        "NCCLTrainerInitInfo": None,
        "NCCLTrainerWeightTransferEngine": None,
    },
    "vllm.distributed.weight_transfer.packed_tensor": {"packed_nccl_broadcast_producer": None},
    "vllm.renderers.hf": _from(_HELPERS, "resolve_chat_template"),
    "vllm.tokenizers": _from(_HELPERS, "get_tokenizer"),
    "vllm.transformers_utils.tokenizer": _from(_HELPERS, "get_tokenizer"),
    "vllm.utils": _from(_HELPERS, "random_uuid"),
    "vllm.utils.network_utils": {"get_ip": None},
    "vllm.v1.engine.async_llm": {"AsyncLLM": "vllm_rocm:AsyncLLMEngine"},
    "vllm.v1.engine.exceptions": _from("vllm_rocm.engine.async_llm_engine", "EngineDeadError"),
    "vllm.v1.engine.llm_engine": _from("vllm_rocm", "LLMEngine"),
    "vllm.v1.metrics.reader": _from("vllm_rocm.metrics", "Metric", "Counter", "Gauge", "Histogram"),
}
# What `python -m` runs. Every path is a package here, so Python asks for its `__main__`.
PROGRAMS = {
    "vllm.entrypoints.cli.main.__main__": "vllm.__main__",
    "vllm.entrypoints.openai.api_server.__main__": "vllm_rocm.entrypoints.openai.api_server",
}
