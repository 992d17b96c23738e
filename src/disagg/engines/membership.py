"""A worker's part in its cluster, whichever its engine: it stays registered, answers probes, and drains."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable

import grpc

from disagg.config.schema import Role
from disagg.contract.layout import Layout
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import ConfigError, PeerLostError
from disagg.net import rpc, wire
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.transfer_pb2 import ProbeReply, ProbeRequest
from disagg.v1.transfer_pb2_grpc import TransferStub
from disagg.v1.worker_pb2 import LoadRequest
from disagg.v1.worker_pb2_grpc import MonitorServicer, MonitorStub

log = logging.getLogger(__name__)
LISTED_HANDOFFS = 16  # in one load
_RETRY_SECONDS = 0.25
_REGISTER_SECONDS = 10.0
_IDLE_SECONDS = 0.25  # that a draining worker must stay empty, for requests that were paired just before


def describe_worker(
    peer: pb.Peer, role: Role, layout: Layout, max_tokens: int, checkpoint: Checkpoint, capacity: int
) -> pb.Worker:
    return pb.Worker(
        peer=peer,
        role=pb.ROLE_PREFILL if role == "prefill" else pb.ROLE_DECODE,
        pid=os.getpid(),
        layout=wire.encode_layout(layout),
        max_tokens=max_tokens,
        model=pb.Model(name=checkpoint.name, config_digest=checkpoint.config_digest),
        capacity=capacity,
    )


class Membership(MonitorServicer):
    """The worker and the coordinator may start, and restart, in any order."""

    def __init__(self, worker: pb.Worker, coordinator: str, network: rpc.Network, load: Callable[[], pb.Load]) -> None:
        self._worker, self._coordinator, self._network, self._load = worker, coordinator, network, load
        self._changed, self._draining = asyncio.Event(), False

    def changed(self) -> None:
        """Send the next heartbeat now, so that routing sees the new load."""
        self._changed.set()

    async def drain(self) -> None:
        """Be sent no more requests, and return once there are none."""
        self._draining, was_idle = True, False
        self.changed()
        while not ((is_idle := not self._load().requests) and was_idle):
            was_idle = is_idle
            await asyncio.sleep(_IDLE_SECONDS)

    async def run(self) -> None:
        failures, channel = 0, self._network.async_channel(self._coordinator)
        stub = CoordinatorStub(channel)
        try:
            while True:
                try:
                    reply = await stub.Register(self._worker, timeout=_REGISTER_SECONDS)
                    if reply.HasField("refusal"):
                        raise self._refused(reply.refusal)
                    log.info("registered with the coordinator at %s", self._coordinator)
                    failures = 0
                    await stub.Heartbeat(self._beats(reply.heartbeat_interval))
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                        raise self._refused(f"{error.details()}.") from None
                    if (failures := failures + 1) == 4:  # not at once, as the whole cluster may be stopping
                        log.warning("waiting for the coordinator at %s (%s)", self._coordinator, rpc.describe(error))
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await channel.close()

    async def GetLoad(self, request: object = None, context: object = None) -> pb.Load:
        load = self._load()
        load.draining = self._draining
        return load

    async def Probe(self, request: pb.Peer, context: object) -> ProbeReply:
        ranks, sources = self._worker.peer.transfer_addresses, ProbeRequest(sources=request.transfer_addresses)
        channels = {address: self._network.async_channel(address) for address in (request.address, *ranks)}
        try:
            await MonitorStub(channels[address := request.address]).GetLoad(LoadRequest())
            for address in ranks:
                if (reply := await TransferStub(channels[address]).Probe(sources)).HasField("failure"):
                    return ProbeReply(failure=reply.failure)
        except grpc.RpcError as error:
            lost = PeerLostError(f"nothing answers at {address}: {rpc.describe(error)}")
            return ProbeReply(failure=wire.encode_failure(lost))
        finally:
            for channel in channels.values():
                await channel.close()
        return ProbeReply()

    def _refused(self, why: str) -> ConfigError:
        return ConfigError(f"the coordinator at {self._coordinator} refused this worker: {why}")

    async def _beats(self, interval: float) -> AsyncIterator[pb.Beat]:
        while True:
            self._changed.clear()
            yield pb.Beat(peer=self._worker.peer, load=await self.GetLoad())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._changed.wait()
