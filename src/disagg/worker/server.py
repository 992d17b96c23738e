"""Puts a worker together, and serves until it is cancelled."""

import asyncio
import logging
import secrets

import grpc

from disagg import rpc
from disagg.config.schema import Config, Role
from disagg.membership import Membership, describe_worker
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2_grpc
from disagg.worker.decode import DecodeService
from disagg.worker.engine import Engine
from disagg.worker.prefill import PrefillService

log = logging.getLogger(__name__)


class _Monitor(worker_pb2_grpc.MonitorServicer):
    def __init__(self, service: PrefillService | DecodeService) -> None:
        self._service = service

    async def GetLoad(self, request: object, context: object) -> pb.Load:
        return self._service.load()


async def serve_worker(engine: Engine, role: Role, name: str | None = None) -> None:
    """Takes `engine` over, and closes it at the end."""
    config: Config = engine.config
    server, membership = grpc.aio.server(options=rpc.OPTIONS), Membership(config.coordinator.address)
    incarnation = secrets.token_hex(8)
    peer = pb.Peer(
        id=name or f"{role}-{incarnation[:6]}",
        incarnation=incarnation,
        address=rpc.listen(server, config.pool(role).address, f"{role}.address", config.pool(role).advertise),
        transfer_addresses=engine.ranks.addresses,
    )
    worker = describe_worker(peer, role, engine.layout, engine.max_tokens, engine.checkpoint)
    service = (PrefillService if role == "prefill" else DecodeService)(engine, peer, membership.changed)
    service.attach(server)
    worker_pb2_grpc.add_MonitorServicer_to_server(_Monitor(service), server)
    await rpc.start(server)
    log.info("%s is serving on %s", peer.id, peer.address)
    tasks = list(map(asyncio.create_task, (service.run(), membership.run(worker, service.load), engine.ranks.watch())))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await server.stop(None)
        await asyncio.to_thread(engine.close)
