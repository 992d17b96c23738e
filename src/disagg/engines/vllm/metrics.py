"""The connector's part of a server's /metrics. vLLM carries the statistics from its scheduler to its API server."""

import statistics
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from disagg.engines.vllm.messages import Result
from disagg.errors import ContractError, HandoffCancelledError
from disagg.transfer.handoff import Receipt

_RESULTS = ("completed", "cancelled", "refused", "failed")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class HandoffStats(KVConnectorStats):  # type: ignore[misc]
    """`data` has a list of observations under each name."""

    data: dict[str, list[Any]]

    def add_handoff(self, result: Result) -> None:
        self._add("results", _name_of(result))
        if isinstance(result, Receipt):
            self._add("bytes", result.kv_bytes + result.state_bytes)
            self._add("seconds", result.elapsed)

    def add_fallback(self) -> None:
        self._add("fallbacks", 1)

    def is_empty(self) -> bool:
        return not self.data

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        for name, values in other.data.items():
            self.data[name] = self.data.get(name, []) + values
        return self

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        results = self.data.get("results", [])
        summary: dict[str, int | float] = {f"handoffs {name}": results.count(name) for name in _RESULTS}
        summary["fallbacks"] = sum(self.data.get("fallbacks", []))
        if "seconds" in self.data:
            summary["MiB"] = round(sum(self.data["bytes"]) / 2**20, 3)
            summary["mean transfer ms"] = round(statistics.fmean(self.data["seconds"]) * 1e3, 3)
        return summary

    def _add(self, name: str, value: object) -> None:
        self.data.setdefault(name, []).append(value)


class HandoffMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self, vllm_config: Any, metric_types: Any, labelnames: list[str], engine_labels: dict[int, list[object]]
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, engine_labels)
        self._handoffs = self._counter_cls(
            name="vllm:disagg_handoffs",
            documentation="Handoffs that this server sent or received, by how they ended.",
            labelnames=[*labelnames, "result"],
        )
        self._bytes = self._counter_cls(
            name="vllm:disagg_transferred_bytes",
            documentation="Bytes of KV and state in completed handoffs, over all ranks.",
            labelnames=labelnames,
        )
        self._seconds = self._histogram_cls(
            name="vllm:disagg_transfer_seconds",
            documentation="Time that a completed handoff took, once both sides were ready.",
            buckets=_SECONDS,
            labelnames=labelnames,
        )
        self._fallbacks = self._counter_cls(
            name="vllm:disagg_fallbacks",
            documentation="Prompts that this server computed for want of a handoff.",
            labelnames=labelnames,
        )
        for labels in engine_labels.values():  # so that each shows from the start
            for metric in (self._bytes, self._seconds, self._fallbacks):
                metric.labels(*labels)
            for result in _RESULTS:
                self._handoffs.labels(*labels, result)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for result in transfer_stats_data.get("results", []):
            self._handoffs.labels(*labels, result).inc()
        for seconds in transfer_stats_data.get("seconds", []):
            self._seconds.labels(*labels).observe(seconds)
        self._bytes.labels(*labels).inc(sum(transfer_stats_data.get("bytes", [])))
        self._fallbacks.labels(*labels).inc(sum(transfer_stats_data.get("fallbacks", [])))


def _name_of(result: Result) -> str:
    if isinstance(result, Receipt):
        return "completed"
    if isinstance(result, HandoffCancelledError):
        return "cancelled"
    if isinstance(result, ContractError):
        return "refused"
    return "failed"
