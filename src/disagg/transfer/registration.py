"""A worker's part in its cluster, whichever its engine: it stays registered, reports to gateways, and drains."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from disagg.errors import ConfigError, PeerLostError
from disagg.net import rpc, versions, wire
from disagg.transfer.reports import Reporter
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.transfer_pb2 import ProbeReply, ProbeRequest
from disagg.v1.transfer_pb2_grpc import TransferStub
from disagg.v1.worker_pb2_grpc import MonitorServicer, MonitorStub, add_MonitorServicer_to_server

log = logging.getLogger(__name__)
LISTED_HANDOFFS = 16  # the most that one heartbeat lists
_RETRY_SECONDS = 0.25
_REGISTER_SECONDS = 10.0
_FAILURES_BEFORE_WARNING = 4  # not at once, as the whole cluster may be stopping
_IDLE_SECONDS = 0.25  # that a draining worker must stay empty, for requests that were paired just before


class Registration(MonitorServicer):
    """The worker and the coordinator may start, and restart, in any order.

    Make it on the event loop that is to run it. It completes `worker` with a process id, an incarnation, its gRPC
    address and, unless it has one, an id. `key` is the setting that `address` came from, for errors to name.
    """

    def __init__(
        self,
        worker: pb.Worker,
        load: Callable[[], pb.Load],
        reporter: Reporter,
        network: rpc.Network,
        *,
        coordinator: str,
        address: str,
        key: str,
        advertise: str | None = None,
    ) -> None:
        self._worker = worker
        self._load = load
        self._reporter = reporter
        self._network = network
        self._coordinator = coordinator
        self._changed = asyncio.Event()
        self._draining = False
        self._ready_at = 0.0
        self._server = network.async_server()
        add_MonitorServicer_to_server(self, self._server)

        role = "prefill" if worker.role == pb.ROLE_PREFILL else "decode"
        worker.pid = os.getpid()
        self.peer = worker.peer
        self.peer.incarnation = secrets.token_hex(8)
        self.peer.id = self.peer.id or f"{role}-{self.peer.incarnation[:6]}"
        self.peer.address = network.listen(self._server, address, key, advertise)

    def changed(self) -> None:
        """Send the next heartbeat now, so that routing sees the new load."""
        self._changed.set()

    async def drain(self) -> None:
        """Ask to be sent no more requests, and return once there are none."""
        self._draining = True
        self.changed()
        was_idle = False
        while True:
            is_idle = self._load().requests == 0
            if is_idle and was_idle:
                return
            was_idle = is_idle
            await asyncio.sleep(_IDLE_SECONDS)

    async def run(self, until_ready: Callable[[], Awaitable[None]] | None = None) -> None:
        """Serve, and once ready stay registered, until cancelled. Raises ConfigError if the coordinator refuses."""
        await rpc.start(self._server)
        try:
            if until_ready is not None:
                await until_ready()
            self._ready_at = time.monotonic()
            await self._stay_registered()
        finally:
            await self._server.stop(None)

    async def Watch(self, request: worker_pb2.WatchRequest, context: Any) -> None:
        if request.incarnation != self.peer.incarnation:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has restarted since the request was paired")
        with self._reporter.subscribe(request.gateway) as outcomes:
            await context.write(worker_pb2.Outcomes())
            while True:
                gathered = [await outcomes.get()]
                while not outcomes.empty():
                    gathered.append(outcomes.get_nowait())
                await context.write(worker_pb2.Outcomes(outcomes=gathered))

    async def Drain(self, request: object, context: object) -> worker_pb2.DrainReply:
        await self.drain()
        return worker_pb2.DrainReply()

    async def GetLoad(self, request: object, context: object) -> pb.Load:
        return self._current_load()

    async def Probe(self, request: pb.Peer, context: object) -> ProbeReply:
        """Call the prefill worker `request`, and have each of this worker's ranks open its links to it."""
        sources = ProbeRequest(sources=request.transfer_addresses)
        address = request.address
        try:
            async with self._network.async_channel(address) as channel:
                await MonitorStub(channel).GetLoad(worker_pb2.LoadRequest())
            for address in self.peer.transfer_addresses:
                async with self._network.async_channel(address) as channel:
                    reply: ProbeReply = await TransferStub(channel).Probe(sources)
                if reply.HasField("failure"):
                    return reply
        except grpc.RpcError as error:
            lost = PeerLostError(f"nothing answers at {address}: {rpc.describe(error)}")
            return ProbeReply(failure=wire.encode_failure(lost))
        return ProbeReply()

    async def _stay_registered(self) -> None:
        failures = 0
        async with self._network.async_channel(self._coordinator) as channel:
            stub = CoordinatorStub(channel)
            while True:
                try:
                    interval = await self._register(stub)
                    failures = 0
                    await stub.Heartbeat(self._heartbeats(interval))
                except grpc.RpcError as error:
                    self._raise_if_refused(error)
                    failures += 1
                    if failures == _FAILURES_BEFORE_WARNING:
                        log.warning("waiting for the coordinator at %s (%s)", self._coordinator, rpc.describe(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _register(self, stub: CoordinatorStub) -> float:
        """Returns the seconds between heartbeats."""
        self._worker.uptime = time.monotonic() - self._ready_at
        reply: pb.RegisterReply = await stub.Register(self._worker, timeout=_REGISTER_SECONDS)
        if reply.HasField("refusal"):
            raise self._refusal(reply.refusal)
        log.info("registered with the coordinator at %s", self._coordinator)
        return reply.heartbeat_interval

    def _raise_if_refused(self, error: grpc.RpcError) -> None:
        """Trying again cannot mend a wrong version or token."""
        if versions.server_version(error):
            raise self._refusal(f"{rpc.describe(error)}.") from None
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise self._refusal(f"{error.details()}.") from None

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"the coordinator at {self._coordinator} refused this worker: {reason}")

    def _current_load(self) -> pb.Load:
        load = self._load()
        load.draining = self._draining
        return load

    async def _heartbeats(self, interval: float) -> AsyncIterator[pb.Beat]:
        while True:
            self._changed.clear()
            yield pb.Beat(peer=self.peer, load=self._current_load())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._changed.wait()
