"""Ships csrc inside the package, and compiles it if torch and a GPU compiler are at hand."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

CHECKOUT = Path(__file__).resolve().parent
sys.path.insert(0, str(CHECKOUT))


def can_compile() -> bool:
    if find_spec("torch") is None:  # pip's build isolation hides it
        return False
    from vllm_rocm import envs
    from vllm_rocm.platforms import native

    return bool(native.prebuild_targets(envs.read()))


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        package = (CHECKOUT if self.editable_mode else Path(self.build_lib)) / "vllm_rocm"
        if not self.editable_mode:
            shutil.rmtree(package / "csrc", ignore_errors=True)
            shutil.copytree(CHECKOUT / "csrc", package / "csrc")
        if can_compile():
            from vllm_rocm import envs
            from vllm_rocm.platforms import native

            library = native.prebuild(envs.read(), package / "kernels/native/lib")
            for stale in set(library.parent.iterdir()) - {library}:
                stale.unlink()


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        """A wheel that holds a library is for this platform only."""
        return can_compile()


setup(cmdclass={"build_py": BuildWithKernels}, distclass=MaybeBinary)
