"""For tests that start an engine on the native kernels."""

from dataclasses import replace

import pytest

from tests.support.engines import (
    DEVICE,
)
from tests.support.native import library_for
from tests.support.native_engine import GEMM
from tests.support.tiny_models import write_model
from vllm_rocm.platforms import cpu, native
from vllm_rocm.tuning import selector

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **SIZES)


@pytest.fixture
def native_device(monkeypatch):
    """On a CPU the kernels run in the emulator, as on an MI300X."""
    if DEVICE == "cpu":
        library = library_for("gfx942")
        traits = {"matrix_instructions": "mfma", "fp8_format": "e4m3fnuz"}
        card = replace(cpu.describe(True), runs_native=True, runs_onednn=False, **traits)
        monkeypatch.setattr(cpu, "describe", lambda _: card)
        monkeypatch.setattr(native, "load", lambda device, env: library)


@pytest.fixture
def verdicts(tmp_path, monkeypatch):
    """A folder of verdicts for this test alone. The check is of attention, and may drop it."""
    stored = selector.cache_dir.stored
    monkeypatch.setattr(
        selector.cache_dir,
        "stored",
        lambda env, name: tmp_path if name == "tuning" else stored(env, name),
    )
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "0")
    monkeypatch.setenv(GEMM, "0")
    monkeypatch.setenv("VLLM_ROCM_TRITON_GEMM", "0")
    return tmp_path
