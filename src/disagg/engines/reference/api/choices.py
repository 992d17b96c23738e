"""Runs the choices of one HTTP request side by side, and merges their tokens into one stream."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from disagg.config.schema import RecoveryConfig
from disagg.engines.reference.api.outputs import Delta, OutputProcessor
from disagg.gateway.attempts import Attempts
from disagg.gateway.cluster_client import ClusterClient
from disagg.gateway.recovery import generate
from disagg.v1 import worker_pb2 as pb


class Choices:
    """They start at once. The owner must call `cancel`, whatever happens."""

    def __init__(
        self, cluster: ClusterClient, config: RecoveryConfig, jobs: Sequence[tuple[Attempts, OutputProcessor]]
    ) -> None:
        self._cluster, self._config = cluster, config
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._run(attempts, processor)) for attempts, processor in jobs]
        self._unfinished = len(jobs)

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        if isinstance(delta := await self._deltas.get(), Exception):
            raise delta
        self._unfinished -= delta.finish_reason is not None
        return delta

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _run(self, attempts: Attempts, processor: OutputProcessor) -> None:
        def deliver(token: pb.Token) -> bool:
            for delta in processor.add(token):
                self._deltas.put_nowait(delta)
            return processor.finished

        try:
            await generate(self._cluster, attempts, self._config, deliver)
        except Exception as error:
            self._deltas.put_nowait(error)
