"""Not vLLM: the classes of vllm_rocm under vLLM's module paths.

Each path is an empty package that looks its names up in vllm_rocm. As a package, it has Python
ask `_Finder` for a name that it lacks, which can then say why.
"""

import importlib.util
import sys
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from vllm._vllm_rocm_paths import MOVED, PROGRAMS
from vllm.version import __version__ as __version__
from vllm.version import __version_tuple__ as __version_tuple__

_ABOUT = "This `vllm` is not vLLM, but vllm_rocm under its name (docs/ecosystem.md of vllm_rocm)."
_FILES = ("vllm.__main__", "vllm._vllm_rocm_paths", "vllm.version")

if importlib.util.find_spec("vllm_rocm") is None:
    raise ImportError(f"{_ABOUT} Install vllm_rocm from its checkout, and not from PyPI.")


def _twin(path: str) -> ModuleType | None:
    """The module that has the same path in vllm_rocm."""
    name = "vllm_rocm" + path.removeprefix("vllm")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of its own imports is missing
            raise
        return None


def _exists(path: str) -> bool:
    if path.rpartition(".")[2].startswith("_"):
        return False
    return any(f"{each}.".startswith(f"{path}.") for each in MOVED) or _twin(path) is not None


def _lacking(path: str) -> str:
    return f"vllm_rocm has no counterpart of {path}. {_ABOUT}"


@cache
def _unusable(path: str) -> Any:
    class Unusable:
        def __call__(self, *args: Any, **options: Any) -> NoReturn:
            raise NotImplementedError(_lacking(path))

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return self

    return Unusable()


def _look_up(path: str, name: str) -> Any:
    if name in MOVED.get(path, {}):
        if (place := MOVED[path][name]) is None:
            return _unusable(f"{path}.{name}")
        module, _, there = place.partition(":")
        return getattr(importlib.import_module(module), there)
    if name == "__all__" or not name.startswith("_"):
        twin = _twin(path)
        if twin and hasattr(twin, name) and not isinstance(getattr(twin, name), ModuleType):
            return getattr(twin, name)
    if _exists(f"{path}.{name}"):
        return importlib.import_module(f"{path}.{name}")
    raise AttributeError(_lacking(f"{path}.{name}"))


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("vllm.") or name in _FILES:
            return None
        if name in PROGRAMS and (program := importlib.util.find_spec(PROGRAMS[name])):
            return importlib.util.spec_from_file_location(name, program.origin)
        if _exists(name):
            return ModuleSpec(name, self, is_package=True)
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:  # noqa: SLF001
            return None  # a tool only asks whether it is there
        # With the module's name in the error, `from ... import` would put its own in its place.
        raise ModuleNotFoundError(_lacking(name))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)


__getattr__ = partial(_look_up, __name__)
sys.meta_path.insert(0, _Finder())
