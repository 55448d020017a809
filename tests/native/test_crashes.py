"""Whatever aborts one start is left out of the next."""

import faulthandler
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.engines import choices_of, worker_of
from tests.support.fake_graphs import fake_graphs, has_graphs
from tests.support.native_engine import ATTENTION, half
from vllm_rocm import EngineArgs
from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed import custom_all_reduce as custom
from vllm_rocm.distributed.rank_group import RankGroup
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.entrypoints.cli.main import main
from vllm_rocm.kernels.triton import ahead
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.decode_attention import DecodeAttention
from vllm_rocm.ops.dispatch import sites_of
from vllm_rocm.ops.rms_norm import RmsNorm
from vllm_rocm.platforms import native, rocm
from vllm_rocm.tuning import risks, trial
from vllm_rocm.tuning.precompiler import Precompiler
from vllm_rocm.worker import worker

pytestmark = pytest.mark.usefixtures("native_device")


class Aborted(BaseException):
    pass


@pytest.fixture
def lose_a_start(verdicts, monkeypatch):
    """Runs a start that calls `abort`, and leaves its note as a real abort would have."""
    monkeypatch.setenv(ATTENTION, "1")
    notes = {}

    def abort(*_, **__):
        assert faulthandler.is_enabled()
        notes.update({path: path.read_text() for path in verdicts.glob("*.trial")})
        raise Aborted

    def lose(start, patch):
        with monkeypatch.context() as patching, pytest.raises(Aborted):
            start(patch(patching, abort))
        for path, text in notes.items():
            path.write_text(f"{text}Fatal Python error: Aborted\n")

    return lose


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_an_abort_while_timing_condemns_the_kernel_or_else_graphs(
    model, lose_a_start, monkeypatch, in_a_graph
):
    def time_only(patching, *calls):
        """The real sizes would take minutes in the emulator."""

        def probe(*args):
            return replace(real_probe(*args), timed=lambda _: (calls, 1))

        patching.setattr(DecodeAttention, "probe", probe)

    def patch(patching, abort):
        time_only(patching, lambda: None, (lambda: None) if in_a_graph else abort)
        patching.setattr(trial, "microseconds", abort)

    real_probe = DecodeAttention.probe
    options = {"max_num_seqs": 1}
    for name in ("ROPE", "NORM", "ACTIVATION", "SAMPLER"):  # attention is then the first on trial
        monkeypatch.setenv(f"VLLM_ROCM_TRITON_{name}", "0")
    monkeypatch.setenv("VLLM_USE_TRITON_FLASH_ATTN", "0")
    monkeypatch.setenv("VLLM_ROCM_FUSED_ATTN", "0")
    fake_graphs(monkeypatch)
    monkeypatch.setattr(EngineConfig, "wants_graphs", True)
    lose_a_start(lambda _: half(model, **options), patch)
    time_only(monkeypatch, lambda: None)
    monkeypatch.setattr(trial, "microseconds", timer := mock.Mock(return_value=1.0))
    llm = half(model, **options)
    assert worker_of(llm).choices.summary()["decode_attention"] == (
        "native" if in_a_graph else "torch"
    )
    assert has_graphs(llm) == timer.called == (not in_a_graph)


def test_an_abort_of_the_compiler_threads_leaves_compiling_to_the_trials(
    model, lose_a_start, monkeypatch
):
    config = resolve_config(EngineArgs(str(model)))
    setup = Setup(rocm.for_arch("gfx942"), config.env)
    sites = sites_of([RmsNorm("float16", 32)], setup)

    def precompile(_=None):
        inputs = Inputs(config.device, "float16", 1)
        Precompiler(setup, inputs, risks.Risks(config)).compile(sites, {s: s.rivals for s in sites})

    lose_a_start(
        precompile, lambda patching, abort: patching.setattr(ahead, "only_compiling", abort)
    )
    monkeypatch.setattr(ahead, "only_compiling", pytest.fail)
    precompile()
    assert risks.COMPILING in risks.Risks(config).crashes()


