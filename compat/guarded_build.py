"""setuptools' backend, which first makes sure that no real vLLM is in the way.

pip would uninstall it without asking, and building is the only time at which a package has a say.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from setuptools import build_meta

_WHERE = "import importlib.util as u; print(getattr(u.find_spec({!r}), 'origin', None) or '')"


def _origin(python: str, package: str) -> str:
    """pip hides the installed packages from a build by Python's variables, which -E ignores."""
    with tempfile.TemporaryDirectory() as empty:  # in this folder, it would find our vllm
        command = [python, "-E", "-c", _WHERE.format(package)]
        return subprocess.check_output(command, cwd=empty, text=True).splitlines()[-1]


def _target_python() -> str:
    """uv builds in a bare environment, and pip can too. The active one is then the best guess."""
    if any(_origin(sys.executable, package) for package in ("pip", "vllm", "vllm_rocm")):
        return sys.executable
    others = (each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent)
    return shutil.which("python3", path=os.pathsep.join(others)) or sys.executable


def _real_vllm() -> Path | None:
    origin = _origin(_target_python(), "vllm")
    is_ours = (Path(origin).parent / "_vllm_rocm_paths.py").exists()
    return Path(origin).parent if origin and not is_ours else None


def _guarded(build: Callable[..., str]) -> Callable[..., str]:
    def hook(folder: str, config_settings: dict[str, Any] | None = None, *more: Any) -> str:
        if (config_settings or {}).get("replace-vllm") != "true" and (real := _real_vllm()):
            raise SystemExit(
                f"A real vLLM is installed in {real}, and this package would take its place. "
                "Use another environment, or run `pip uninstall vllm` first, or give pip "
                "`--config-settings replace-vllm=true`."
            )
        return build(folder, config_settings, *more)

    return hook


build_wheel = _guarded(build_meta.build_wheel)
build_editable = _guarded(build_meta.build_editable)
build_sdist = build_meta.build_sdist
