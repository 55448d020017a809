"""compat/ without installing it."""

import importlib
import sys

import pytest

from tests.support.native import CHECKOUT


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    """Later tests, which may bring a mock of that name, see nothing of it."""
    monkeypatch.syspath_prepend(CHECKOUT / "compat")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield importlib.import_module("vllm")
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
