"""Make a virtual environment with the right torch, and install this checkout into it."""

import re
import subprocess
import sys
import venv
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PINNED_TORCH = "torch==2.13.0"
# AMD's wheels bring hipcc, and kernels for every card. PyTorch's bring neither.
AMD_WHEELS = "https://stable.repo.amd.com/rocm/whl-next/"
PYTORCH_ROCM_WHEELS = "https://download.pytorch.org/whl/rocm7.2"
AMD_DRIVER = Path("/dev/kfd")
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
CHECKOUT = Path(__file__).resolve().parent.parent


def amd_targets(topology: Path) -> list[str]:
    """The driver writes gfx90a as 90010, and a CPU as 0."""
    targets = set()
    for node in topology.glob("*/properties"):
        with suppress(OSError):  # a container may not read the cards that it was not given
            for version in re.findall(r"gfx_target_version ([1-9]\d*)", node.read_text()):
                major, minor, step = version[:-4], int(version[-4:-2]), int(version[-2:])
                targets.add(f"gfx{major}{minor:x}{step:x}")
    return sorted(targets)


def install_torch(install: Callable[..., None], targets: "list[str] | None") -> None:
    """`targets` is None without AMD's driver."""
    if targets is None:
        return install(PINNED_TORCH)
    extras = ",".join(f"device-{target}" for target in targets or ["all"])
    try:
        install(f"torch[{extras}]", "--index-url", AMD_WHEELS)
    except subprocess.CalledProcessError:
        print("That failed. With PyTorch's build, the native kernels need hipcc from ROCm 7.")
        install("torch", "--index-url", PYTORCH_ROCM_WHEELS)


def can_import(python: Path, module: str) -> bool:
    return subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode == 0


def borrow_torch(python: Path) -> None:
    """Let the new environment see the packages beside this interpreter's torch, after its own.

    `--system-site-packages` would miss them when this interpreter is itself in a virtual
    environment, as it is in AMD's images.
    """
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return
    query = "import sysconfig; print(sysconfig.get_path('purelib'))"
    own = Path(subprocess.check_output([python, "-c", query], text=True).strip())
    outer = Path(spec.origin).parent.parent
    if outer.resolve() != own.resolve():
        (own / "outer_torch.pth").write_text(f"import site; site.addsitedir({str(outer)!r})\n")


def main(folder: Path) -> None:
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    borrow_torch(python)

    def install(*arguments: str) -> None:
        print("Installing", *arguments, flush=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)

    if not can_import(python, "torch"):  # one that is already there is never replaced
        install_torch(install, amd_targets(AMD_TOPOLOGY) if AMD_DRIVER.exists() else None)
    # GPU builds of torch bring their own Triton. On a CPU, the tests need one.
    if sys.platform == "linux" and not can_import(python, "triton"):
        install("triton>=3.6")
    install("--editable", f"{CHECKOUT}[all,dev]")


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("vllm_rocm needs Python 3.10 or later. Try: make PYTHON=python3.12")
    main(Path(sys.argv[1]).absolute())
