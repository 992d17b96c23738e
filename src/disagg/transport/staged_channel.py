"""A channel whose streams go through the staging ring. transport/staging.py has the theory."""

import functools
from collections.abc import Callable

from disagg.transport.channel import Channel, Context, CudaEvent, Framing, Listener, Region, Staging
from disagg.transport.event_loop import EventLoop
from disagg.transport.staging import Job, Stager


class StagedChannel(Channel):
    """A `cuda_event` says what of the engine's queued work must be done before the pool is touched."""

    def __init__(self, context: Context, gpu: int, stager: Stager) -> None:
        super().__init__(context, gpu, Staging.DEVICE if stager.kernels.on_device else Staging.HOST)
        self._stager = stager

    def connect(self, address: bytes, link: int, listener: Listener, ping: float, stall_timeout: float) -> None:
        super().connect(address, link, _Relay(self, self._stager, listener, self._events), ping, stall_timeout)

    def receive(self, region: Region, framing: Framing, note: bytes, cuda_event: CudaEvent | None = None) -> int:
        stream = next(self._stream_ids)
        self._begin(stream, False, region, framing, cuda_event)
        self._open(stream, region, framing, note)
        return stream

    def send(self, stream: int, region: Region, framing: Framing, cuda_event: CudaEvent | None = None) -> None:
        self._begin(stream, True, region, framing, cuda_event)
        super().send(stream, region, framing)

    def _begin(
        self, stream: int, sending: bool, region: Region, framing: Framing, cuda_event: CudaEvent | None
    ) -> None:
        if not self.is_closed:  # or the job would come after the fence that drops them all
            job = Job(self, stream, self._stager.rings[sending], sending, region, framing, cuda_event)
            self._stager.between_rounds(lambda: self._stager.jobs.setdefault((self, stream), job))


class _Relay(Listener):
    """Takes a channel's events through the stager's thread, so that each is heard once the kernels have caught up."""

    def __init__(self, channel: StagedChannel, stager: Stager, listener: Listener, events: EventLoop) -> None:
        self._channel = channel
        self._stager = stager
        self._listener = listener
        self._events = events

    def on_connected(self, lanes: list[str]) -> None:
        self._later(self._tell, self._listener.on_connected, lanes)

    def on_opened(self, stream: int, note: bytes) -> None:
        self._later(self._tell, self._listener.on_opened, stream, note)

    def on_told(self, stream: int, note: bytes) -> None:
        self._later(self._tell, self._listener.on_told, stream, note)

    def on_progress(self, stream: int, allowed: int, moved: int) -> None:
        self._later(self._progress, stream, allowed, moved)

    def on_read(self, stream: int, size: int, checksum: int) -> None:
        self._later(self._read, stream, size)

    def on_finished(self, stream: int, size: int, checksum: int, note: bytes) -> None:
        self._later(self._finished, stream, size, note)

    def on_closed(self, reason: str) -> None:
        self._later(self._fenced, reason)

    def _later(self, action: Callable[..., object], *arguments: object) -> None:
        self._stager.between_rounds(functools.partial(self._channel.guarded, action, *arguments))

    def _tell(self, event: Callable[..., object], *arguments: object) -> None:
        self._events.call_soon(self._channel.guarded, event, *arguments)

    def _progress(self, stream: int, allowed: int, moved: int) -> None:
        job = self._stager.jobs[self._channel, stream]
        job.allowed = allowed
        job.moved = moved

    def _read(self, stream: int, size: int) -> None:
        job = self._stager.jobs[self._channel, stream]
        if not job.broken:
            self._tell(self._listener.on_read, stream, size, job.checksum)

    def _finished(self, stream: int, size: int, note: bytes) -> None:
        checksum = 0
        job = self._stager.jobs.get((self._channel, stream))
        if job:
            job.allowed = 0
            job.moved = size
            self._stager.round()
            self._drop(job, fenced=True)
            checksum = job.checksum
            if job.broken:
                size = 0
        self._tell(self._listener.on_finished, stream, size, checksum, note)
        # A send that is begun before the listener has heard of this will hear nothing more.
        self._tell(self._later, self._stager.jobs.pop, (self._channel, stream), None)

    def _fenced(self, reason: str) -> None:
        for job in [job for job in self._stager.jobs.values() if job.channel is self._channel]:
            self._drop(job, fenced=False)
        self._tell(self._listener.on_closed, reason)

    def _drop(self, job: Job, *, fenced: bool) -> None:
        del self._stager.jobs[self._channel, job.stream]
        for buffer in filter(None, (buffer for _, _, buffer in job.held)):
            job.ring.give_back(buffer, fenced=fenced)
