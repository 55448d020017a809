"""Spares Triton's interpreter work whose result it throws away, which is half of its time."""

import functools
import inspect
from dataclasses import replace

from triton.language.core import is_builtin
from triton.runtime import interpreter


@functools.cache
def _first_builtin(namespace):
    return next(name for name, _ in inspect.getmembers(namespace, is_builtin))


def skip_idle_work():
    # It computes each integer operation again in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # At each call of a device function, it searches the language for builtins to replace.
    replace_builtins = interpreter._patch_builtin

    def replace_unless_done(namespace, *arguments):
        if is_builtin(getattr(namespace, _first_builtin(namespace))):
            replace_builtins(namespace, *arguments)

    interpreter._patch_builtin = replace_unless_done
