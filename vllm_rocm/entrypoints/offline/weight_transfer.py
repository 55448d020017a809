"""vLLM's `inproc` transfer, by which a trainer gives weights to an `LLM` in its own process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class ParamMeta(NamedTuple):
    name: str
    dtype: Any
    shape: tuple[int, ...]


class WeightSource:
    """A trainer's subclass gives its weights whole, and named as in a checkpoint."""

    def iter_full(self) -> Iterator[tuple[str, Any]]:
        raise NotImplementedError(f"{type(self).__name__} must define iter_full")


@dataclass
class InprocTrainerInitInfo:
    rank: int


@dataclass
class LLMWeightSyncClient:
    llm: Any


@dataclass
class InprocTrainerWeightTransferEngine:
    client: LLMWeightSyncClient
    source: WeightSource

    @classmethod
    def trainer_init(
        cls, init_info: InprocTrainerInitInfo, *, client: LLMWeightSyncClient, source: WeightSource
    ) -> "InprocTrainerWeightTransferEngine":
        """The rank does not matter: each one has its own `LLM`."""
        return cls(client, source)

    def send_weights(self) -> None:
        self.client.llm.update_weights({"update_info": {"weights": self.source.iter_full()}})
