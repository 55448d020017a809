"""Folders under VLLM_CACHE_ROOT."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from vllm_rocm.envs import Env
from vllm_rocm.logger import logger


def stored(env: Env, name: str) -> Path:
    """Where to look for cached files. It may not exist."""
    return env.cache_root.expanduser() / "vllm_rocm" / name


def writable(env: Env, name: str) -> Path:
    """The same folder or, if that is read-only, a copy of it that lasts as long as the process."""
    folder = stored(env, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _private_copy(folder)
    return folder


@functools.cache
def _private_copy(folder: Path) -> Path:
    logger.warning("%s is not writable, so what is compiled now will not be kept", folder)
    copy = Path(tempfile.mkdtemp(prefix="vllm_rocm-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for source in folder.rglob("*"):
        if source.is_file():
            target = copy / source.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)  # without its read-only permissions
    return copy
