"""Commands for rank processes, and engines that reuse ranks, whose start takes long."""

import time
from unittest import mock

from tests.support.engines import cache_scales, record_logits, start
from vllm_rocm.engine import startup
from vllm_rocm.executor.multi_rank import MultiRankExecutor

EIGHT_HEADS = {"num_attention_heads": 8, "vocab_size": 387}  # the vocabulary needs padding


def ranks_of(llm):
    return llm._engine.executor.ranks


def start_on(ranks, model, **options):
    def start_workers(config):
        return config, MultiRankExecutor.start(ranks, config)

    with mock.patch.object(startup, "start_workers", start_workers):
        return start(model, tensor_parallel_size=len(ranks._devices), **options)


def keep_logits(rank):
    rank.logits = record_logits(rank.state.executor.worker)


def kept_logits(rank):
    return [each.numpy() for each in rank.logits]


def weight_bytes(rank):
    return rank.state.executor.worker.weight_bytes


def fp8_cache_scales(rank):
    return cache_scales(rank.state.executor.worker)


def custom_launches(rank):
    return rank.group.custom_launches


def replayed_graphs(rank):
    return rank.state.executor.worker.runner.graphs.replays > 0


def drop_graphs(rank):
    rank.state.executor.worker.runner.drop_graphs()


def break_rank(rank, which, how):
    """From its next step on."""

    def forward(plan):
        if how == "hangs":
            time.sleep(10**6)
        raise ZeroDivisionError("its own words")

    if rank.seat.rank == which:
        rank.state.executor.forward = forward
