"""Runs the choices of one HTTP request side by side, and merges their tokens into one stream."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from disagg.config.schema import RecoveryConfig
from disagg.gateway.attempts import Attempts
from disagg.gateway.backend import Backend
from disagg.gateway.recovery import generate
from disagg.gateway.text import TextStream
from disagg.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class Delta:
    """One token of one choice."""

    index: int
    token: pb.Token
    text: str
    offset: int  # of the token, in the choice's text
    finish_reason: str | None


class Choices:
    """They start at once. The owner must call `cancel`, whatever happens."""

    def __init__(self, backend: Backend, config: RecoveryConfig, jobs: Sequence[tuple[Attempts, TextStream]]) -> None:
        self._backend, self._config = backend, config
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._run(index, *job)) for index, job in enumerate(jobs)]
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

    async def _run(self, index: int, attempts: Attempts, text: TextStream) -> None:
        def deliver(token: pb.Token) -> bool:
            offset, released = text.length, text.add(token.id, last=token.HasField("finish_reason"))
            reason = "stop" if text.stopped else token.finish_reason or None
            self._deltas.put_nowait(Delta(index, token, released, offset, reason))
            return reason is not None

        try:
            await generate(self._backend, attempts, self._config, deliver)
        except Exception as error:
            self._deltas.put_nowait(error)
