"""Moves streams through a bounded ring of contiguous buffers, for memory that UCX cannot scatter into: a GPU's.

Theory of operation. A staged stream has the same messages as any other, so either end may be staged without the other.
One thread works in rounds: it queues a gather or a scatter for every message that can go, waits for those kernels
alone, and then posts the messages or frees their buffers. Every event passes through that thread between two rounds, so
once a listener hears that a stream has finished, no kernel can touch its blocks.

Buffers are taken last, and so cannot deadlock. A receiver takes one only for a message that the sender has ready, a
sender only for a message that the receiver has posted, and each direction has half of the ring.

A message that lies within one run is sent from the pool itself. A receiver always stages, so that no NIC or peer ever
writes its pool.
"""

import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from disagg.transport.channel import Channel, CudaEvent, Framing, Region
from disagg.transport.kernels import Kernels, Locator

log = logging.getLogger(__name__)
QUARANTINE_SECONDS = 60.0
_POLL_SECONDS = 250e-6  # while an engine's queued work holds a message up
Buffer = tuple[int, object]  # its address and its owner


class Ring:
    """Buffers are allocated as they are first needed."""

    def __init__(self, kernels: Kernels, count: int, size: int) -> None:
        self._kernels, self._size, self.available = kernels, size, count
        self._free: list[Buffer] = []
        self.quarantined: deque[tuple[float, Buffer]] = deque()

    def take(self) -> Buffer:
        while self.quarantined and time.monotonic() > self.quarantined[0][0]:
            self.quarantined.popleft()
        buffer = self._free.pop() if self._free else self._kernels.allocate(self._size)
        self.available -= 1
        return buffer

    def give_back(self, buffer: Buffer, *, fenced: bool = True) -> None:
        """Closing a link by force is not known to stop a NIC or a copy engine, so its buffers are replaced."""
        self.available += 1
        if fenced:
            self._free.append(buffer)
        else:
            self.quarantined.append((time.monotonic() + QUARANTINE_SECONDS, buffer))

    def free_idle_buffers(self) -> None:
        self._free.clear()


@dataclass(eq=False)
class Job:
    """Its counts are bytes of the stream."""

    channel: Channel
    stream: int
    ring: Ring
    sending: bool
    region: Region
    framing: Framing
    cuda_event: CudaEvent | None  # the engine's work that it waits for, until that is done
    allowed: int = 0
    posted: int = 0
    moved: int = 0
    checksum: int = 0
    broken: bool = False
    held: deque[tuple[int, int, Buffer | None]] = field(default_factory=deque)  # each message's start and length
    prepared: Any = None

    def __post_init__(self) -> None:
        self.locator = Locator(self.region)


class Stager:
    """One for each agent."""

    def __init__(self, kernels: Kernels, size: int, message_size: int) -> None:
        self.kernels = kernels
        self.rings = {sending: Ring(kernels, size // message_size // 2, message_size) for sending in (True, False)}
        self.jobs: dict[tuple[Channel, int], Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="disagg-staging", daemon=True)
        self._thread.start()

    def between_rounds(self, action: Callable[[], object]) -> None:
        self._inbox.put(action)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        for ring in self.rings.values():
            ring.free_idle_buffers()

    def round(self) -> bool:
        """Whether anything is left that waits only for the engine's queued work."""
        afterwards: list[tuple[Job, Callable[[], object]]] = []
        waiting = False
        for job in (job for job in self.jobs.values() if not job.broken):
            try:
                afterwards += ((job, action) for action in (*self._retire(job), *self._post(job)))
            except Exception:
                self._break(job)
            waiting |= job.cuda_event is not None
        try:
            self.kernels.finish()
            for _, action in afterwards:
                action()
        except Exception:
            for job, _ in afterwards:
                self._break(job)
        if afterwards:
            self.between_rounds(lambda: None)  # they may have freed buffers for the next round
        return waiting

    def _run(self) -> None:
        self.kernels.adopt_thread()
        waiting = False
        while True:
            try:
                if (action := self._inbox.get(timeout=_POLL_SECONDS if waiting else None)) is None:
                    return
                action()
            except queue.Empty:
                pass
            if self._inbox.empty():
                waiting = self.round()

    def _retire(self, job: Job) -> list[Callable[[], object]]:
        actions: list[Callable[[], object]] = []
        while job.held and sum(job.held[0][:2]) <= job.moved:
            start, length, buffer = job.held.popleft()
            if buffer and not job.sending:
                self._copy(job, start, length, buffer[0])
                actions += self._sum(job, start, length, buffer[0])
            if buffer:
                actions.append(functools.partial(job.ring.give_back, buffer))
        return actions

    def _post(self, job: Job) -> list[Callable[[], object]]:
        actions: list[Callable[[], object]] = []
        if job.cuda_event is not None and not job.cuda_event.query():
            return actions
        job.cuda_event = None
        while len(job.held) < job.framing.in_flight and (start := job.posted) < job.locator.size:
            length = min(job.framing.message_size, job.locator.size - start)
            if start + length > job.allowed:
                break
            address, buffer = job.locator.address_if_whole(start, length) if job.sending else None, None
            if address is None or address % 8:  # the checksum reads whole words
                if not job.ring.available:
                    break
                address = (buffer := job.ring.take())[0]
            job.held.append((start, length, buffer))
            job.posted += length
            if job.sending:
                if buffer:
                    self._copy(job, start, length, address)
                actions += self._sum(job, start, length, address)
            actions.append(functools.partial(job.channel.post, job.stream, address))
        return actions

    def _copy(self, job: Job, start: int, length: int, address: int) -> None:
        job.prepared = job.prepared or self.kernels.prepare(job.region)
        self.kernels.copy(job.prepared, start, length, address, gather=job.sending)

    def _sum(self, job: Job, start: int, length: int, address: int) -> list[Callable[[], object]]:
        def add() -> None:
            job.checksum = (job.checksum + result()) % 2**64

        if not job.framing.checksum:
            return []
        result = self.kernels.checksum(address, start, length)
        return [add]

    def _break(self, job: Job) -> None:
        log.exception("closing a channel whose staging failed")
        job.broken = True
        job.channel.close(force=True)
