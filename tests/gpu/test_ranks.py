"""Ranks that share one card: as streams, and as processes over IPC memory."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ranks as commands
from tests.support.engines import greedy, random_prompts, start, tokens_of
from tests.support.native import CHECKOUT, library_for
from tests.support.ranks import EIGHT_HEADS, ranks_of
from tests.support.tiny_models import write_model
from vllm_rocm.kernels.native.all_reduce import AllReduce

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole-card")]


def reduce_as_streams(count, sums=100_000, in_a_graph=100):
    """Each rank's inputs change with every sum, and it counts wrong elements on the device."""
    device, streams = torch.device("cuda", 0), [torch.cuda.Stream() for _ in range(count)]
    ends = [AllReduce(library_for("gpu"), device, rank, 20) for rank in range(count)]
    wrong, turns = torch.zeros(2, count, dtype=torch.int64, device=device)
    base, graphs = torch.arange(40_000.0, device=device), []

    def some_sums(rank, end):
        for index in range(in_a_graph):
            part, turn = base[: 4 * (1 + index * 97)], turns[rank].add_(1)
            got = end(part * (rank + 1) + turn, 1 + (index % 5 in (1, 2)))
            wrong[rank] += (got != part * (count * (count + 1) // 2) + count * turn).sum()

    # Loading a kernel waits for all that run, so each is launched once where none must wait.
    some_sums(0, lambda x, shots: x)
    for shots in (1, 2):
        spare = AllReduce(library_for("gpu"), device, 0, 0.001)
        spare.addresses = [spare.address] * count
        spare(base[:4].clone(), shots)
    wrong.zero_(), turns.zero_(), torch.cuda.synchronize()
    for rank, end in enumerate(ends):
        end.addresses = [each.address for each in ends]
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=streams[rank]):
            some_sums(rank, end)
    for _ in range(sums // in_a_graph):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [end.trouble() for end in ends] == [None] * count
    assert (wrong.tolist(), turns.tolist()) == ([0] * count, [sums] * count)
    print(f"{count} streams passed", flush=True)


def test_2_4_and_8_streams_pass_100_000_changing_sums():
    """Streams that share a hardware queue would wait for each other, so it asks for more."""
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "GPU_MAX_HW_QUEUES": "16"}
    program = f"from {__name__} import reduce_as_streams as r; r(2); r(4); r(8)"
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | queues, cwd=CHECKOUT, check=True
    )


def test_two_processes_give_one_ranks_tokens_through_the_custom_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_CUSTOM_ALL_REDUCE", "1")
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    dense, prompts = write_model(tmp_path / "dense", **EIGHT_HEADS), random_prompts(3, 20, 41)
    llm = start(dense, tensor_parallel_size=2, device_ids=[0, 0], **options)
    ranks = ranks_of(llm)
    before = ranks.ask_all(commands.custom_launches)
    expected = tokens_of(start(dense, **options), prompts, greedy())
    assert tokens_of(llm, prompts, greedy()) == expected
    assert all(ranks.ask_all(commands.replayed_graphs))
    ranks.ask_all(commands.drop_graphs)  # only eager launches are counted
    assert tokens_of(llm, prompts, greedy()) == expected
    assert min(ranks.ask_all(commands.custom_launches)) > max(before) > 0
    ranks.close()
