"""Keeps a worker registered with the coordinator, whichever of them starts first or restarts."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable

import grpc

from disagg import rpc, wire
from disagg.checkpoint import Checkpoint
from disagg.config.schema import Role
from disagg.contract.layout import Layout
from disagg.errors import ConfigError
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub

log = logging.getLogger(__name__)
LISTED_HANDOFFS = 16  # in one load
_RETRY_SECONDS = 0.25
_REGISTER_SECONDS = 10.0


def describe_worker(peer: pb.Peer, role: Role, layout: Layout, max_tokens: int, checkpoint: Checkpoint) -> pb.Worker:
    return pb.Worker(
        peer=peer,
        role=pb.ROLE_PREFILL if role == "prefill" else pb.ROLE_DECODE,
        pid=os.getpid(),
        layout=wire.encode_layout(layout),
        max_tokens=max_tokens,
        model=pb.Model(name=checkpoint.name, config_digest=checkpoint.config_digest),
    )


class Membership:
    def __init__(self, coordinator: str) -> None:
        self._coordinator = coordinator
        self._changed = asyncio.Event()

    def changed(self) -> None:
        """Send the next heartbeat now, so that routing sees the new load."""
        self._changed.set()

    async def run(self, worker: pb.Worker, load: Callable[[], pb.Load]) -> None:
        warned = False
        async with grpc.aio.insecure_channel(self._coordinator, rpc.OPTIONS) as channel:
            stub = CoordinatorStub(channel)
            while True:
                try:
                    reply = await stub.Register(worker, timeout=_REGISTER_SECONDS)
                    if reply.HasField("refusal"):
                        raise ConfigError(
                            f"the coordinator at {self._coordinator} refused this worker: {reply.refusal}"
                        )
                    log.info("registered with the coordinator at %s", self._coordinator)
                    warned = False
                    await stub.Heartbeat(self._beats(worker.peer, load, reply.heartbeat_interval))
                except grpc.RpcError as error:
                    if not warned:
                        log.warning("waiting for the coordinator at %s (%s)", self._coordinator, error.code().name)
                    warned = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def _beats(self, peer: pb.Peer, load: Callable[[], pb.Load], interval: float) -> AsyncIterator[pb.Beat]:
        while True:
            self._changed.clear()
            yield pb.Beat(peer=peer, load=load())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._changed.wait()
