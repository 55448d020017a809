"""The right torch and compiler for an AMD card."""

import subprocess
from unittest import mock

import pytest
import torch

from scripts.setup_venv import AMD_WHEELS, PYTORCH_ROCM_WHEELS, amd_targets, install_torch
from vllm_rocm import envs
from vllm_rocm.platforms import native
from vllm_rocm.platforms.diagnosis import require_torch_kernels

CLASSIC_WHEEL = ["gfx90a:xnack-", "gfx942", "gfx1030", "gfx1100", "gfx1101", "gfx1151", "gfx1201"]


def test_set_up_reads_the_targets_from_the_driver(tmp_path):
    for node, version in enumerate([0, 90010, 110501, 110501, 90402]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(
            f"simd_count 8\ngfx_target_version {version}\n"
        )
    assert amd_targets(tmp_path) == ["gfx1151", "gfx90a", "gfx942"]


@pytest.mark.parametrize(
    ("targets", "arguments"),
    [
        (None, ["torch==2.13.0"]),
        (
            ["gfx1036", "gfx1201"],
            ["torch[device-gfx1036,device-gfx1201]", "--index-url", AMD_WHEELS],
        ),
        ([], ["torch[device-all]", "--index-url", AMD_WHEELS]),
    ],
)
def test_set_up_installs_the_torch_that_the_cards_need(targets, arguments):
    install_torch(pip := mock.Mock(), targets)
    pip.assert_called_once_with(*arguments)


def test_set_up_takes_pytorchs_build_if_amds_does_not_install():
    pip = mock.Mock(side_effect=[subprocess.CalledProcessError(1, "pip"), None])
    install_torch(pip, ["gfx942"])
    pip.assert_called_with("torch", "--index-url", PYTORCH_ROCM_WHEELS)


def test_hipcc_is_the_users_then_that_of_amds_wheels_then_the_paths(tmp_path, monkeypatch):
    roots = ("own", "site/_rocm_sdk_core", "path")
    own, wheel, on_path = compilers = [tmp_path / root / "bin/hipcc" for root in roots]
    for compiler in compilers:
        compiler.parent.mkdir(parents=True)
        compiler.touch(0o755)
    (wheel.parents[1] / "__init__.py").touch()
    monkeypatch.setattr(torch.version, "hip", "7.14.0")
    monkeypatch.setenv("PATH", str(on_path.parent))
    assert native.toolchain(envs.read({})).compiler == on_path
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert native.toolchain(envs.read({})).compiler == wheel
    assert native.toolchain(envs.read({"ROCM_PATH": str(own.parents[1])})).compiler == own


@pytest.mark.parametrize(("arch", "can_pose"), [("gfx1031", True), ("gfx1103", False)])
def test_a_card_that_torch_was_not_built_for_is_refused(monkeypatch, arch, can_pose):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CLASSIC_WHEEL)
    with pytest.raises(ValueError, match=rf"torch\[device-{arch}\]") as refusal:
        require_torch_kernels(arch)
    assert ("HSA_OVERRIDE_GFX_VERSION" in str(refusal.value)) == can_pose


def test_a_generic_build_serves_its_own_family_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a:xnack-", "gfx11-generic"])
    for arch in ("gfx90a", "gfx1103"):
        require_torch_kernels(arch)
    with pytest.raises(ValueError, match="only for gfx90a, gfx11-generic"):
        require_torch_kernels("gfx1201")
