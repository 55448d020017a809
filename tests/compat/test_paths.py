"""The package named vllm. tests/install/ installs it."""

import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import vllm_rocm
from tests.support import docs, mock_vllm
from tests.support.native import CHECKOUT
from vllm_rocm.config import PoolerConfig
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.entrypoints.diagnostics.report.workloads import is_installed

COMPAT = CHECKOUT / "compat"


def python(*words, path=(COMPAT, CHECKOUT)):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    return subprocess.run(
        [sys.executable, *words], env=env, cwd="/", capture_output=True, text=True
    )


def test_the_classes_are_the_very_same(vllm):
    for name in set(vllm_rocm.__all__) - {"__version__"}:
        assert getattr(vllm, name) is getattr(vllm_rocm, name)
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.llm import LLM
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    assert vllm.config.PoolerConfig is vllm.config.pooler.PoolerConfig is PoolerConfig
    assert (EngineArgs, LLM) == (vllm_rocm.EngineArgs, vllm_rocm.LLM)
    assert AsyncLLM is vllm_rocm.AsyncLLMEngine
    assert vllm.outputs.RequestOutput is vllm_rocm.RequestOutput
    params = SamplingParams(top_k=3)
    assert pickle.loads(pickle.dumps(params)) == params
    assert pickle.loads(b"cvllm.sampling_params\nSamplingParams\n.") is vllm_rocm.SamplingParams
    assert sys.modules["vllm_rocm.sampling_params"].__spec__.name == "vllm_rocm.sampling_params"
    exec("from vllm import *", names := {})
    assert names["LLM"] is LLM


def test_every_moved_name_imports_and_is_documented():
    from vllm._vllm_rocm_paths import MOVED

    page = docs.words(docs.read("ecosystem.md"))
    for path, names in MOVED.items():
        for name in names:
            assert callable(getattr(importlib.import_module(path), name))
            assert name in page


def test_the_version_is_that_of_the_api(vllm):
    from vllm.version import __version__

    major, minor, _ = vllm.__version_tuple__
    assert vllm.__version__ == __version__ == ".".join(map(str, vllm.__version_tuple__))
    assert f"follow vLLM {major}.{minor}." in docs.read("differences.md")


@pytest.mark.parametrize(
    ("line", "lacking"),
    [
        ("import vllm.model_executor.layers", "vllm.model_executor"),
        ("from vllm.v1.engine.core import EngineCore", "vllm.v1.engine.core"),
        ("from vllm import ModelRegistry", "vllm.ModelRegistry"),
        ("from vllm.sampling_params import SamplingType", "vllm.sampling_params.SamplingType"),
        ("from vllm.tokenizers import TokenizerRegistry", "vllm.tokenizers.TokenizerRegistry"),
    ],
)
def test_what_is_lacking_is_named(line, lacking):
    with pytest.raises(ModuleNotFoundError, match=f"has no counterpart of {lacking}. This `vllm`"):
        exec(line)


def test_a_tool_may_ask_what_is_there(vllm):
    assert not hasattr(vllm, "ModelRegistry")
    assert find_spec("vllm.model_executor") is None
    assert find_spec("vllm.tokenizers") is not None


def test_a_missing_dependency_is_not_taken_for_a_lacking_path(monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_rocm.entrypoints.server.prometheus", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ModuleNotFoundError, match="prometheus_client"):
        importlib.import_module("vllm.entrypoints.server.prometheus")


def test_importing_it_is_as_light_as_importing_vllm_rocm():
    code = "import sys, {0}; {0}.SamplingParams; print(*{{m.split('.')[0] for m in sys.modules}})"
    ours, theirs = (set(python("-c", code.format(n)).stdout.split()) for n in ("vllm_rocm", "vllm"))
    assert theirs - ours - sys.stdlib_module_names == {"vllm"}
    assert "torch" not in theirs


def test_without_vllm_rocm_it_says_what_to_install():
    assert "Install vllm_rocm from" in python("-S", "-c", "import vllm", path=[COMPAT]).stderr


@pytest.mark.parametrize("module", ["vllm", "vllm.entrypoints.cli.main"])
def test_the_command_gives_the_version_of_the_api(vllm, module):
    assert python("-m", module, "--version").stdout == f"{vllm.__version__}\n"


def test_the_servers_module_runs():
    ended = python("-m", "vllm.entrypoints.openai.api_server", "--model", "a/b", "--prot", "1")
    assert ended.returncode == 2
    assert "--port" in ended.stderr


@pytest.mark.parametrize("kind", ["None is installed", "Ours", "The real vLLM 0.30.0"])
def test_doctor_and_report_know_which_vllm_is_installed(kind, tmp_path, monkeypatch, capsys):
    del sys.modules["vllm"]
    if kind != "Ours":
        sys.path.remove(str(COMPAT))
        (tmp_path / "vllm").mkdir()  # while it is empty, it is no package
        monkeypatch.syspath_prepend(tmp_path)
    if is_real := "real" in kind:
        shutil.copy(mock_vllm.__file__, tmp_path / "vllm/__init__.py")
        (info := tmp_path / "vllm-0.30.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: vllm\nVersion: 0.30.0\n")
    assert main(["doctor", "--card", "mi300x"]) == 0
    assert f"\nvllm      {kind}" in capsys.readouterr().out
    main(["doctor", "--card", "mi300x", "--json"])
    found = json.loads(capsys.readouterr().out)["vllm"]
    assert (found and found["ours"]) == {"N": None, "O": True, "T": False}[kind[0]]
    assert is_installed("vllm") == is_real
    assert "vllm" not in sys.modules
