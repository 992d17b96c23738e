"""Puts a worker together, and serves until it is cancelled or has drained."""

import asyncio
import contextlib
import logging
import secrets

from disagg.config.schema import Role
from disagg.engines.membership import Membership, describe_worker
from disagg.engines.reference.worker.decode import DecodeService
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.kv_events import KvEventRecorder
from disagg.engines.reference.worker.prefill import PrefillService
from disagg.index.publisher import Publisher, describe_events, secret_for
from disagg.net import rpc
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2_grpc

log = logging.getLogger(__name__)


async def serve_worker(
    engine: ReferenceEngine, role: Role, name: str | None = None, leave: asyncio.Event | None = None
) -> None:
    """Takes `engine` over, and closes it at the end. It drains once `leave` is set."""
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, engine.close)
        publisher = Publisher(engine.config.pool(role), role, secret_for(engine.config.security))
        stack.callback(publisher.close)  # what is published after that is dropped
        await _serve(engine, publisher, role, name, leave)


async def _serve(
    engine: ReferenceEngine, publisher: Publisher, role: Role, name: str | None, leave: asyncio.Event | None
) -> None:
    config = engine.config
    pool = config.pool(role)
    network = rpc.Network.of(config)
    server = network.async_server()
    incarnation = secrets.token_hex(8)
    peer = pb.Peer(
        id=name or f"{role}-{incarnation[:6]}",
        incarnation=incarnation,
        address=network.listen(server, pool.address, f"{role}.address", pool.advertise),
        transfer_addresses=engine.ranks.addresses,
    )
    worker = describe_worker(peer, role, engine.layout, engine.max_tokens, engine.checkpoint, pool.capacity)
    worker.events.CopyFrom(describe_events(publisher.endpoints, pool.block_size))
    engine.cache.listener = KvEventRecorder(engine.layout, pool.block_size, publisher.publish)

    # Each needs the other, so the service is looked up only when its load is asked for.
    membership: Membership = Membership(worker, config.coordinator.address, network, lambda: service.load())
    service_class = PrefillService if role == "prefill" else DecodeService
    service = service_class(engine, peer, membership.changed)
    service.attach(server)
    worker_pb2_grpc.add_MonitorServicer_to_server(membership, server)

    async def drain() -> None:
        await (leave or asyncio.Event()).wait()
        log.info("%s is draining", peer.id)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(membership.drain(), config.recovery.drain_timeout)

    await rpc.start(server)
    log.info("%s is serving on %s", peer.id, peer.address)
    coroutines = (service.run(), membership.run(), engine.ranks.watch(), drain())
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()  # raises its error, if it had one
    finally:
        for task in tasks:
            task.cancel()
        await server.stop(None)  # at once, so that callers go elsewhere even if a step takes long to end
        await asyncio.wait(tasks)
