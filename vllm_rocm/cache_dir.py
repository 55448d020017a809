"""Folders under VLLM_CACHE_ROOT."""

import functools
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from vllm_rocm.envs import Env
from vllm_rocm.logger import logger


def stored(env: Env, name: str) -> Path:
    """Where to look for cached files. It may not exist."""
    return env.cache_root.expanduser() / "vllm_rocm" / name


def writable(env: Env, name: str) -> Path:
    """The same folder or, if that is read-only, this user's copy of it in the temporary folder."""
    folder = stored(env, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _private_copy(folder)
    return folder


def clear(env: Env, name: str) -> None:
    for folder in (_stand_in_for(stored(env, name)), stored(env, name)):
        if folder.exists():
            shutil.rmtree(folder)
    _private_copy.cache_clear()


@functools.cache
def _private_copy(folder: Path) -> Path:
    copy = _stand_in_for(folder)
    copy.mkdir(exist_ok=True)
    logger.warning("%s is not writable, so %s stands in for it", folder, copy)
    for source in folder.rglob("*"):
        target = copy / source.relative_to(folder)
        with suppress(OSError):  # other users' files may be closed, or go away
            if source.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                partial = target.with_name(f".{os.getpid()}.partial")
                shutil.copyfile(source, partial).replace(target)
    return copy


def _stand_in_for(folder: Path) -> Path:
    """The same from run to run, so that the verdict on a kernel that crashed is not lost."""
    home = Path(tempfile.gettempdir(), f"vllm_rocm-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid() or home.lstat().st_mode & 0o077:
        raise PermissionError(f"{home} is not private. Remove it, or make {folder} writable.")
    return home / hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:16]
