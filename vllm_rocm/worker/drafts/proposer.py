"""What every source of drafts offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from vllm_rocm.config import SchedulerConfig
from vllm_rocm.worker.graphs import StepGraphs
from vllm_rocm.worker.step_layout import Ints, Rows


class Proposer(ABC):
    """It only queues device work. A bad draft costs time, and never changes a token."""

    graphs: StepGraphs[Tensor] | None = None

    @abstractmethod
    def propose(self, slots: Ints, max_lens: Ints) -> Tensor:
        """int32 [slots, drafts], to follow each slot's last token. A row may be all NO_DRAFT."""

    def observe(self, rows: Rows, hidden: Tensor, accepted: Tensor | None) -> None:  # noqa: B027
        """Sees every step, once its tokens are in the table and before the slots move on."""

    def capture_graphs(self, limits: SchedulerConfig) -> bool:
        """Returns whether their replays are right."""
        return True
