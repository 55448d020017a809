import gc
import os
import tempfile
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
os.environ["VLLM_ROCM_STRICT_KERNELS"] = "1"  # so that a fallback never hides a broken kernel
# The processes of one run inherit it, and so build each native library only once.
_BUILDS = tempfile.TemporaryDirectory()
os.environ.setdefault("TEST_BUILDS", _BUILDS.name)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if not HAS_GPU and find_spec("triton"):
        from tests.support.interpreter import skip_idle_work

        skip_idle_work()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What it imports stays until the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the Hugging Face hub, and HF_HUB_OFFLINE is set")


@pytest.fixture(scope="session", autouse=True)
def _private_cache_root(tmp_path_factory):
    os.environ.setdefault("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    from tests.support.tiny_models import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(tiny):
    from tests.support.engines import start

    return start(tiny)
