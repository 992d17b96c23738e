"""The source's side of a handoff."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from disagg.contract.manifest import ChunkProgress, Manifest
from disagg.contract.route import Route
from disagg.contract.slices import Slice, Ticket
from disagg.contract.states import Event, State
from disagg.contract.validation import manifest_mismatch, validate
from disagg.errors import ContractError, HandoffCancelledError, HandoffError, Violation
from disagg.net import wire
from disagg.transfer.control import Control
from disagg.transfer.handoff import Handoff, Receipt
from disagg.transfer.link import Stream
from disagg.transport.channel import CudaEvent
from disagg.v1 import transfer_pb2 as pb

Run = Callable[[Callable[[], None]], None]  # does work that may block, some time later


class Pin(Protocol):
    def verify(self) -> None:
        """Raise ContractError unless the blocks have held the slice's tokens ever since they were computed.

        It is called after the last read, on one of the agent's threads, and must not block.
        """


class Send(Handoff):
    """Made by `Agent.send`. Success means that the handoff was sealed; only the destination knows if it committed.

    `requested` is a future. Once a destination has reserved its blocks and asked, it gives the number of tokens that
    this has cached. It gives None if the handoff ends first, and `wait()` then says why.
    """

    # It exists from the first of `Agent.send` and the destination's request. This comes with the former...
    _kv_slice: Slice
    # ...and this when the handoff is approved.
    _manifest: Manifest

    def __init__(
        self, ticket: Ticket, lock: threading.RLock, control: Control | None, clock: Callable[[], float], run: Run
    ) -> None:
        super().__init__(ticket, lock)
        self._control, self._clock, self._run = control, clock, run
        self._waiting_since = self._asked_at = self._computed_at = clock()
        self.requested: Future[int | None] = Future()
        self.requested.set_running_or_notify_cancel()
        self._expected = False
        self._declared = False
        self._pin: Pin | None = None
        self._record_event: Callable[[], CudaEvent | None] = _no_event
        self._cuda_event: CudaEvent | None = None  # the engine's work up to the progress
        self._progress = ChunkProgress(ticket.cut)
        self._requests: dict[Stream, pb.Open] = {}
        self._read: dict[Stream, tuple[int, int]] = {}  # size and checksum

    def advance(self, computed: int, *, last: bool = False) -> None:
        """Let the first `computed` tokens travel. At the cut, recurrent state travels too, and must be the state there.

        Pass `last` with the final chunk, so that stopping short of the cut fails the handoff rather than stalling it.
        """
        with self._lock, self._failing():
            if self.done():
                return
            self._progress.advance(computed, last=last)
            self._computed_at, self._cuda_event = self._clock(), self._record_event()
            if self._state is State.SENDING:
                for stream in self._streams:
                    stream.link.channel.advance(stream.id, self._ready(stream), self._cuda_event)
                self._seal_if_read()

    def renew(self) -> None:
        """Give the destination the whole of `queue_timeout` again, from now, in which to ask."""
        with self._lock:
            self._waiting_since = self._clock()

    def _declare(
        self,
        ticket: Ticket,
        kv_slice: Slice,
        computed: int,
        pin: Pin | None,
        record_event: Callable[[], CudaEvent | None],
    ) -> None:
        self.ticket, self._kv_slice, self._pin, self._declared = ticket, kv_slice, pin, True
        self._progress, self._record_event = ChunkProgress(ticket.cut), record_event
        if self._expected:
            self._waiting_since = self._clock()
        if computed:
            self.advance(computed)
        self._validate_if_matched()

    def _ask(self, stream: Stream, request: pb.Open) -> bool:
        """Take a destination rank's request, unless it comes too late or that rank has asked already."""
        if self._state is not State.WAITING or any(s.link.peer_rank == stream.link.peer_rank for s in self._requests):
            return False
        if not self._requests:
            self._asked_at = self._clock()
        self._requests[stream] = request
        self._streams.add(stream)
        with self._failing():
            if request.HasField("failure"):
                raise wire.decode_failure(request.failure)
            if not self.requested.done():
                self._waiting_since = self._clock()
                self.requested.set_result(request.slice.skip)
            self._validate_if_matched()
        return True

    def _validate_if_matched(self) -> None:
        if self._state is not State.WAITING or not (self._declared and self._requests):
            return
        link = next(iter(self._requests)).link
        askers = {lane.destination_rank for lane in link.route.lanes if lane.source_rank == link.lane.source_rank}
        if askers <= {stream.link.peer_rank for stream in self._requests}:
            self._move(Event.MATCH)
            validation = functools.partial(self._validate, link.route, dict(self._requests), self._control)
            if self._control is None:
                validation()
            else:
                self._run(validation)

    def _validate(self, route: Route, requests: dict[Stream, pb.Open], control: Control | None) -> None:
        """It may run without the lock, while the handoff ends and lets go of its own `_requests` and `_control`."""
        with self._failing():
            request = next(iter(requests.values()))
            wanted = wire.decode_slice(request.slice)
            if control is not None:
                control.validate(self.ticket, (route.source, self._kv_slice), (route.destination, wanted))
            # Whatever `control` says, since the ids are about to become addresses.
            validate(route, self.ticket.cut, self._kv_slice, wanted)
            self._manifest = Manifest(route, wanted)
            for stream, other in requests.items():
                if other.slice != request.slice or stream.link.route.destination != route.destination:
                    field = f"the declaration of destination rank {stream.link.peer_rank}"
                    raise ContractError(Violation.MANIFEST_MISMATCH, field, "its own", "that of the other ranks")
                if (digest := self._manifest.digest(stream.link.lane)) != other.manifest:
                    raise manifest_mismatch(digest, other.manifest)
            with self._lock:
                if self._state is State.VALIDATING:
                    self._move(Event.APPROVE)
                    for stream in self._streams:
                        stream.link.send(stream, self._manifest, self._kv_slice, self._ready(stream), self._cuda_event)

    def _ready(self, stream: Stream) -> int:
        return sum(self._manifest.group_bytes(stream.link.lane, self._progress.computed))

    def _on_read(self, stream: Stream, size: int, checksum: int) -> None:
        self._read[stream] = size, checksum
        with self._failing():
            self._seal_if_read()

    def _seal_if_read(self) -> None:
        if self._state is not State.SENDING or not self._progress.complete or len(self._read) < len(self._requests):
            return
        if self._pin is not None:
            self._pin.verify()
        waited = max(0.0, self._computed_at - self._asked_at)
        for stream, (size, checksum) in self._read.items():
            seal = pb.Seal(
                ticket=wire.encode_ticket(self.ticket),
                content=self._kv_slice.content,
                seed_position=self._kv_slice.seed_position,
                manifest=self._manifest.digest(stream.link.lane),
                size=size,
                checksum=checksum,
                waited=waited,
            )
            stream.link.end(stream, pb.End(seal=seal))
        links, elapsed = [stream.link for stream in self._read], self._clock() - self._asked_at - waited
        receipt = Receipt._of(self._manifest, links, waited, elapsed)
        self._move(Event.SEAL)
        self._result.set_result(receipt)

    def _on_finished(self, stream: Stream, size: int, checksum: int, note: bytes) -> None:
        self._on_lost(stream, HandoffCancelledError(f"the destination cancelled handoff {self.ticket.handoff_id}"))

    def _let_go(self) -> None:
        if not self.requested.done():
            self.requested.set_result(None)
        self._requests.clear()
        self._read.clear()
        self._control = None
        self._pin = None
        self._cuda_event = None
        self._record_event = _no_event

    def _stop(self, stream: Stream, error: HandoffError) -> None:
        stream.link.end(stream, pb.End(failure=wire.encode_failure(error)))


def _no_event() -> None:
    return None
