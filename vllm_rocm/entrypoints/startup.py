"""From options to a resolved config. Importing this module imports torch and transformers."""

from dataclasses import replace

from vllm_rocm import envs, logger
from vllm_rocm.config import EngineConfig, scheduler_config
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.models.hf_config import load_model_config
from vllm_rocm.platforms.detect import detect_device


def resolve_config(args: EngineArgs, device: DeviceSpec | None = None) -> EngineConfig:
    """For the device that is here, unless another is given."""
    env = envs.read()
    if args.disable_cascade_attn:
        env = replace(env, shared_prefix=False)
    logger.configure(env.logging_level)
    device = device or detect_device(env)
    model = load_model_config(args, device, env)
    return EngineConfig(
        args, env, device, model, scheduler_config(args, env, device, model.max_model_len)
    )
