"""The standalone indexer's Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg.index.registry import EngineRegistry

_QUERY_BUCKETS = [scale * 10.0**power for power in range(-5, 0) for scale in (1, 2.5, 5)]  # seconds
_MODEL_LABELS = ("model", "routing_group")


class IndexerMetrics(Collector):
    def __init__(self, engines: EngineRegistry) -> None:
        self._engines = engines
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.query_seconds = Histogram(
            "disagg_index_query_seconds", "Scoring a prompt", registry=self._registry, buckets=_QUERY_BUCKETS
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        blocks = GaugeMetricFamily("disagg_index_blocks", "Main blocks held, over all ranks", labels=_MODEL_LABELS)
        ranks = GaugeMetricFamily("disagg_index_ranks", "Ranks followed", labels=[*_MODEL_LABELS, "status"])
        events = CounterMetricFamily(
            "disagg_index_events",
            "Batches applied, and whatever went wrong",
            labels=[*_MODEL_LABELS, "instance", "rank", "kind"],
        )
        for key, model in self._engines.models.items():
            blocks.add_metric(key, sum(len(rank_blocks) for rank_blocks in model.index.ranks.values()))
            statuses = Counter(subscription.status for subscription in model.subscriptions.values())
            for status, count in statuses.items():
                ranks.add_metric([*key, status], count)
            for (instance, rank), subscription in model.subscriptions.items():
                for kind, count in subscription.counts.items():
                    events.add_metric([*key, str(instance), str(rank), kind], count)
        yield blocks
        yield ranks
        yield events
