"""What `get_metrics` returns, under vLLM's names."""

from dataclasses import dataclass


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # cumulative, by upper bound

    @property
    def value(self) -> float:
        """The mean."""
        return self.sum / self.count if self.count else 0.0
