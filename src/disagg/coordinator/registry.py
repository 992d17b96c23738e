"""The workers that are alive, and which of them can pair. It does no I/O."""

from dataclasses import dataclass, field

from disagg import wire
from disagg.contract.layout import Layout
from disagg.contract.route import Route
from disagg.errors import ConfigError, ContractError
from disagg.v1 import coordinator_pb2 as pb

MAX_LOST = 256  # lost workers kept for `status` to show


@dataclass(eq=False)
class Member:
    worker: pb.Worker
    layout: Layout
    load: pb.Load = field(default_factory=pb.Load)
    ready: bool = False
    picked_at: int = 0  # the number of the last pairing that it was in
    mismatches: dict[str, ContractError] = field(default_factory=dict)  # decode: by the id of the prefill worker

    @property
    def id(self) -> str:
        return self.worker.peer.id


class Registry:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}

    def ready(self, role: int) -> list[Member]:
        return [member for member in self.members.values() if member.ready and member.worker.role == role]

    def find(self, peer: pb.Peer) -> Member | None:
        member = self.members.get(peer.id)
        return member if member and member.worker.peer.incarnation == peer.incarnation else None

    def register(self, worker: pb.Worker) -> None:
        """It is routed to from its first heartbeat on."""
        if not worker.peer.id or worker.role not in (pb.ROLE_PREFILL, pb.ROLE_DECODE):
            raise ConfigError("a worker needs an id and a role.")
        if (holder := self.members.get(worker.peer.id)) and holder.ready and not self.find(worker.peer):
            raise ConfigError(f"the id {holder.id} belongs to the live worker at {holder.worker.peer.address}.")
        member = Member(worker, wire.decode_layout(worker.layout))
        self.members.pop(member.id, None)
        for lost in [other for other in self.members.values() if not other.ready][:-MAX_LOST]:
            del self.members[lost.id]
        for other in self.members.values():
            other.mismatches.pop(member.id, None)
            if other.worker.role != worker.role:
                _compare(*((member, other) if worker.role == pb.ROLE_PREFILL else (other, member)))
        self.members[member.id] = member

    def partners(self, decode: Member) -> list[Member]:
        return [prefill for prefill in self.ready(pb.ROLE_PREFILL) if prefill.id not in decode.mismatches]

    def mismatches(self) -> list[tuple[Member, Member, ContractError]]:
        """The live (prefill, decode) pairs that have no plan, and why."""
        return [
            (prefill, decode, decode.mismatches[prefill.id])
            for decode in self.ready(pb.ROLE_DECODE)
            for prefill in self.ready(pb.ROLE_PREFILL)
            if prefill.id in decode.mismatches
        ]


def _compare(prefill: Member, decode: Member) -> None:
    try:
        Route(prefill.layout, decode.layout)
    except ContractError as error:
        decode.mismatches[prefill.id] = error
