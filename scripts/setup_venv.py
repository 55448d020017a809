"""Make a virtual environment with the right torch, and install this checkout into it."""

import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

PINNED_TORCH = "torch==2.13.0"
ROCM_WHEELS = "https://download.pytorch.org/whl/rocm7.2"
AMD_DRIVER = Path("/dev/kfd")
CHECKOUT = Path(__file__).resolve().parent.parent


def torch_to_install(has_torch: bool, has_amd_card: bool) -> list[str]:
    """pip's arguments. A torch that is already there is never replaced."""
    if has_torch:
        return []
    return ["torch", "--index-url", ROCM_WHEELS] if has_amd_card else [PINNED_TORCH]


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

    if torch := torch_to_install(can_import(python, "torch"), AMD_DRIVER.exists()):
        install(*torch)
    # GPU builds of torch bring their own Triton. On a CPU, the tests need one.
    if sys.platform == "linux" and not can_import(python, "triton"):
        install("triton>=3.6")
    install("--editable", f"{CHECKOUT}[all,dev]")


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("vllm_rocm needs Python 3.10 or later. Try: make PYTHON=python3.12")
    main(Path(sys.argv[1]).absolute())
