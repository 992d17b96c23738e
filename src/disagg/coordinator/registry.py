"""The workers that are alive, and which pairs of them may serve. It does no I/O, and is told the time.

A pair serves once its layouts fit and its probe has passed. Each pair costs both sides a UCX worker, so in a large
cluster a worker is matched with `PARTNERS` of the other pool, and with more only if they would lack partners.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from disagg.contract.route import Route
from disagg.coordinator.table import WorkerTable
from disagg.errors import ConfigError, ContractError, DisaggError
from disagg.net import wire
from disagg.v1 import contract_pb2
from disagg.v1 import coordinator_pb2 as pb

MAX_LOST = 256  # lost workers kept for `status` to show
PARTNERS = 64
_LONGEST_PAUSE = 8.0  # seconds between the probes of a pair that keeps failing


@dataclass(eq=False)
class Member:
    worker: pb.Worker
    layout: bytes  # serialized, so that equal ones share their routes
    load: pb.Load = field(default_factory=pb.Load)
    ready: bool = False
    row: int = -1  # in the table, while it is ready
    pairs: dict["Member", "WorkerPair"] = field(default_factory=dict, repr=False)
    partners: dict["Member", None] = field(default_factory=dict, repr=False)  # of those, the ones that may serve
    _partner_rows: NDArray[np.intp] | None = None

    @property
    def partner_rows(self) -> NDArray[np.intp]:
        if self._partner_rows is None:
            self._partner_rows = np.array([partner.row for partner in self.partners], np.intp)
        return self._partner_rows

    @property
    def id(self) -> str:
        return self.worker.peer.id


@dataclass(eq=False)
class WorkerPair:
    prefill: Member
    decode: Member
    probe_at: float = 0.0  # infinite while a probe runs
    failure: DisaggError | None = None  # of the latest probe
    failures: int = 0

    def set_serving(self, serving: bool) -> None:
        for one, other in ((self.prefill, self.decode), (self.decode, self.prefill)):
            one.partners.update({other: None}) if serving else one.partners.pop(other, None)
            one._partner_rows = None


@functools.lru_cache(maxsize=256)
def route_between(source: bytes, destination: bytes) -> Route | ContractError:
    try:
        return Route(*(wire.decode_layout(contract_pb2.Layout.FromString(data)) for data in (source, destination)))
    except ContractError as error:
        return error.with_traceback(None)


class Registry:
    def __init__(self) -> None:
        self.on_lost: Callable[[Member], None] = lambda _: None
        self.members: dict[str, Member] = {}
        self.table, self.rows = WorkerTable(), dict[int, Member]()
        self.unproven: dict[WorkerPair, None] = {}
        self._ready: dict[int, dict[Member, None]] = {pb.ROLE_PREFILL: {}, pb.ROLE_DECODE: {}}

    def ready(self, role: int) -> list[Member]:
        return list(self._ready[role])

    def find(self, peer: pb.Peer) -> Member | None:
        member = self.members.get(peer.id)
        return member if member and member.worker.peer.incarnation == peer.incarnation else None

    def rival(self, peer: pb.Peer) -> Member | None:
        """Another worker that has this id, and seems to be alive."""
        holder = self.members.get(peer.id)
        return holder if holder and holder.ready and not self.find(peer) else None

    def register(self, worker: pb.Worker) -> Member:
        """It is routed to from its first heartbeat on."""
        if not 0 < len(worker.peer.id) <= 256 or worker.role not in self._ready:
            raise ConfigError("a worker needs a role, and an id of at most 256 characters.")
        if holder := self.rival(worker.peer):
            raise ConfigError(f"the id {holder.id} belongs to the live worker at {holder.worker.peer.address}.")
        wire.decode_layout(worker.layout)
        if earlier := self.members.pop(worker.peer.id, None):
            self.lose(earlier)
        for lost in [other for other in self.members.values() if not other.ready][:-MAX_LOST]:
            del self.members[lost.id]
        self.members[worker.peer.id] = member = Member(worker, worker.layout.SerializeToString(deterministic=True))
        return member

    def beat(self, member: Member, load: pb.Load) -> None:
        member.load = load
        if not member.ready:
            member.ready, self._ready[member.worker.role][member] = True, None
            member.row = self.table.add(member.worker)
            self.rows[member.row] = member
            self._match()
        self.table.update(member.row, member.worker.role, load)

    def lose(self, member: Member) -> None:
        if member.ready:
            del self._ready[member.worker.role][member], self.rows[member.row]
            self.table.remove(member.row)
            self.on_lost(member)
            for other, pair in member.pairs.items():
                del other.pairs[member]
                pair.set_serving(False)
                self.unproven.pop(pair, None)
            member.ready, member.pairs = False, {}
            self._match()

    def doubt(self, pairing: pb.Pairing) -> None:
        """Its handoff has failed, so later requests keep off that pair until it passes a probe again."""
        prefill, decode = self.find(pairing.prefill), self.find(pairing.decode)
        if prefill and decode and prefill in decode.partners:
            self.unproven[pair := decode.pairs[prefill]] = None
            pair.set_serving(False)
            pair.probe_at = 0.0

    def begin_probes(self, now: float, most: int) -> list[WorkerPair]:
        """Each must be answered with `end_probe`."""
        due = list(itertools.islice((pair for pair in self.unproven if pair.probe_at <= now), most))
        for pair in due:
            pair.probe_at = math.inf
        return due

    def end_probe(self, pair: WorkerPair, failure: DisaggError | None, now: float) -> None:
        if pair not in self.unproven:  # one of its workers has gone
            return
        pair.failure, pair.failures = failure, pair.failures + 1 if failure else 0
        if failure:
            pair.probe_at = now + min(_LONGEST_PAUSE, 0.25 * 2 ** min(pair.failures, 8))
        else:
            del self.unproven[pair]
            pair.set_serving(True)

    def mismatches(self) -> Iterator[tuple[Member, Member, ContractError]]:
        """The live (prefill, decode) pairs that have no plan, and why."""
        prefills = self.ready(pb.ROLE_PREFILL)
        layouts = {prefill.layout for prefill in prefills}
        for decode in self._ready[pb.ROLE_DECODE]:
            routes = {layout: route_between(layout, decode.layout) for layout in layouts}
            errors = {layout: route for layout, route in routes.items() if isinstance(route, ContractError)}
            for prefill in prefills if errors else ():
                if prefill.layout in errors:
                    yield prefill, decode, errors[prefill.layout]

    def _match(self) -> None:
        prefills, decodes = self._ready[pb.ROLE_PREFILL], self._ready[pb.ROLE_DECODE]
        for members, others in ((prefills, decodes), (decodes, prefills)):
            wanted = min(PARTNERS, len(others))
            for member in [member for member in members if len(member.pairs) < wanted]:
                free = sorted((other for other in others if other not in member.pairs), key=lambda o: len(o.pairs))
                pairs = (
                    WorkerPair(member, other) if members is prefills else WorkerPair(other, member) for other in free
                )
                fitting = (p for p in pairs if isinstance(route_between(p.prefill.layout, p.decode.layout), Route))
                for pair in itertools.islice(fitting, wanted - len(member.pairs)):
                    pair.prefill.pairs[pair.decode] = pair.decode.pairs[pair.prefill] = pair
                    self.unproven[pair] = None