def test_an_abort_in_a_replay_keeps_graphs_off_until_the_verdicts_are_cleared(
    model, lose_a_start, monkeypatch, caplog
):
    options = {"max_num_seqs": 1}
    monkeypatch.setenv("VLLM_ROCM_REFERENCE_KERNELS", "1")  # they need no check
    lose_a_start(lambda _: half(model, **options), fake_graphs)
    fake_graphs(monkeypatch)
    assert [has_graphs(half(model, **options)) for _ in range(2)] == [False] * 2
    assert "An earlier start crashed in graphs (Aborted)" in caplog.text
    assert main(["tune", "--clear"]) == 0
    assert has_graphs(half(model, **options))


def test_an_abort_while_loading_the_library_leaves_the_other_kernels(model, lose_a_start, caplog):
    lose_a_start(lambda _: half(model), lambda p, abort: p.setattr(native, "load", abort))
    assert "native" not in choices_of(half(model)).summary()["decode_attention"]
    assert "An earlier start crashed in the native library" in caplog.text


@pytest.mark.parametrize("risk", [risks.MEASURING, risks.WARM_UP])
def test_an_abort_in_a_warm_up_is_told_of_until_a_start_gets_past_it(
    model, lose_a_start, monkeypatch, caplog, risk
):
    config = resolve_config(EngineArgs(str(model)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(worker, "warm_up", steps := mock.Mock(side_effect=KeyboardInterrupt))

    def start(_=None):
        worker._warm_up(mock.Mock(images=None), config, risk, (), ())

    with pytest.raises(KeyboardInterrupt):
        start()
    assert not risks.Risks(config).crashes()
    lose_a_start(start, lambda p, abort: p.setattr(worker, "warm_up", abort))
    assert risks.Risks(config).crashes().keys() == {risk}
    steps.side_effect = None
    start()
    assert f"An earlier start crashed in {risk} (Aborted)" in caplog.text
    assert "VLLM_ROCM_REFERENCE_KERNELS=1" in caplog.text
    assert not risks.Risks(config).crashes()


@pytest.mark.parametrize("stage", ["check", "fastest_ways"])
def test_an_abort_in_the_custom_all_reduce_leaves_rccl(
    model, lose_a_start, monkeypatch, caplog, stage
):
    config = resolve_config(EngineArgs(str(model)))
    group = RankGroup.__new__(RankGroup)
    vars(group).update(rank=0, size=2, progress=0, custom=None, device=torch.device("cpu"))
    vars(group).update(_env=config.env, _spec=config.device, library=SimpleNamespace(name="RCCL"))
    group._rendezvous = mock.Mock(exchange=lambda value: [value] * 2)
    for name in ("connect", "check"):
        monkeypatch.setattr(custom, name, mock.Mock())
    lose_a_start(
        lambda _: group.add_custom_all_reduce(config),
        lambda p, abort: p.setattr(custom, stage, abort),
    )
    group.add_custom_all_reduce(config)
    assert (group.custom, custom.connect.call_count) == (None, 1)
    assert "RCCL stands in for the custom all-reduce: An earlier start crashed" in caplog.text


@pytest.mark.parametrize(
    ("error", "gpu_works", "condemned"),
    [
        (RuntimeError, False, True),
        (RuntimeError, True, False),
        (torch.OutOfMemoryError, False, False),
    ],
)
def test_an_error_condemns_only_if_it_broke_the_gpu(
    model, verdicts, monkeypatch, error, gpu_works, condemned
):
    config = resolve_config(EngineArgs(str(model)))
    monkeypatch.setattr(risks, "still_works", lambda device: gpu_works)
    with pytest.raises(error), risks.Risks(config).taking(risks.GRAPHS):
        raise error("its words")
    assert (risks.GRAPHS in risks.Risks(config).crashes()) == condemned
