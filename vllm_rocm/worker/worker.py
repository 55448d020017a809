"""One rank, and its start."""

import time
import weakref
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vllm_rocm.config import EngineConfig
from vllm_rocm.distributed.group import Group
from vllm_rocm.loading.survey import cache_layout
from vllm_rocm.logger import logger
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.dispatch import Choices, Wrap
from vllm_rocm.platforms import host_memory
from vllm_rocm.tuning.risks import GRAPHS, MEASURING, WARM_UP, Risks
from vllm_rocm.worker.drafts.neural import DraftModelProposer, HeadProposer
from vllm_rocm.worker.drafts.ngram import NgramProposer
from vllm_rocm.worker.drafts.proposer import Proposer
from vllm_rocm.worker.handle import handle_class
from vllm_rocm.worker.images import Images, kept_tokens
from vllm_rocm.worker.kv_cache import KVCache
from vllm_rocm.worker.memory import GIB, GpuBudget, count_pages, most_pages
from vllm_rocm.worker.model_runner import ModelRunner
from vllm_rocm.worker.prefix_finder import finder_for
from vllm_rocm.worker.profiler import Profiler
from vllm_rocm.worker.rank_model import RankModel
from vllm_rocm.worker.reloadable import Reloadable
from vllm_rocm.worker.slot_tables import SlotTables
from vllm_rocm.worker.warm_up import warm_up, warm_up_images


