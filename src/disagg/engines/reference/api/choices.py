"""Runs the choices of one HTTP request side by side, and merges their tokens into one stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from disagg.engines.interface import Assignment
from disagg.engines.reference.api.outputs import Delta, OutputProcessor
from disagg.engines.reference.api.tokens import Sampling

_DELTAS_PER_TURN = 16


@dataclass(frozen=True)
class Choice:
    """One answer to one prompt."""

    index: int
    prompt: list[int]
    cache_salt: str
    sampling: Sampling
    output: OutputProcessor
    assignment: Assignment | None  # its request's, if that came from a gateway


class ChoiceTasks:
    """Iterating gives the deltas until every task has ended, or raises the first error.

    The owner must call `cancel`, whatever happens.
    """

    def __init__(self) -> None:
        self.ended = asyncio.Future[None]()  # once the last task has released what it held
        self._deltas: asyncio.Queue[Delta | BaseException | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None], release: Callable[[], None]) -> None:
        """`release` is called when `work` ends, even if it is cancelled before it begins."""

        def finish(task: asyncio.Task[None]) -> None:
            release()
            self._tasks.remove(task)
            if not task.cancelled() and task.exception() is not None:
                self._deltas.put_nowait(task.exception())
            if not self._tasks:
                self._deltas.put_nowait(None)
                self.ended.set_result(None)

        task = asyncio.create_task(work)
        task.add_done_callback(finish)
        self._tasks.add(task)

    def put(self, delta: Delta) -> None:
        self._deltas.put_nowait(delta)

    def abort(self, error: Exception) -> None:
        """The reader gets `error` at once, although a task may take until the end of a step to stop."""
        self._deltas.put_nowait(error)
        self.cancel()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self

    async def __anext__(self) -> Delta:
        if self._deltas.qsize() % _DELTAS_PER_TURN == _DELTAS_PER_TURN - 1:
            await asyncio.sleep(0)  # or a long backlog would keep the event loop to itself
        delta = await self._deltas.get()
        if delta is None:
            raise StopAsyncIteration
        if isinstance(delta, BaseException):
            raise delta
        return delta
