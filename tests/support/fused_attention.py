"""torch's flash kernel: counted on a GPU, and on a CPU replaced by what it is known to compute."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from tests.support.engines import DEVICE
from vllm_rocm.platforms import cpu

_NAME = "_flash_attention_forward"


def _on_cpu(query, key, value, query_starts, key_starts, most_queries, most_keys, *flags, scale):
    assert flags == (0.0, True, False)
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert [query_starts[0], query_starts[-1], key_starts[0]] == [0, len(query), 0]
    assert query_starts.diff().max() <= most_queries
    assert key_starts.diff().max() <= most_keys
    assert key_starts[-1] <= len(key)
    queries, results = query.double().tensor_split(query_starts[1:-1].tolist()), []
    for q, first, end in zip(queries, key_starts, key_starts[1:], strict=False):
        k, v = (
            each[first:end].double().repeat_interleave(q.shape[1] // each.shape[1], 1)
            for each in (key, value)
        )
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = torch.einsum("qhd,khd->hqk", q, k).mul(scale).masked_fill(hidden, -torch.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(results).to(query.dtype), *[torch.empty(0)] * 4


@contextmanager
def flash_calls():
    """Yields a mock that has the calls. torch still checks their arguments against its schema."""
    counted = mock.Mock(wraps=getattr(torch.ops.aten, _NAME))
    card, describe = replace(cpu.describe(True), runs_fused_attention=True), cpu.describe
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch.ops.aten, _NAME, counted),
        mock.patch.object(cpu, "describe", (lambda _: card) if DEVICE == "cpu" else describe),
    ):
        library.impl(_NAME, _on_cpu, "CPU")
        yield counted
