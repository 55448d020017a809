import threading
from contextlib import nullcontext
from types import SimpleNamespace

import triton

from vllm_rocm.kernels.triton.ahead import only_compiling


def test_kernels_are_compiled_for_the_callers_gpu_and_not_for_the_first(monkeypatch):
    of_thread, pools = threading.local(), []
    driver = SimpleNamespace(
        get_current_device=lambda: getattr(of_thread, "gpu", 0),
        set_current_device=lambda gpu: setattr(of_thread, "gpu", gpu),
        launcher_cls=lambda source, metadata: None,
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton, "AsyncCompileMode", lambda p, **_: nullcontext(pools.append(p)))
    driver.set_current_device(3)
    with only_compiling():
        compiled = pools[0].submit(
            lambda: SimpleNamespace(src=None, metadata=driver.get_current_device())
        )
    assert compiled.result().metadata == 3
