"""The coordinator's gRPC service."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc

from disagg.config.schema import Config
from disagg.contract.validation import validate
from disagg.coordinator.index_client import IndexClient
from disagg.coordinator.prober import Prober
from disagg.coordinator.registry import Member, Registry, route_between
from disagg.coordinator.router import Router
from disagg.errors import ContractError, DisaggError
from disagg.net import rpc, wire
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import coordinator_pb2_grpc as service
from disagg.v1.worker_pb2 import LoadRequest
from disagg.v1.worker_pb2_grpc import MonitorStub

log = logging.getLogger(__name__)
_REFRESH_SECONDS = 1.0  # after which `status` makes do with a worker's last heartbeat
_RELEARN_SECONDS = 2.0  # within which live workers find a coordinator that has restarted
_BEATS_PER_SECOND = 100  # from all idle workers together, as far as the stall timeout allows
_POLL_SECONDS = 0.01


class CoordinatorService(service.CoordinatorServicer):
    def __init__(self, config: Config, channels: rpc.Channels, launcher: str | None) -> None:
        self._launcher = launcher
        self._transfer, self._channels, self._started = config.transfer, channels, time.monotonic()
        self._registry = Registry()
        self._router = Router(self._registry, config.routing, lambda: secrets.token_hex(8))
        self.prober = Prober(self._registry, channels, config.transfer.stall_timeout)
        self.hints = IndexClient(config, self._registry)
        self._validated = 0
        self._refused = Counter[str]()

    async def Register(self, request: pb.Worker, context: object) -> pb.RegisterReply:
        rival = self._registry.rival(request.peer)  # it may have died unheard, as when its machine lost power
        if rival and (rival.worker.peer.address == request.peer.address or not await self._refresh(rival)):
            self._registry.lose(rival)
        try:
            self._registry.register(request)
        except DisaggError as error:
            return pb.RegisterReply(refusal=str(error))
        unhurried = max(1.0, len(self._registry.rows) / _BEATS_PER_SECOND)
        return pb.RegisterReply(heartbeat_interval=min(unhurried, self._transfer.stall_timeout / 4))

    async def Heartbeat(self, beats: AsyncIterator[pb.Beat], context: Any) -> pb.HeartbeatReply:
        """A worker is ready for as long as this call lasts: until it hangs up or stays silent for the stall timeout."""
        member, loop = None, asyncio.get_running_loop()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._transfer.stall_timeout) as silence:
                    async for beat in beats:
                        if (found := self._registry.find(beat.peer)) is None or member not in (None, found):
                            await context.abort(grpc.StatusCode.NOT_FOUND, "this worker is not registered")
                            break
                        member, is_new = found, not found.ready
                        self._registry.beat(member, beat.load)
                        if is_new:
                            log.info("%r is ready", member.id)
                            self.prober.wake()
                            self.hints.joined(member)
                        silence.reschedule(loop.time() + self._transfer.stall_timeout)
        finally:
            if member is not None:
                self._registry.lose(member)
                self.prober.wake()
                log.info("%r is gone", member.id)
        return pb.HeartbeatReply()

    async def Pair(self, request: pb.PairRequest, context: object) -> pb.PairReply:
        if request.HasField("failed"):
            self._registry.doubt(request.failed)
            self.prober.wake()
        give_up_at = time.monotonic() + self._transfer.stall_timeout / 2  # before the caller does
        while not self._router.has_pair(request) and self._expects_pair(request) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_SECONDS)
        try:
            return pb.PairReply(pairing=self._router.pair(request, await self.hints.look_up(request)))
        except DisaggError as error:
            return pb.PairReply(failure=wire.encode_failure(error))

    async def Validate(self, request: pb.ValidateRequest, context: object) -> pb.ValidateReply:
        sides = request.source, request.destination
        try:
            route = route_between(*(side.layout.SerializeToString(deterministic=True) for side in sides))
            if isinstance(route, ContractError):
                raise ContractError(*route.args)
            validate(route, request.ticket.cut, *(wire.decode_slice(side.slice) for side in sides))
        except ContractError as error:
            self._refused[error.violation] += 1
            log.warning("handoff %r refused: %r", request.ticket.handoff_id, str(error))
            return pb.ValidateReply(failure=wire.encode_failure(error))
        self._validated += 1
        return pb.ValidateReply()

    async def Status(self, request: pb.StatusRequest, context: object) -> pb.StatusReply:
        registry = self._registry
        if request.refresh:
            await asyncio.gather(*(self._refresh(member) for member in registry.members.values() if member.ready))
        members = sorted(registry.members.values(), key=lambda member: (member.worker.role, len(member.id), member.id))
        decoders = [decode for decode in registry.ready(pb.ROLE_DECODE) if not decode.load.draining]
        alone_will_do = bool(decoders) and self._transfer.on_failure == "recompute"
        return pb.StatusReply(
            workers=[self._describe(member) for member in members],
            mismatches=[_mismatch(*found) for found in registry.mismatches()],
            unreachable=[_mismatch(p.prefill, p.decode, p.failure) for p in registry.unproven if p.failure],
            probing=sum(pair.failure is None for pair in registry.unproven),
            can_serve=alone_will_do or self._router.has_pair(pb.PairRequest()),
            hints_missed=self.hints.missed,
            launcher=self._launcher,
            validated=self._validated,
            refused=self._refused,
        )

    def _describe(self, member: Member) -> pb.WorkerStatus:
        state = "lost" if not member.ready else "draining" if member.load.draining else "ready"
        status = pb.WorkerStatus(
            worker=member.worker, state=state, load=member.load, index=self.hints.status_of(member)
        )
        if status.worker.HasField("events"):
            status.worker.events.ClearField("secret")
        return status

    def _expects_pair(self, request: pb.PairRequest) -> bool:
        lost = {self._registry.find(peer) for peer in request.lost}
        hopeful = (pair for pair in self._registry.unproven if not pair.failure and pair.prefill not in lost)
        return any(hopeful) or time.monotonic() < self._started + _RELEARN_SECONDS

    async def _refresh(self, member: Member) -> bool:
        monitor = MonitorStub(self._channels.to(member.worker.peer))
        try:
            member.load = await monitor.GetLoad(LoadRequest(), timeout=_REFRESH_SECONDS)
        except grpc.RpcError:
            return False
        return True


def _mismatch(prefill: Member, decode: Member, error: DisaggError) -> pb.Mismatch:
    return pb.Mismatch(prefill=prefill.id, decode=decode.id, failure=wire.encode_failure(error))


async def serve_coordinator(config: Config, launcher: str | None = None) -> None:
    """Serve until cancelled."""
    network = rpc.Network.of(config)
    server, channels = network.async_server(), rpc.Channels(network)
    service.add_CoordinatorServicer_to_server(coordinator := CoordinatorService(config, channels, launcher), server)
    address = network.listen(server, config.coordinator.address, "coordinator.address")
    await rpc.start(server, "disagg.v1.Coordinator")
    log.info("the coordinator is serving on %s", address)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(coordinator.hints.run())
            await coordinator.prober.run()
    finally:
        await server.stop(None)
        await channels.close()
