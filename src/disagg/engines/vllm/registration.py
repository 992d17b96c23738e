"""Keeps a vLLM server registered with the coordinator, and answers what its HTTP API cannot."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
from typing import Any

import httpx

from disagg.config.schema import Role
from disagg.engines.membership import LISTED_HANDOFFS, Membership, describe_worker
from disagg.engines.vllm.identity import find_checkpoint
from disagg.engines.vllm.protocol import EVENTS_SECRET, Settings
from disagg.engines.vllm.scheduler_side import SchedulerSide
from disagg.net import rpc
from disagg.v1 import contract_pb2, worker_pb2
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2_grpc as service

log = logging.getLogger("vllm.disagg")


class Registration(service.ConnectorServicer):
    """It runs on a thread of its own, and only reads the scheduler's state."""

    def __init__(self, vllm_config: Any, side: SchedulerSide, settings: Settings, role: Role, block_pool: Any) -> None:
        self._vllm_config = vllm_config
        self._side = side
        self._settings = settings
        self._role = role
        self._block_pool = block_pool
        self._checkpoint = find_checkpoint(vllm_config, weights=False)
        self._network = rpc.Network(settings.security, settings.transfer.stall_timeout)
        self._network.check_address(settings.address, "address")  # here, where an error stops vLLM's start
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="disagg-registration", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def load(self) -> pb.Load:
        side = self._side
        pool = self._block_pool
        moving = side.handoffs()
        total = pool.num_gpu_blocks - 1  # one is vLLM's null block
        return pb.Load(
            requests=len(side.live) + len(side.sends.held),  # vLLM is done with the latter
            queued_tokens=side.queued_tokens(),
            blocks_total=total,
            blocks_in_use=total - pool.get_num_free_blocks(),
            blocks_pinned=sum(blocks for _, blocks in moving),
            handoffs=[progress for progress, _ in moving[:LISTED_HANDOFFS]],
            transports=sorted(side.reports.transports),
            fallbacks=side.reports.fallbacks,
        )

    async def Drain(self, request: object, context: object) -> worker_pb2.DrainReply:
        await self._membership.drain()
        return worker_pb2.DrainReply()

    async def GetOutcome(self, request: contract_pb2.Ticket, context: object) -> worker_pb2.HandoffOutcome:
        return self._side.reports.loads.get(request.handoff_id) or worker_pb2.HandoffOutcome()

    async def Release(self, request: contract_pb2.Ticket, context: object) -> worker_pb2.ReleaseReply:
        self._side.sends.release(request.handoff_id)
        return worker_pb2.ReleaseReply()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except Exception:
            log.exception("this server is no longer registered with disagg's coordinator")

    async def _serve(self) -> None:
        settings = self._settings
        incarnation = secrets.token_hex(8)
        server = self._network.async_server()
        peer = pb.Peer(
            id=settings.id or f"{self._role}-{incarnation[:6]}",
            incarnation=incarnation,
            address=self._network.listen(server, settings.address, "address", settings.advertise),
            transfer_addresses=self._side.addresses,
            http_address=settings.http_address,
        )
        self._membership = Membership(self._describe(peer), str(settings.coordinator), self._network, self.load)
        service.add_MonitorServicer_to_server(self._membership, server)
        service.add_ConnectorServicer_to_server(self, server)
        await rpc.start(server)
        try:
            await _until_healthy(peer.http_address)
            await self._membership.run()
        finally:
            await server.stop(None)

    def _describe(self, peer: pb.Peer) -> pb.Worker:
        settings = self._settings
        max_tokens = self._vllm_config.model_config.max_model_len
        if self._role == "prefill":
            max_tokens -= 2  # past the cut, it runs the prompt's last token and samples one more
        capacity = settings.capacity
        if not capacity and settings.max_queued is not None:
            capacity = self._vllm_config.scheduler_config.max_num_seqs + settings.max_queued
        worker = describe_worker(peer, self._role, self._side.layout, max_tokens, self._checkpoint, capacity)
        if settings.events:
            live, replay, recover = settings.events
            source = pb.EventSource(
                events=live,
                replay=replay,
                recover=recover,
                secret=os.environ.get(EVENTS_SECRET),
                block_size=self._vllm_config.cache_config.block_size,
            )
            worker.events.CopyFrom(source)
        return worker


async def _until_healthy(address: str) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while True:
            with contextlib.suppress(httpx.HTTPError):
                if (await client.get(f"http://{address}/health")).is_success:
                    return
            await asyncio.sleep(0.5)
