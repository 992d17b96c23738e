"""The coordinator's gRPC service."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc

from disagg import rpc, wire
from disagg.config.schema import Config
from disagg.contract.route import Route
from disagg.contract.validation import validate
from disagg.coordinator.registry import Member, Registry
from disagg.coordinator.router import Router
from disagg.errors import ContractError, DisaggError
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import coordinator_pb2_grpc as service
from disagg.v1.worker_pb2 import LoadRequest
from disagg.v1.worker_pb2_grpc import MonitorStub

log = logging.getLogger(__name__)
_REFRESH_SECONDS = 1.0  # after which `status` makes do with a worker's last heartbeat


class CoordinatorService(service.CoordinatorServicer):
    def __init__(self, config: Config, channels: rpc.Channels) -> None:
        self._transfer, self._channels = config.transfer, channels
        self._registry = Registry()
        self._router = Router(self._registry, config.routing, lambda: secrets.token_hex(8))
        self._validated = 0
        self._refused = Counter[str]()

    async def Register(self, request: pb.Worker, context: object) -> pb.RegisterReply:
        try:
            self._registry.register(request)
        except DisaggError as error:
            return pb.RegisterReply(refusal=str(error))
        return pb.RegisterReply(heartbeat_interval=min(1.0, self._transfer.stall_timeout / 4))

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
                        if member is None:
                            log.info("%r is ready", found.id)
                        member, found.load, found.ready = found, beat.load, True
                        silence.reschedule(loop.time() + self._transfer.stall_timeout)
        finally:
            if member is not None:
                member.ready = False
                log.info("%r is gone", member.id)
        return pb.HeartbeatReply()

    async def Pair(self, request: pb.PairRequest, context: object) -> pb.PairReply:
        try:
            return pb.PairReply(pairing=self._router.pair(request))
        except DisaggError as error:
            return pb.PairReply(failure=wire.encode_failure(error))

    async def Validate(self, request: pb.ValidateRequest, context: object) -> pb.ValidateReply:
        source, destination = request.source, request.destination
        try:
            route = Route(wire.decode_layout(source.layout), wire.decode_layout(destination.layout))
            validate(route, request.ticket.cut, wire.decode_slice(source.slice), wire.decode_slice(destination.slice))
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
        alone_will_do = self._transfer.on_failure == "recompute"
        return pb.StatusReply(
            workers=[
                pb.WorkerStatus(worker=m.worker, state="ready" if m.ready else "lost", load=m.load) for m in members
            ],
            mismatches=[
                pb.Mismatch(prefill=prefill.id, decode=decode.id, failure=wire.encode_failure(error))
                for prefill, decode, error in registry.mismatches()
            ],
            can_serve=any(alone_will_do or registry.partners(decode) for decode in registry.ready(pb.ROLE_DECODE)),
            validated=self._validated,
            refused=self._refused,
        )

    async def _refresh(self, member: Member) -> None:
        with contextlib.suppress(grpc.RpcError):
            monitor = MonitorStub(self._channels.to(member.worker.peer.address))
            member.load = await monitor.GetLoad(LoadRequest(), timeout=_REFRESH_SECONDS)


async def serve_coordinator(config: Config) -> None:
    """Serve until cancelled."""
    server, channels = grpc.aio.server(options=rpc.OPTIONS), rpc.Channels()
    service.add_CoordinatorServicer_to_server(CoordinatorService(config, channels), server)
    address = rpc.listen(server, config.coordinator.address, "coordinator.address")
    await rpc.start(server, "disagg.v1.Coordinator")
    log.info("the coordinator is serving on %s", address)
    try:
        await asyncio.Event().wait()
    finally:
        await server.stop(None)
        await channels.close()
