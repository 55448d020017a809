"""Dataclasses that take vLLM's keywords."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from vllm_rocm import checks

Options = TypeVar("Options", bound=type)


def takes_vllm_options(
    ignored: Collection[str], lacking: Mapping[str, tuple[Any, ...]]
) -> Callable[[Options], Options]:
    """Pass a dataclass's keywords through `checks.known_options`."""

    def decorate(cls: Any) -> Any:
        init, known = cls.__init__, {field.name for field in dataclasses.fields(cls)}

        @functools.wraps(init)
        def checked_init(self: Any, *args: Any, **options: Any) -> None:
            init(self, *args, **checks.known_options(options, known, ignored, lacking))

        cls.__init__ = checked_init
        return cls

    return decorate
