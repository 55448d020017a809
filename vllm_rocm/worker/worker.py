"""Brings one rank up: kernels, weights, the KV cache, warm-up and graphs."""

import time
from collections.abc import Collection

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.logger import logger
from vllm_rocm.ops.dispatch import Choices, Wrap
from vllm_rocm.platforms import host_memory
from vllm_rocm.tuning.risks import GRAPHS, MEASURING, WARM_UP, Risks
from vllm_rocm.worker.drafts.neural import DraftModelProposer, HeadProposer
from vllm_rocm.worker.drafts.ngram import NgramProposer
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.memory import GIB, GpuBudget, count_blocks, most_blocks
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import finder_for
from vllm_rocm.worker.rank_model import RankModel
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up


class Worker:
    def __init__(self, config: EngineConfig, group: Group, wrap: Wrap | None = None) -> None:
        """`wrap` may put kernels of its own around the chosen ones. Weights then stay unpacked."""
        started = time.perf_counter()
        spec, limits = config.device, config.scheduler
        self._gpu = torch.cuda.current_device() if spec.is_gpu else None
        main, draft = RankModel(config), config.draft and RankModel(config.draft)
        models = [main, draft] if draft else [main]
        self.weight_bytes = sum(each.needs.weight_bytes for each in models)
        token_bytes = sum(each.needs.cache.bytes_per_token for each in models)
        budget = None
        if spec.is_gpu:
            neighbours = group.exchange(host := host_memory.identity()).count(host)
            budget = GpuBudget(config, self.weight_bytes, token_bytes, neighbours)

        max_blocks = min(group.exchange(most_blocks(config, main.needs)))
        main.load(group, max_blocks, wrap)
        if draft:
            draft.load(group, max_blocks)
        self.choices, self.weights = main.choices, main.weights
        longest = min(config.model.max_model_len, max_blocks * limits.block_size)
        drafts = limits.speculation.num_speculative_tokens if limits.speculation else 0
        device = torch.device(spec.torch_device)
        tables = SlotTables(limits.max_num_seqs, longest, limits.block_size, device, drafts)
        finder = finder_for(main.choices, tables, forced=bool(config.env.shared_prefix))

        def runner_with(blocks: int) -> ModelRunner:
            cache = KVCache(main.needs.cache, blocks, group, device)
            proposer = _proposer(config, models[-1], tables, cache, group)
            return ModelRunner(
                main.model, tables, cache, main.target_parts, finder, group, proposer
            )

        def measure() -> int:
            assert budget is not None
            return budget.left_for_cache(lambda: _warm_up(runner_with(0), config, MEASURING, ()))

        # Memory that others freed meanwhile must not take the cache past what was planned for.
        self.num_blocks = min(
            max_blocks, *group.exchange(count_blocks(config, token_bytes, measure))
        )
        self.runner = runner_with(self.num_blocks)
        if main.has_graphs:
            _capture_graphs(self.runner, config, group, for_drafts=models[-1].has_graphs)
            torch.cuda.empty_cache()  # what the capture stream cached is of no use to the others
        if spec.is_gpu:
            _warm_up(self.runner, config, WARM_UP, [each.choices for each in models])
        logger.info(
            "Ready in %.1f s: weights %.2f GiB, KV cache %.2f GiB for %d tokens",
            time.perf_counter() - started,
            self.weight_bytes / GIB,
            self.num_blocks * limits.block_size * token_bytes / GIB,
            self.num_blocks * limits.block_size,
        )

    def close(self) -> None:
        """Give the memory back to the driver, not only to torch's allocator."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        del self.runner, self.weights
        if self._gpu is not None:
            torch.cuda.empty_cache()


def _warm_up(
    runner: ModelRunner, config: EngineConfig, risk: str, choices: Collection[Choices]
) -> None:
    with Risks(config).retrying(risk):
        warm_up(runner, config.scheduler, choices)
        torch.cuda.synchronize()


def _capture_graphs(
    runner: ModelRunner, config: EngineConfig, group: Group, *, for_drafts: bool
) -> None:
    """All ranks keep their graphs, or none does: a graph and an eager step pad differently."""
    risks = Risks(config)
    trouble = group.first_of(risks.crashes().get(GRAPHS))
    if trouble is None:
        with risks.taking(GRAPHS):
            right = runner.capture_graphs(config.scheduler, for_drafts=for_drafts)
        differs = f"A replay on rank {group.rank} differs from the same step run eagerly."
        trouble = group.first_of(None if right else differs)
    if trouble is None:
        return
    if config.env.strict_kernels:
        raise RuntimeError(f"Graphs are unusable. {trouble}")
    runner.drop_graphs()
    if group.rank == 0:
        logger.warning("Graphs are off, so decoding is slower. %s", trouble)


def _proposer(
    config: EngineConfig, drafter: RankModel, tables: SlotTables, cache: KVCache, group: Group
) -> Proposer | None:
    """`cache` is the verifying model's, in which a draft head has its layers too."""
    if (speculation := config.scheduler.speculation) is None:
        return None
    if speculation.method == "ngram":
        return NgramProposer(tables, speculation)
    shape, device = config.model.shape, tables.tokens.device
    if speculation.method == "mtp":
        head = HeadProposer(drafter.model, tables, cache, drafter.target_parts, shape.vocab_size)
        head.allocate(config.scheduler, shape.hidden_size, getattr(torch, shape.dtype))
        return head
    cache = KVCache(drafter.needs.cache, cache.num_blocks, group, device, for_drafts=True)
    return DraftModelProposer(drafter.model, tables, cache, drafter.target_parts, shape.vocab_size)
