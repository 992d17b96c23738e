"""The destination's side of a handoff."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from disagg.contract.layout import Layout
from disagg.contract.manifest import Manifest
from disagg.contract.slices import Slice, Ticket
from disagg.contract.states import Event, State
from disagg.contract.validation import Seal, Side, check_landed, check_seal, check_sides
from disagg.errors import ContractError, HandoffError, Violation
from disagg.net import wire
from disagg.transfer.handoff import Handoff, Receipt
from disagg.transfer.link import Link, Stream
from disagg.transfer.memory import Memory
from disagg.transport.channel import CudaEvent
from disagg.v1 import transfer_pb2 as pb


class ClaimedBlocks:
    """The blocks that live receives may write, so that no two are given the same."""

    def __init__(self, layout: Layout) -> None:
        self._taken: dict[str, set[int]] = {group.name: set() for group in layout.groups}

    def take(self, ids: dict[str, list[int]]) -> None:
        for group, blocks in ids.items():
            for block in self._taken[group].intersection(blocks):
                raise ContractError(
                    Violation.DUPLICATE_BLOCK, f"the count of handoffs into {group} block {block}", 2, 1
                )
        for group, blocks in ids.items():
            self._taken[group].update(blocks)

    def release(self, ids: dict[str, list[int]]) -> None:
        for group, blocks in ids.items():
            self._taken[group].difference_update(blocks)


class Receive(Handoff):
    """Made by `Agent.receive`. Success is this rank's commit: until then its blocks must not be read."""

    _manifest: Manifest  # once the source's layout is known

    def __init__(
        self,
        ticket: Ticket,
        kv_slice: Slice,
        memory: Memory,
        lock: threading.RLock,
        clock: Callable[[], float],
        cuda_event: CudaEvent | None,
    ) -> None:
        super().__init__(ticket, lock)
        self._kv_slice, self._memory, self._clock = kv_slice, memory, clock
        self._started_at, self._cuda_event = clock(), cuda_event
        self._landed: dict[Stream, tuple[pb.Seal, int, int]] = {}  # with the size and checksum of what came

    def _start(self, claims: ClaimedBlocks, sources: Sequence[str], dial: Callable[[str], Future[Link]]) -> None:
        with self._failing():
            check_sides(self.ticket.cut, side := Side("destination", self._memory.layout, self._kv_slice))
            self._memory.check_destination(self._kv_slice)
            claims.take(side.ids)
            self.add_done_callback(lambda _: claims.release(side.ids))

        def dial_writers(first: list[Link]) -> None:
            ranks = first[0].writers(len(sources))
            self._when_linked([dial(sources[rank]) for rank in ranks], lambda links: self._post(first[0], ranks, links))

        # Even a receive that has failed goes on to reach its sources, which can then free their blocks at once.
        self._when_linked([dial(sources[0])], dial_writers)

    def _when_linked(self, futures: list[Future[Link]], then: Callable[[list[Link]], None]) -> None:
        if pending := next((future for future in futures if not future.done()), None):
            pending.add_done_callback(lambda _: self._when_linked(futures, then))
            return
        with self._lock, self._failing():
            then([future.result() for future in futures])

    def _post(self, first: Link, ranks: list[int], links: list[Link]) -> None:
        ticket = wire.encode_ticket(self.ticket)
        if self._error:
            for link in links:
                link.notify(pb.Open(ticket=ticket, failure=wire.encode_failure(self._error)))
            return
        for rank, link in zip(ranks, links, strict=True):
            if link.peer_rank != rank or link.route.source != first.route.source:
                found = f"rank {link.peer_rank}" + (" of another layout" if link.peer_rank == rank else "")
                raise ContractError(Violation.GEOMETRY_MISMATCH, f"source {rank}", found, f"rank {rank} of one worker")
        self._manifest, kv_slice = Manifest(first.route, self._kv_slice), wire.encode_slice(self._kv_slice)
        self._move(Event.POST)
        for link in links:
            request = pb.Open(ticket=ticket, slice=kv_slice, manifest=self._manifest.digest(link.lane))
            self._streams.add(link.receive(self, self._manifest, self._kv_slice, request, self._cuda_event))

    def _on_finished(self, stream: Stream, size: int, checksum: int, note: bytes) -> None:
        self._streams.discard(stream)
        if self._state is State.RECEIVING:
            with self._failing():
                end = wire.parse_note(pb.End, note)
                if end.HasField("failure"):
                    raise wire.decode_failure(end.failure)
                check_landed(stream.link.peer_rank, size, self._size(stream), sealed=end.HasField("seal"))
                self._landed[stream] = end.seal, size, checksum
                if not self._streams:
                    self._commit()
        self._abort_if_fenced()

    def _size(self, stream: Stream) -> int:
        return sum(self._manifest.group_bytes(stream.link.lane))

    def _commit(self) -> None:
        self._move(Event.LAND)
        for stream, (seal, size, checksum) in self._landed.items():
            if (sealed := wire.decode_ticket(seal.ticket)) != self.ticket:
                raise ContractError(Violation.STALE_TICKET, "the sealed ticket", sealed, self.ticket)
            check_seal(
                Seal(seal.content, seal.seed_position, seal.manifest, seal.size, seal.checksum),
                Seal(self._kv_slice.content, self.ticket.cut, self._manifest.digest(stream.link.lane), size, checksum),
            )
        waited = max(seal.waited for seal, _, _ in self._landed.values())
        links, elapsed = [stream.link for stream in self._landed], self._clock() - self._started_at - waited
        receipt = Receipt._of(self._manifest, links, waited, elapsed)
        self._move(Event.COMMIT)
        self._result.set_result(receipt)

    def _let_go(self) -> None:
        self._landed.clear()
        self._cuda_event = None

    def _stop(self, stream: Stream, error: HandoffError) -> None:
        stream.link.channel.cancel(stream.id)
