"""The gateway's Prometheus metrics. No label holds anything that a client wrote."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from disagg.errors import ContractError, DisaggError
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb

STAGES = ("queue", "prefill", "transfer", "commit")
_SECONDS = [scale * 10.0**power for power in range(-4, 3) for scale in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._finished = self._counter("generations", "Choices generated to their end")
        self._errors = self._counter("errors", "Requests that ended in an error, by HTTP status", "status")
        self._handoffs = self._counter("handoffs", "Committed handoffs, by the path they took", "transport")
        self._bytes = self._counter("handoff_bytes", "Bytes of committed handoffs", "kind")
        self._messages = self._counter("handoff_messages", "Messages of committed handoffs")
        self._refusals = self._counter("refusals", "Handoffs refused for breaking the block contract", "violation")
        self._fallbacks = self._counter("fallbacks", "Prompts that decode computed because no handoff could be had")
        self._retries = self._counter("retries", "Times a request went on with another worker", "role")
        self._preemptions = self._counter("preemptions", "Times a request lost its blocks to an older one")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in a worker's prefix cache", "role")
        self._store_tokens = self._counter("store_tokens", "Prompt tokens loaded from the prefix store")
        self._store_misses = self._counter("store_misses", "Prompts for which the prefix store failed", "cause")
        self._drafts = self._counter("draft_tokens", "Draft tokens verified", "outcome")
        self._stages = self._histogram(
            "handoff_stage_seconds", "Time that committed handoffs spent in a stage", "stage"
        )
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token"
        )
        self._next_token = self._histogram("inter_token_latency_seconds", "From one token of a choice to the next")
        self._ready = self._gauge("worker_ready", "Whether a worker is being routed to", "worker")
        self._index = self._gauge("index_status", "How far routing trusts a worker's KV events", "worker", "status")
        self._blocks = self._gauge("blocks", "A worker's blocks. Pinned ones are held for a handoff", "worker", "state")
        self._links = self._gauge("transport_in_use", "The paths that a worker's links take", "worker", "transport")
        self._store_up = self._gauge("store_up", "Whether a worker reaches the prefix store", "worker")
        self._store_writable = self._gauge("store_writable", "Whether a worker can save to the prefix store", "worker")

    def timer(self) -> "Timer":
        return Timer(self)

    def count_token(self, report: pb.Report, seconds: float, *, first: bool) -> None:
        """The handoff is counted with the first token, so that it shows while the answer is still being written."""
        (self._first_token if first else self._next_token).observe(seconds)
        if not first:
            return
        self._fallbacks.inc(report.HasField("fallback"))
        self._cached.labels("prefill").inc(report.prefill_cached_tokens)
        self._store_tokens.inc(report.store_tokens)
        if report.store_miss:
            self._store_misses.labels(report.store_miss).inc()
        self._cached.labels("decode").inc(report.decode_cached_tokens)
        if report.HasField("transport"):
            self._handoffs.labels(report.transport).inc()
            self._bytes.labels("kv").inc(report.kv_bytes)
            self._bytes.labels("state").inc(report.state_bytes)
            self._messages.inc(report.messages)
            for stage in (stage for stage in STAGES if report.HasField(f"{stage}_ms")):
                self._stages.labels(stage).observe(getattr(report, f"{stage}_ms") / 1e3)

    def count_finished(self, report: pb.Report) -> None:
        self._finished.inc()
        self._retries.labels("prefill").inc(report.retries)
        self._retries.labels("decode").inc(report.resumes)
        self._preemptions.inc(report.preemptions)
        self._drafts.labels("accepted").inc(report.accepted_draft_tokens)
        self._drafts.labels("rejected").inc(report.draft_tokens - report.accepted_draft_tokens)

    def count_error(self, status: int, error: DisaggError) -> None:
        self._errors.labels(status).inc()
        if isinstance(error, ContractError):
            self._refusals.labels(error.violation).inc()

    def render(self, status: coordinator_pb2.StatusReply) -> bytes:
        for gauge in (self._ready, self._index, self._blocks, self._links, self._store_up, self._store_writable):
            gauge.clear()
        for worker in status.workers:
            name, load = worker.worker.peer.id, worker.load
            self._ready.labels(name).set(worker.state == "ready")
            if worker.index:
                self._index.labels(name, worker.index).set(1)
            for state in ("total", "in_use", "pinned", "cached") if worker.state != "lost" else ():
                self._blocks.labels(name, state).set(getattr(load, f"blocks_{state}"))
            for transport in load.transports if worker.state != "lost" else ():
                self._links.labels(name, transport).set(1)
            if load.store and worker.state != "lost":
                self._store_up.labels(name).set(load.store["is_up"])
                self._store_writable.labels(name).set(load.store["is_writable"])
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="disagg", registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="disagg", registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, namespace="disagg", registry=self._registry, buckets=_SECONDS)


class Timer:
    """Times the tokens of one request's choices."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._arrived = metrics, time.monotonic()
        self._latest: dict[int, float] = {}

    def count(self, choice: int, report: pb.Report) -> None:
        now = time.monotonic()
        self._metrics.count_token(
            report, now - self._latest.get(choice, self._arrived), first=choice not in self._latest
        )
        self._latest[choice] = now
