"""Defaults that depend on who made the card."""

from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.envs import Env, Switch


def pads_rows(device: DeviceSpec, flag: Switch) -> bool:
    return device.platform == "rocm" if flag is None else flag


def pads_plain_weights(device: DeviceSpec, env: Env) -> bool:
    """The caches of RDNA 3 and 3.5 put rows of a multiple of 2 KiB into the same few sets."""
    return device.arch.startswith("gfx11") if env.linear_padding is None else env.linear_padding


def may_reduce_over_pcie(device: DeviceSpec, env: Env) -> bool:
    """Between Radeons, a write over PCIe may linger in a buffer that RCCL flushes and we cannot.
    A stale sum would be too rare for the check to see.
    """
    return device.platform != "rocm" or bool(env.custom_all_reduce)
