"""What one handoff moves over one link, as the source and as the destination keep track of it."""

import math
from collections.abc import Collection

from disagg.contract.manifest import ChunkProgress, Manifest
from disagg.contract.slices import Slice, Ticket
from disagg.contract.validation import Seal, check_landed, check_seal, manifest_mismatch
from disagg.errors import ContractError, Violation
from disagg.net import wire
from disagg.transfer.link import Link, Stream, StreamOwner
from disagg.transfer.result import Receipt
from disagg.transport.channel import CudaEvent
from disagg.v1 import transfer_pb2 as pb


class OutgoingLane:
    manifest: Manifest  # once its request has been checked

    def __init__(self, stream: Stream, request: pb.Open) -> None:
        self.link = stream.link
        self.request = request
        self.is_read = False
        self._stream = stream
        self._is_started = False
        self._size = 0
        self._checksum = 0

    def check_request(self, first: "OutgoingLane", manifest: Manifest) -> None:
        """`manifest` is what the source has derived from the request of the `first` destination rank to ask."""
        if self.request.slice != first.request.slice or self.link.peer_layout != first.link.peer_layout:
            field = f"the declaration of destination rank {self.link.peer_rank}"
            raise ContractError(Violation.MANIFEST_MISMATCH, field, "its own", "that of the other ranks")
        digest = manifest.digest(self.link.lane)
        if digest != self.request.manifest:
            raise manifest_mismatch(digest, self.request.manifest)
        self.manifest = manifest

    def release(self, progress: ChunkProgress, kv_slice: Slice, cuda_event: CudaEvent | None) -> None:
        """Let what has been computed travel."""
        ready = sum(self.manifest.group_bytes(self.link.lane, progress.computed))
        if self._is_started:
            self.link.channel.advance(self._stream.id, ready, cuda_event)
        else:
            self.link.send(self._stream, self.manifest, kv_slice, ready, cuda_event)
            self._is_started = True

    def note_read(self, size: int, checksum: int) -> None:
        self.is_read = True
        self._size = size
        self._checksum = checksum

    def seal(self, ticket: Ticket, kv_slice: Slice, waited: float) -> None:
        seal = pb.Seal(
            ticket=wire.encode_ticket(ticket),
            content=kv_slice.content,
            seed_position=kv_slice.seed_position,
            manifest=self.request.manifest,
            size=self._size,
            checksum=self._checksum,
            waited=waited,
        )
        self.link.end(self._stream, pb.End(seal=seal))


class IncomingLane:
    seal: pb.Seal  # once it has landed

    def __init__(self, link: Link, manifest: Manifest, kv_slice: Slice, cuda_event: CudaEvent | None) -> None:
        self.link = link
        self.manifest = manifest
        self._kv_slice = kv_slice
        self._cuda_event = cuda_event
        self._digest = manifest.digest(link.lane)
        self._size = 0
        self._checksum = 0

    def post(self, owner: StreamOwner, ticket: Ticket) -> Stream:
        request = pb.Open(
            ticket=wire.encode_ticket(ticket), slice=wire.encode_slice(self._kv_slice), manifest=self._digest
        )
        return self.link.receive(owner, self.manifest, self._kv_slice, request, self._cuda_event)

    def land(self, size: int, checksum: int, end: pb.End) -> None:
        due = sum(self.manifest.group_bytes(self.link.lane))
        check_landed(self.link.peer_rank, size, due, sealed=end.HasField("seal"))
        self.seal = end.seal
        self._size = size
        self._checksum = checksum

    def check(self, ticket: Ticket) -> None:
        """Compare the source's seal with what has landed."""
        seal = self.seal
        sealed_ticket = wire.decode_ticket(seal.ticket)
        if sealed_ticket != ticket:
            raise ContractError(Violation.STALE_TICKET, "the sealed ticket", sealed_ticket, ticket)
        check_seal(
            Seal(seal.content, seal.seed_position, seal.manifest, seal.size, seal.checksum),
            Seal(self._kv_slice.content, ticket.cut, self._digest, self._size, self._checksum),
        )


def receipt_of(lanes: Collection[OutgoingLane | IncomingLane], waited: float, elapsed: float) -> Receipt:
    kv_bytes = 0
    state_bytes = 0
    messages = 0
    for lane in lanes:
        sizes = lane.manifest.group_bytes(lane.link.lane)
        messages += math.ceil(sum(sizes) / lane.link.framing.message_size)
        for group, size in zip(lane.manifest.route.destination.groups, sizes, strict=True):
            if group.is_state:
                state_bytes += size
            else:
                kv_bytes += size
    transport = "+".join(sorted({lane.link.path for lane in lanes}))
    mapped = all(lane.link.channel.mapped for lane in lanes)
    return Receipt(transport, kv_bytes, state_bytes, messages, waited, max(0.0, elapsed), mapped)
