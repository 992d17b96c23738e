"""The gateway's Prometheus counters. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, generate_latest

from disagg.errors import ContractError, DisaggError
from disagg.v1 import worker_pb2 as pb


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._finished = self._counter("generations", "Choices generated to their end")
        self._errors = self._counter("errors", "Requests that ended in an error, by HTTP status", "status")
        self._handoffs = self._counter("handoffs", "Committed handoffs, by the path they took", "transport")
        self._bytes = self._counter("handoff_bytes", "Bytes of committed handoffs", "kind")
        self._refusals = self._counter("refusals", "Handoffs refused for breaking the block contract", "violation")
        self._fallbacks = self._counter("fallbacks", "Prompts that decode computed because no handoff could be had")
        self._preemptions = self._counter("preemptions", "Times a request lost its blocks to an older one")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in a worker's prefix cache", "role")
        self._drafts = self._counter("draft_tokens", "Draft tokens verified", "outcome")

    def count_finished(self, report: pb.Report) -> None:
        self._finished.inc()
        self._fallbacks.inc(report.HasField("fallback"))
        self._preemptions.inc(report.preemptions)
        self._cached.labels("prefill").inc(report.prefill_cached_tokens)
        self._cached.labels("decode").inc(report.decode_cached_tokens)
        self._drafts.labels("accepted").inc(report.accepted_draft_tokens)
        self._drafts.labels("rejected").inc(report.draft_tokens - report.accepted_draft_tokens)
        if report.HasField("transport"):
            self._handoffs.labels(report.transport).inc()
            self._bytes.labels("kv").inc(report.kv_bytes)
            self._bytes.labels("state").inc(report.state_bytes)

    def count_error(self, status: int, error: DisaggError) -> None:
        self._errors.labels(status).inc()
        if isinstance(error, ContractError):
            self._refusals.labels(error.violation).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="disagg", registry=self._registry)
