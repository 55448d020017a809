"""Dataclasses that take vLLM's keywords."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from vllm_rocm import checks

Options = TypeVar("Options", bound=type)
# By class, its ignored and its lacking options. docs/differences.md lists them.
OTHER_VLLM_OPTIONS: dict[type, tuple[Collection[str], Collection[str]]] = {}


def takes_vllm_options(
    ignored: Collection[str], lacking: Mapping[str, tuple[Any, ...]]
) -> Callable[[Options], Options]:
    """Pass a dataclass's keywords, and attributes set later, through `checks.known_options`."""

    def decorate(cls: Any) -> Any:
        init, known = cls.__init__, {field.name for field in dataclasses.fields(cls)}

        @functools.wraps(init)
        def checked_init(self: Any, /, *args: Any, **options: Any) -> None:
            init(self, *args, **checks.known_options(options, known, ignored, lacking))

        def checked_setattr(self: Any, name: str, value: Any) -> None:
            if name not in known and not name.startswith("_"):
                checks.known_options({name: value}, known, ignored, lacking)
            object.__setattr__(self, name, value)

        cls.__init__, cls.__setattr__ = checked_init, checked_setattr
        OTHER_VLLM_OPTIONS[cls] = (ignored, lacking)
        for name in (*ignored, *lacking):
            setattr(cls, name, next(iter(lacking.get(name, ())), None))
        return cls

    return decorate
