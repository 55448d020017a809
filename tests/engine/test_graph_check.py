"""At every start, replays are compared with eager steps."""

import math
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.draft_head import write_model_with_head
from tests.support.engines import greedy, random_prompts, start, tokens_of, worker_of
from tests.support.fake_graphs import fake_graphs, has_graphs, states_of
from tests.support.tiny_models import edit_weights
from vllm_rocm import EngineArgs
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.worker import graphs, model_runner
from vllm_rocm.worker.worker import Worker

PROMPTS = random_prompts(1, 5, 20)
SPOILERS = {
    "garbage": lambda output: states_of(output).copy_(states_of(output).flip(1)),
    "one NaN": lambda output: states_of(output)[0, :1].fill_(math.nan),
    "one row of a batch": lambda output: states_of(output)[2:3].zero_(),
    "only with prompts": lambda out: out.hidden is out.last_hidden or out.last_hidden.neg_(),
    "wrong lengths": lambda output: output.seq_lens.add_(1),
}


@pytest.fixture(autouse=True)
def _lenient(monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "0")


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_model_with_head(tmp_path_factory.mktemp("ernie"))


@pytest.mark.parametrize("fault", [None, "stale inputs", *SPOILERS])
def test_graphs_that_differ_go_off_and_the_tokens_are_right(tiny, llm, monkeypatch, caplog, fault):
    expected = tokens_of(llm, PROMPTS, greedy(4))
    fake_graphs(monkeypatch, SPOILERS.get(fault, lambda output: None))
    if fault == "stale inputs":  # as they were at the capture

        def stale(self, layout, replay=graphs.StepGraphs.replay):
            captured = self._graphs[graphs._Key.of(layout)][0]
            return replay(self, replace(layout, values=captured.cpu().numpy()))

        monkeypatch.setattr(graphs.StepGraphs, "replay", stale)
    checked = start(tiny)
    assert has_graphs(checked) == (fault is None)
    assert ("A replay on rank 0 differs" in caplog.text) == bool(fault)
    assert tokens_of(checked, PROMPTS, greedy(4)) == expected


def test_strict_kernels_make_it_an_error(tiny, monkeypatch):
    fake_graphs(monkeypatch, SPOILERS["garbage"])
    monkeypatch.setenv("VLLM_ROCM_STRICT_KERNELS", "1")
    with pytest.raises(RuntimeError, match="Graphs are unusable"):
        start(tiny)


@pytest.mark.parametrize("spoilt", [False, True])
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_proposers_graphs_are_checked_too(with_head, monkeypatch, method, spoilt):
    fake_graphs(monkeypatch, lambda out: spoilt and torch.is_tensor(out) and out.neg_())
    own = {"model": with_head} if method == "draft_model" else {}
    drafts = {"method": method, "num_speculative_tokens": 2, **own}
    llm = start(with_head, speculative_config=drafts, max_num_seqs=2)
    runner = worker_of(llm).runner
    assert [runner.graphs is None, runner.verifier.proposer.graphs is None] == [spoilt] * 2


def test_a_rank_whose_replays_are_right_follows_one_whose_are_not(tiny, monkeypatch):
    class WithAFailingPeer(Group):
        def exchange(self, value):
            return [value, "A replay on rank 1 differs."] if replays else [value]

    fake_graphs(monkeypatch, (replays := []).append)
    config = resolve_config(EngineArgs(str(tiny), num_gpu_blocks_override=8, max_num_seqs=2))
    assert Worker(config, WithAFailingPeer()).runner.graphs is None


def test_the_check_leaves_no_trace(tiny, monkeypatch):
    def watched(graphs, run, tables, cache, *rest, check=model_runner.replays_are_right):
        state = (tables._table, cache.stacks[0].view(torch.uint8))
        before = [each.clone() for each in state]
        return check(graphs, run, tables, cache, *rest) and all(map(torch.equal, state, before))

    fake_graphs(monkeypatch)
    monkeypatch.setattr(model_runner, "replays_are_right", watched)
    assert has_graphs(start(tiny))


@pytest.mark.parametrize(
    "options",
    [
        {"load_format": "dummy", "dtype": "float16"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"},
        {"num_gpu_blocks_override": 1, "block_size": 1, "max_model_len": 1},
        {"max_num_seqs": 1},
    ],
    ids=["dummy", "fp8", "one-token", "one-sequence"],
)
def test_right_graphs_stay_on(with_head, monkeypatch, options):
    """The model has experts."""
    if not torch.cuda.is_available():
        fake_graphs(monkeypatch)
    assert has_graphs(start(with_head, **options))


def test_a_model_that_gives_nan_is_no_fault_of_the_graphs(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    if not torch.cuda.is_available():
        fake_graphs(monkeypatch)
    assert has_graphs(start(folder))
