"""Brings one rank up: kernels, weights, the KV cache, warm-up and graphs."""

import time
from collections.abc import Collection

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.logger import logger
from vllm_rocm.platforms import dispatch, host_memory
from vllm_rocm.platforms.site import Site
from vllm_rocm.tuning.risks import GRAPHS, MEASURING, WARM_UP, Risks
from vllm_rocm.worker.drafts.neural import DraftModelProposer, HeadProposer
from vllm_rocm.worker.drafts.ngram import NgramProposer
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.loading import ModelOnRank, Wrap
from vllm_rocm.worker.memory import GIB, GpuBudget, count_blocks, most_blocks
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import PrefixFinder
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up


class Worker:
    def __init__(self, config: EngineConfig, group: Group, wrap: Wrap | None = None) -> None:
        """`wrap` may put kernels of its own around the chosen ones. Weights then stay plain."""
        started = time.perf_counter()
        spec, limits = config.device, config.scheduler
        self._gpu = torch.cuda.current_device() if spec.is_gpu else None
        main, draft = ModelOnRank(config), config.draft and ModelOnRank(config.draft)
        models = [main, draft] if draft else [main]
        self.weight_bytes = sum(each.needs.weight_bytes for each in models)
        token_bytes = sum(each.needs.kv_bytes_per_token for each in models)
        budget = None
        if spec.is_gpu:
            neighbours = group.exchange(host := host_memory.identity()).count(host)
            budget = GpuBudget(config, self.weight_bytes, token_bytes, neighbours)

        most = min(group.exchange(most_blocks(config, main.needs)))
        main.load(group, most, wrap)
        if draft:
            draft.load(group, most)
        self.by_site, self.chosen = main.by_site, main.chosen
        longest = min(config.model.max_model_len, most * limits.block_size)
        drafts = limits.speculation.num_speculative_tokens if limits.speculation else 0
        device = torch.device(spec.torch_device)
        tables = SlotTables(limits.max_num_seqs, longest, limits.block_size, device, drafts)
        finder = None
        if dispatch.can_share_prefixes(main.by_site):
            finder = PrefixFinder(tables, main.needs.use, forced=bool(config.env.shared_prefix))

        def runner_with(blocks: int) -> ModelRunner:
            cache, proposer = main.empty_cache(blocks), _proposer(config, models, tables, blocks)
            return ModelRunner(
                main.model,
                main.kernels,
                tables,
                cache,
                main.fill,
                finder,
                group,
                proposer,
                config.model.shape.num_kv_heads,
            )

        def measure() -> int:
            assert budget is not None
            return budget.left_for_cache(lambda: _warm_up(runner_with(0), config, MEASURING, ()))

        # Memory that others freed meanwhile must not take the cache past what was planned for.
        self.num_blocks = min(most, *group.exchange(count_blocks(config, token_bytes, measure)))
        self.runner = runner_with(self.num_blocks)
        if main.has_graphs:
            _capture_graphs(self.runner, config, group, for_drafts=models[-1].has_graphs)
            torch.cuda.empty_cache()  # what the capture stream cached is of no use to the others
        if spec.is_gpu:
            sites = [site for each in models for site in each.by_site]
            _warm_up(self.runner, config, WARM_UP, sites)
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
        del self.runner
        if self._gpu is not None:
            torch.cuda.empty_cache()


def _warm_up(runner: ModelRunner, config: EngineConfig, risk: str, sites: Collection[Site]) -> None:
    with Risks(config).retrying(risk):
        warm_up(runner, config.scheduler, sites)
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
    config: EngineConfig, models: list[ModelOnRank], tables: SlotTables, blocks: int
) -> Proposer | None:
    if (speculation := config.scheduler.speculation) is None:
        return None
    if speculation.method == "ngram":
        return NgramProposer(tables, speculation)
    own, is_head = models[-1], speculation.method == "mtp"
    # KV from another server fills only the model's cache, and this one must hold no NaN there.
    cache = own.empty_cache(blocks, 1 if is_head else None)
    cache.view(torch.uint8).zero_()
    arguments = (own.model, own.kernels, tables, cache, own.fill, config.model.shape.vocab_size)
    if not is_head:
        return DraftModelProposer(*arguments)
    head = HeadProposer(*arguments)
    head.allocate(config.scheduler, own.shape.hidden_size, getattr(torch, own.shape.dtype))
    return head
