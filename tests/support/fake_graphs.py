"""Graphs that need no GPU, and that a test can spoil."""

from contextlib import nullcontext
from dataclasses import fields
from types import SimpleNamespace

import torch

from tests.support.engines import worker_of
from vllm_rocm.ops.prefill_attention import PrefillAttention
from vllm_rocm.worker import graphs, rank_model


def has_graphs(llm):
    return worker_of(llm).runner.graphs is not None


def states_of(output):
    return output if torch.is_tensor(output) else output.last_hidden


def fake_graphs(monkeypatch, spoil=lambda output: None):
    """A replay runs the step again, into the tensors of the capture, and then calls `spoil`."""

    def tensors(output):
        if torch.is_tensor(output):
            return [output]
        *made, states = (getattr(output, f.name) for f in fields(output))
        return made + ([states.table, states.positions] if states else [])

    def capture(run, pool):
        output = run()

        def replay():
            for kept, new in zip(tensors(output), tensors(run()), strict=True):
                kept.copy_(new)
            spoil(output)

        return SimpleNamespace(replay=replay), output

    monkeypatch.setattr(graphs, "capture", capture)
    # The reference waits for the device, which only a real capture forbids.
    monkeypatch.setattr(PrefillAttention, "fits_prompt_graphs", lambda _, name: name != "fused")
    monkeypatch.setattr(graphs, "capture_stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(
        rank_model, "can_capture_graphs", lambda config, _: not config.args.enforce_eager
    )
