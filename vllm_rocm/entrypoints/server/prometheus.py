"""The engine's metrics in Prometheus's text format."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from vllm_rocm.metrics import Counter, Gauge, Histogram, Metric

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Snapshot(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Any]:
        families: dict[str, Any] = {}
        for metric in self._metrics:
            kind: Any = CounterMetricFamily if isinstance(metric, Counter) else GaugeMetricFamily
            values: tuple[Any, ...] = ()
            if isinstance(metric, Histogram):
                kind, values = HistogramMetricFamily, (list(metric.buckets.items()), metric.sum)
            elif isinstance(metric, Counter | Gauge):
                values = (metric.value,)
            meaning = metric.name.removeprefix("vllm:").replace("_", " ")
            family = families.setdefault(
                metric.name, kind(metric.name, meaning, labels=metric.labels)
            )
            family.add_metric(list(metric.labels.values()), *values)
        yield from families.values()


class _Pages(Collector):
    def __init__(self, pages: Sequence[str]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Any]:
        families: dict[str, Any] = {}
        for index, page in enumerate(self._pages):
            for family in text_string_to_metric_families(page):
                for sample in family.samples:
                    sample.labels["engine"] = str(index)
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()


def joined(pages: Sequence[str]) -> bytes:
    """The replicas' expositions as one. vLLM's label `engine` tells them apart."""
    return generate_latest(_Pages(pages))


def exposition(metrics: list[Metric]) -> bytes:
    return generate_latest(_Snapshot(metrics))
