"""Explains the usual reasons why an AMD card goes unused."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from vllm_rocm.platforms.visibility import conflicts

_AMD_VENDOR = "0x1002"
_GPU_CLASSES = ("0x03", "0x12")  # display controller, processing accelerator
_WHEELS = "https://download.pytorch.org/whl/rocm7.2"


def faults(visibility: Mapping[str, str], root: Path = Path("/")) -> list[str]:
    """`visibility` is from `envs.visibility`."""
    found, driver = [], root / "dev/kfd"
    has_card = driver.exists() or _amd_card_on_bus(root)
    if has_card and not torch.version.hip and not torch.cuda.is_available():
        build = "CUDA" if torch.version.cuda else "CPU"
        found.append(
            f"This machine has an AMD GPU, but torch {torch.__version__} is a {build} build. "
            f"Install ROCm's: pip install --force-reinstall torch --index-url {_WHEELS}"
        )
    if torch.version.hip or (has_card and not torch.cuda.is_available()):
        found += _access_faults(root)
        found += conflicts(visibility)
    return found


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
