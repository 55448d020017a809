"""Calls into another process. What does not pickle fails the call, and not the channel."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple


def packed(value: Any, what: str) -> bytes:
    """cloudpickle also takes lambdas, and the functions of a script."""
    pickler = import_module("cloudpickle") if find_spec("cloudpickle") else pickle
    try:
        return bytes(pickler.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:  # objects pickle themselves, and may raise anything
        raise ValueError(f"{what} cannot be sent to another process: {error}") from None


def unpacked(data: bytes, what: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ValueError(
            f"{what} cannot be read in another process: {error}. Functions and classes must be "
            "in a module that it can import."
        ) from None


class Outcome(NamedTuple):
    value: bytes  # the result, or the error
    stack: str | None = None  # of the error

    @staticmethod
    def of(run: Callable[..., Any], call: bytes) -> "Outcome":
        """`call` has the arguments, packed."""
        try:
            return Outcome(packed(run(*unpacked(call, "The call")), "The result"))
        except (Exception, SystemExit) as error:
            stack = "".join(traceback.format_exception(error))
            with suppress(ValueError):
                if isinstance(unpacked(data := packed(error, ""), ""), Exception):
                    return Outcome(data, stack)
            return Outcome(packed(RuntimeError(f"{type(error).__name__}: {error}"), ""), stack)

    def result(self, where: str) -> Any:
        if self.stack is None:
            return unpacked(self.value, "The result")
        raise unpacked(self.value, "The call's error") from RuntimeError(f"{where}:\n{self.stack}")
