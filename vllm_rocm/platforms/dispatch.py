"""Which kernels may serve each operation: a pure function of device, model and flags."""

from vllm_rocm.config import ModelShape
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env, Switch
from vllm_rocm.kernels import tiles

TRITON, ONEDNN, TORCH = "triton", "onednn", "torch"


def candidates(device: DeviceSpec, shape: ModelShape, env: Env) -> dict[str, list[str]]:
    """By operation, best first. A forced kernel has no rival but the reference, which is last."""
    # Triton's interpreter gets bfloat16 wrong.
    triton = device.runs_triton and (device.is_gpu or shape.dtype != "bfloat16")
    triton_attention = (
        triton
        and shape.head_size <= tiles.MAX_HEAD_SIZE
        and shape.num_heads // shape.num_kv_heads <= tiles.MAX_HEADS_PER_KV_HEAD
    )

    def rank(*rivals: tuple[str, bool, Switch]) -> list[str]:
        eligible = [
            (name, flag) for name, fits, flag in rivals if fits and not env.reference_kernels
        ]
        forced = [name for name, flag in eligible if flag]
        # Triton's interpreter is only for tests, so it has to be asked for.
        chosen = [n for n, flag in eligible if flag is None and (device.is_gpu or n != TRITON)]
        return [*(forced or chosen), TORCH]

    return {
        "linear": rank(
            (ONEDNN, device.runs_onednn and shape.dtype == "float32", env.onednn_linear)
        ),
        "rms_norm": rank((TRITON, triton, env.triton_norm)),
        "rope_and_cache": rank((TRITON, triton, env.triton_rope)),
        "prefill_attention": rank((TRITON, triton_attention, env.triton_prefill_attention)),
        "decode_attention": rank((TRITON, triton_attention, env.triton_decode_attention)),
        "silu_and_mul": rank((TRITON, triton, env.triton_activation)),
        "sample": rank((TRITON, triton, env.triton_sampler)),
    }


def can_capture_graphs(device: DeviceSpec, chosen: dict[str, str], env: Env) -> bool:
    # The reference attention reads the lengths on the host.
    return device.is_gpu and env.graphs is not False and chosen["decode_attention"] != TORCH
