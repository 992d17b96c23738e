"""A channel between one source rank and one destination rank, with what their greeting settled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from disagg.contract.manifest import Manifest
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Slice
from disagg.errors import ContractError, PeerLostError, Violation
from disagg.net import wire
from disagg.transfer import processes
from disagg.transfer.memory import Memory
from disagg.transfer.regions import RegionBuilder
from disagg.transport.channel import Channel, CudaEvent, Framing, Listener, Region
from disagg.transport.fabric import path_of
from disagg.v1 import transfer_pb2 as pb

_NO_MEMORY = Region(np.empty((0, 4), np.uint64), np.empty((0, 4), np.uint64))


@dataclass(frozen=True)
class Stream:
    link: "Link"
    id: int


class StreamOwner(Protocol):
    """The handoff that a stream belongs to. It is called with the agent's lock held."""

    def _on_read(self, stream: Stream, size: int, checksum: int) -> None: ...
    def _on_finished(self, stream: Stream, size: int, checksum: int, note: bytes) -> None: ...
    def _on_lost(self, stream: Stream, error: PeerLostError) -> None: ...


class Link(Listener):
    """`accept`, given on the source only, finds the owner of each stream that the destination opens.

    `pool` is whatever keeps `memory` allocated. It is held until the channel is fenced.
    """

    def __init__(
        self,
        memory: Memory,
        channel: Channel,
        greetings: tuple[pb.Hello, pb.Hello],
        lock: threading.RLock,
        accept: Callable[[Stream, bytes], StreamOwner | None] | None,
        pool: object = None,
    ) -> None:
        ours, theirs = greetings
        source, destination = (ours, theirs) if accept else (theirs, ours)
        _check_greeting(theirs)
        self.route = Route(wire.decode_layout(source.layout), wire.decode_layout(destination.layout))
        size = min(source.message_size, destination.message_size) if source.staged else destination.message_size
        self._between_gpus = ours.on_gpu and theirs.on_gpu
        self.framing = Framing(size, destination.in_flight, ours.checksum or theirs.checksum)
        self.channel, self.peer_rank = channel, theirs.rank
        self.path: Future[str] = Future()  # known once the peer has answered over UCX
        self.error: PeerLostError | None = None  # set once the channel is fenced
        self._rank, self._lock, self._accept = ours.rank, lock, accept
        self._owners: dict[int, StreamOwner] = {}
        self._pool = pool
        self._peer_pid = None
        if theirs.pid > 0 and theirs.pid_namespace == ours.pid_namespace:
            self._peer_pid = theirs.pid
        self._peer_has_ended = False

        # A destination greets source rank 0 to learn its layout, even if that rank has nothing to send it.
        ranks = source.rank, destination.rank
        lanes = (lane for lane in self.route.lanes if (lane.source_rank, lane.destination_rank) == ranks)
        self.lane = next(lanes, Lane(*ranks, ()))
        orders = {(order.group, order.tensor): order.axes for order in destination.orders}
        self._regions = RegionBuilder(memory, self.route, self.lane, orders)

        ping = max(0.001, min(ours.stall_timeout, theirs.stall_timeout, 4.0) / 4)
        channel.connect(theirs.ucx_address, destination.link, self, ping, ours.stall_timeout)

    def close_if_peer_has_ended(self) -> None:
        """Shared memory has no connection to break, so a dead peer would otherwise be waited for as a silent one."""
        if self._peer_pid is not None and processes.has_ended(self._peer_pid):
            self._peer_has_ended = True
            self.channel.close(force=True)

    def writers(self, sources: int) -> list[int]:
        """Which of a source's ranks, of which the caller knows `sources`, send to this destination rank."""
        if sources != (ranks := self.route.source.ranks):
            raise ContractError(Violation.GEOMETRY_MISMATCH, "the number of sources", sources, ranks)
        return [lane.source_rank for lane in self.route.lanes if lane.destination_rank == self._rank]

    def receive(
        self, owner: StreamOwner, manifest: Manifest, kv_slice: Slice, note: pb.Open, cuda_event: CudaEvent | None
    ) -> Stream:
        if self.error:
            raise self.error
        stream = self.channel.receive(
            self._regions.region(manifest, kv_slice), self.framing, note.SerializeToString(), cuda_event
        )
        self._owners[stream] = owner
        return Stream(self, stream)

    def notify(self, note: pb.Open) -> None:
        """Tell the source something of a handoff that is not being asked for."""
        self.channel.receive(_NO_MEMORY, self.framing, note.SerializeToString())

    def send(
        self, stream: Stream, manifest: Manifest, kv_slice: Slice, ready: int, cuda_event: CudaEvent | None
    ) -> None:
        self.channel.send(stream.id, self._regions.region(manifest, kv_slice), self.framing, ready, cuda_event)

    def end(self, stream: Stream, note: pb.End) -> None:
        self.channel.end(stream.id, note.SerializeToString())

    def on_connected(self, lanes: list[str]) -> None:
        self.path.set_result(path_of(lanes, self._between_gpus))

    def on_opened(self, stream: int, note: bytes) -> None:
        if self._accept is None:
            raise PeerLostError("a source opened a stream, which only a destination may do")
        with self._lock:
            if owner := self._accept(Stream(self, stream), note):
                self._owners[stream] = owner

    def on_read(self, stream: int, size: int, checksum: int) -> None:
        with self._lock:
            self._owners[stream]._on_read(Stream(self, stream), size, checksum)

    def on_finished(self, stream: int, size: int, checksum: int, note: bytes) -> None:
        with self._lock:
            if owner := self._owners.pop(stream, None):
                owner._on_finished(Stream(self, stream), size, checksum, note)

    def on_closed(self, reason: str) -> None:
        if self._peer_has_ended:
            reason = "its process has ended"
        self._pool = None
        with self._lock:
            self.error = PeerLostError(f"the {'destination' if self._accept else 'source'} was lost: {reason}")
            while self._owners:
                stream, owner = self._owners.popitem()
                owner._on_lost(Stream(self, stream), self.error)
        if not self.path.done():
            self.path.set_exception(self.error)


def _check_greeting(hello: pb.Hello) -> None:
    ranks = hello.layout.tensor_parallel * max(1, len(hello.layout.stages))
    for field, found, is_sound, wanted in (
        ("rank", hello.rank, 0 <= hello.rank < max(1, ranks), f"one of its {ranks}"),
        (
            "message_size",
            hello.message_size,
            hello.message_size in range(2**10, 2**30 + 1, 8),
            "whole words up to 1GiB",
        ),
        ("in_flight", hello.in_flight, 1 <= hello.in_flight <= 64, "from 1 to 64"),
        ("stall_timeout", hello.stall_timeout, hello.stall_timeout > 0, "above zero"),
    ):
        if not is_sound:
            raise ContractError(Violation.GEOMETRY_MISMATCH, f"the peer's {field}", found, wanted)