class Worker(Reloadable):
    def __init__(self, config: EngineConfig, group: Group, wrap: Wrap | None = None) -> None:
        """`wrap` may put kernels of its own around the chosen ones. Weights then stay unpacked."""
        started = time.perf_counter()
        spec, handle = config.device, handle_class(config.args.worker_extension_cls)
        self.profiler = Profiler(spec, config.env.profiler_dir)
        main, draft = RankModel(config), config.draft and RankModel(config.draft)
        models = [main, draft] if draft else [main]
        self.weight_bytes = sum(each.needs.weight_bytes for each in models)
        layout = cache_layout(config, main.needs, draft.needs if draft else None)
        budget = None
        if spec.is_gpu:
            neighbours = group.exchange(host := host_memory.identity()).count(host)
            budget = GpuBudget(config, self.weight_bytes, layout, neighbours)

        max_pages = min(group.exchange(most_pages(config, main.needs.weight_bytes, layout)))
        main.load(group, layout, max_pages, wrap)
        if draft:
            draft.load(group, layout, max_pages)
        super().__init__(config, group, models)
        self.choices, self._layout = main.choices, layout
        self._longest = min(config.model.max_model_len, layout.pool_of(max_pages).longest)
        runner_with = self._runner_maker()
        operations = [operation for each in models for operation in each.needs.operations]

        def measure() -> int:
            assert budget is not None
            return budget.left_for_cache(
                lambda: _warm_up(runner_with(0), config, MEASURING, operations, ())
            )

        # Memory that others freed meanwhile must not take the cache past what was planned for.
        pages = min(max_pages, *group.exchange(count_pages(config, layout, measure)))
        self.pool, self.runner = layout.pool_of(pages), runner_with(pages)
        self._has_graphs = main.has_graphs
        self._capture_graphs()
        if spec.is_gpu:
            _warm_up(self.runner, config, WARM_UP, operations, [each.choices for each in models])
        logger.info(
            "Ready in %.1f s: weights %.2f GiB, KV cache %.2f GiB for %d tokens%s",
            time.perf_counter() - started,
            self.weight_bytes / GIB,
            pages * layout.page_bytes / GIB,
            layout.tokens_in(pages),
            f" or {pages // layout.state_pages} recurrent states" if layout.state_pages else "",
        )
        fitted = config.fitted_to(self.pool.longest)
        self.handle = handle(weakref.proxy(self), fitted, group.rank, self._device)

    def _runner_maker(self) -> Callable[[int], ModelRunner]:
        """From a number of pages to a runner. Sleep frees all that is made here."""
        config, group, layout, models = self._config, self._group, self._layout, self._models
        main, limits = models[0], config.scheduler
        drafts = limits.speculation.num_speculative_tokens if limits.speculation else 0
        device = torch.device(config.device.torch_device)
        columns = layout.num_tables, layout.state_pages
        tables = SlotTables(
            limits.max_num_seqs, self._longest, limits.block_size, device, drafts, *columns
        )
        finder = finder_for(main.choices, tables, forced=bool(config.env.shared_prefix))
        tower = main.model.tower
        images = Images(tower, kept_tokens(config), device) if tower else None

        def runner_with(pages: int) -> ModelRunner:
            cache = KVCache(layout, pages, group, device)
            layers = cache.layers[: len(main.needs.caches)]
            proposer = _proposer(config, models[-1], tables, cache)
            return ModelRunner(
                main.model,
                tables,
                cache,
                layers,
                main.target_parts,
                finder,
                group,
                proposer,
                images,
                logprobs_mode=config.args.logprobs_mode,
            )

        return runner_with

    def _make_runner(self) -> None:
        self.runner = self._runner_maker()(self.pool.num_pages)

    def _capture_graphs(self) -> None:
        """If the runner is due to have them. It must not have served yet."""
        if self._has_graphs and self.runner.graphs is None:
            capture = partial(
                self.runner.capture_graphs,
                self._config.scheduler,
                self.choices.tokens_in_prompt_graphs(),
                for_drafts=self._models[-1].has_graphs,
            )
            _capture_graphs(self.runner, capture, self._config, self._group)
            self._has_graphs = self.runner.graphs is not None
            torch.cuda.empty_cache()  # what the capture stream cached is of no use to the others

    def close(self) -> None:
        """Give the memory back to the driver, not only to torch's allocator."""
        self._wait_for_device()
        vars(self).clear()
        torch.cuda.empty_cache()

    # What `Executor.call` calls, between steps.

    def run_for_user(self, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if callable(method):
            return method(self.handle, *args, **kwargs)
        if not callable(found := getattr(self.handle, method, None)):
            raise ValueError(f"Workers have no method {method!r}. worker_extension_cls adds some.")
        return found(*args, **kwargs)

    def start_profile(self) -> None:
        self.profiler.start()

    def stop_profile(self) -> Path:
        return self.profiler.stop()


def _warm_up(
    runner: ModelRunner,
    config: EngineConfig,
    risk: str,
    operations: Collection[Operation],
    choices: Collection[Choices],
) -> None:
    with Risks(config).retrying(risk):
        warm_up(runner, config.scheduler, operations, choices)
        warm_up_images(runner, config.scheduler, largest=risk == MEASURING)
        torch.cuda.synchronize()


def _capture_graphs(
    runner: ModelRunner, capture: Callable[[], bool], config: EngineConfig, group: Group
) -> None:
    """All ranks keep their graphs, or none does: a graph and an eager step pad differently."""
    risks = Risks(config)
    trouble = group.first_of(risks.crashes().get(GRAPHS))
    if trouble is None:
        with risks.taking(GRAPHS):
            right = capture()
        differs = f"A replay on rank {group.rank} differs from the same step run eagerly."
        trouble = group.first_of(None if right else differs)
    if trouble is None:
        return
    if config.env.strict_kernels:
        raise RuntimeError(f"Graphs are unusable. {trouble}")
    runner.drop_graphs()
    if group.rank == 0:
        logger.warning("Graphs are off, so decoding and short prompts are slower. %s", trouble)


def _proposer(
    config: EngineConfig, drafter: RankModel, tables: SlotTables, cache: KVCache
) -> Proposer | None:
    if (speculation := config.scheduler.speculation) is None:
        return None
    if speculation.method == "ngram":
        return NgramProposer(tables, speculation)
    shape, layers = config.model.shape, cache.layers[-len(drafter.needs.caches) :]
    arguments = drafter.model, tables, cache, layers, drafter.target_parts, shape.vocab_size
    if speculation.method != "mtp":
        return DraftModelProposer(*arguments)
    head = HeadProposer(*arguments)
    head.allocate(config.scheduler, drafter.model.hidden_width, getattr(torch, shape.dtype))
    return head
