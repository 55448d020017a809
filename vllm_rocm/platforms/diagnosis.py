"""Explains the usual reasons why an AMD card goes unused."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from vllm_rocm.platforms.visibility import conflicts

_AMD_VENDOR = "0x1002"
_GPU_CLASSES = ("0x03", "0x12")  # display controller, processing accelerator
_WHEELS = "https://stable.repo.amd.com/rocm/whl-next/"
# The targets that each of these builds also runs on, by the start of their names.
_GENERIC_BUILDS = {
    "amdgcnspirv": ("gfx",),
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx94", "gfx95"),
    "gfx10-1-generic": ("gfx101",),
    "gfx10-3-generic": ("gfx103",),
    "gfx11-generic": ("gfx11",),
    "gfx12-generic": ("gfx120",),
}


def faults(visibility: Mapping[str, str], root: Path = Path("/")) -> list[str]:
    """`visibility` is from `envs.visibility`."""
    found, driver = [], root / "dev/kfd"
    has_card = driver.exists() or _amd_card_on_bus(root)
    if has_card and not torch.version.hip and not torch.cuda.is_available():
        build = "CUDA" if torch.version.cuda else "CPU"
        found.append(
            f"This machine has an AMD GPU, but torch {torch.__version__} is a {build} build. "
            f"Install ROCm's: {_install_command('all')}"
        )
    if torch.version.hip or (has_card and not torch.cuda.is_available()):
        found += _access_faults(root)
        found += conflicts(visibility)
    return found


def require_torch_kernels(arch: str) -> None:
    """On ROCm. torch sees cards that it was not built for, and its first kernel there crashes."""
    built = [name.split(":")[0] for name in torch.cuda.get_arch_list()]
    if (
        not built
        or arch in built
        or any(arch.startswith(_GENERIC_BUILDS.get(b, ())) for b in built)
    ):
        return
    # Only these have the same instructions. Other cards hang when they pose as their neighbours.
    can_pose = arch.startswith("gfx103") and "gfx1030" in built
    raise ValueError(
        f"torch {torch.__version__} has no kernels for this GPU ({arch}), only for "
        f"{', '.join(built)}. Install one that has: {_install_command(arch)}. Or set "
        f"{'HSA_OVERRIDE_GFX_VERSION=10.3.0, ' if can_pose else ''}"
        "HIP_VISIBLE_DEVICES to another GPU, or VLLM_TARGET_DEVICE=cpu."
    )


def _install_command(target: str) -> str:
    return f"pip install --force-reinstall --index-url {_WHEELS} 'torch[device-{target}]'"


def _amd_card_on_bus(root: Path) -> bool:
    return any(
        vendor.read_text().strip() == _AMD_VENDOR
        and vendor.with_name("class").read_text().startswith(_GPU_CLASSES)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def _access_faults(root: Path) -> list[str]:
    driver, nodes = root / "dev/kfd", list(root.glob("dev/dri/renderD*"))
    docker = "In Docker, add --device /dev/kfd --device /dev/dri --group-add video."
    if not driver.exists():
        return [f"/dev/kfd does not exist. Load the amdgpu driver. {docker}"]
    if not os.access(driver, os.R_OK | os.W_OK):
        return [f"This user may not open /dev/kfd. Join the groups render and video. {docker}"]
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return [f"This user can open no /dev/dri/renderD*. Join the group render. {docker}"]
    return []
