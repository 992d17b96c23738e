"""Runs the probes that the registry asks for."""

import asyncio
import contextlib
import logging
import time

import grpc

from disagg.coordinator.registry import Registry, WorkerPair
from disagg.errors import DisaggError, PeerLostError
from disagg.net import rpc, wire
from disagg.v1.worker_pb2_grpc import MonitorStub

log = logging.getLogger(__name__)
AT_ONCE = 256
_POLL_SECONDS = 0.25  # for failed pairs to come due


class Prober:
    def __init__(self, registry: Registry, channels: rpc.Channels, stall_timeout: float) -> None:
        self._registry, self._channels, self._timeout = registry, channels, 4 * stall_timeout
        self._running: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._woken.clear()
                for pair in self._registry.begin_probes(time.monotonic(), AT_ONCE - len(self._running)):
                    self._running.add(task := tasks.create_task(self._probe(pair)))
                    task.add_done_callback(self._running.remove)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._registry.unproven else None):
                        await self._woken.wait()

    async def _probe(self, pair: WorkerPair) -> None:
        decode = pair.decode.worker.peer
        failure: DisaggError | None = None
        try:
            monitor = MonitorStub(self._channels.to(decode))
            reply = await monitor.Probe(pair.prefill.worker.peer, timeout=self._timeout)
            if reply.HasField("failure"):
                raise wire.decode_failure(reply.failure)
        except grpc.RpcError as error:
            failure = PeerLostError(f"{decode.id} does not answer at {decode.address}: {rpc.describe(error)}")
        except DisaggError as error:
            failure = error.with_traceback(None)
        if failure and not pair.failure and pair in self._registry.unproven:
            log.warning("%r and %r failed their probe: %r", pair.prefill.id, decode.id, str(failure))
        self._registry.end_probe(pair, failure, time.monotonic())
        self.wake()
