"""Compiles kernels side by side. At their first launches Triton would compile one at a time."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
from triton.runtime.jit import JITFunction

_MOST_THREADS = 12
_LOCK = threading.Lock()


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        def with_launcher() -> Any:
            """Triton 3.6 builds a C launcher for each kernel, and keeps it on disk."""
            kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(with_launcher)


@contextmanager
def only_compiling() -> Iterator[None]:
    """This thread's launches run nothing, and have their kernels compiled by the end.

    One that does not compile is passed over. It raises at its first real launch.
    """
    thread, threads = threading.get_ident(), min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    # Kernels choose their branches by their thread's GPU, and a new thread starts on the first.
    driver = triton.runtime.driver.active
    gpu = driver.get_current_device()
    compilers = _Compilers(threads, initializer=driver.set_current_device, initargs=(gpu,))
    with _LOCK, compilers as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        launch = JITFunction.run

        def run(self: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
            warmup = warmup or threading.get_ident() == thread
            return launch(self, *arguments, warmup=warmup, **options)

        JITFunction.run = run
        try:
            yield
        finally:
            JITFunction.run = launch
