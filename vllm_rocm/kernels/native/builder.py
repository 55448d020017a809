"""Compiles csrc into one library for several targets, for setup.py and for first use alike.

setup.py imports this before any dependency but torch is installed.
"""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from filelock import FileLock

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = Path(__file__).resolve().parent / "lib"
_LOCK_SECONDS = 600


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Toolchain:
    """How one vendor's compiler is called."""

    runtime: str  # hip7 or cuda13: a library only loads beside the runtime that it was built for
    compiler: Path | None
    flags: tuple[str, ...]
    target_flag: str  # with {arch}, or with {number} for its digits
    hipify: bool


def find_library(folder: Path, runtime: str, arch: str) -> Path | None:
    """A library of today's sources that holds code for `arch`."""
    for path in sorted(folder.glob(f"{_stem(runtime)}*.so")):
        if arch in path.stem.removeprefix(_stem(runtime)).split("+"):
            return path
    return None


def build(toolchain: Toolchain, archs: Sequence[str], folder: Path, *, again: bool = False) -> Path:
    """Many processes may ask at once: one compiles, and none ever sees half a file."""
    target = folder / f"{_stem(toolchain.runtime)}{'+'.join(sorted(set(archs)))}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The lock only saves work, so a file system without locks or a stuck holder stops nothing.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / "build.lock", timeout=_LOCK_SECONDS))
        if again or not target.exists():
            work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            os.replace(_compile(toolchain, sorted(set(archs)), work), target)
    return target


def stage_sources(sources: Path, work: Path, hipify: bool) -> list[str]:
    """Copy the sources into `work`. Returns the files to compile, relative to it."""
    shutil.copytree(sources, work / "csrc", copy_function=shutil.copyfile)
    for folder in [work / "csrc", *(path for path in work.rglob("*") if path.is_dir())]:
        folder.chmod(0o755)  # an installation may be read-only
    if hipify:
        from torch.utils.hipify.hipify_python import hipify as run_hipify

        root = str((work / "csrc").resolve())
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            run_hipify(root, output_directory=root, is_pytorch_extension=True, show_progress=False)
    pattern = "*.hip" if hipify else "*.cu"
    return sorted(str(path.relative_to(work)) for path in work.rglob(pattern))


def _compile(toolchain: Toolchain, archs: list[str], work: Path) -> Path:
    if toolchain.compiler is None:
        raise BuildError("no GPU compiler (hipcc or nvcc) was found")
    targets = [toolchain.target_flag.format(arch=a, number=a.removeprefix("sm_")) for a in archs]
    files = stage_sources(SOURCES, work, toolchain.hipify)
    command = [str(toolchain.compiler), *toolchain.flags, *targets]

    def run(*arguments: str) -> None:
        line = [*command, *arguments]
        done = subprocess.run(line, cwd=work, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"{' '.join(line)} failed:\n{(done.stdout + done.stderr)[-4000:]}")

    objects = [str(Path(file).with_suffix(".o")) for file in files]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda file, result: run("-c", file, "-o", result), files, objects))
    run("-shared", *objects, "-o", "kernels.so")
    return work / "kernels.so"


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted([*SOURCES.rglob("*.cu"), *SOURCES.rglob("*.h")]):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _stem(runtime: str) -> str:
    return f"kernels-{source_hash()}-{platform.machine()}-{runtime}-"
