"""Decides which of a decode worker's requests hold blocks, and which run next. It does no I/O and runs no model.

Older requests come first throughout. A request is admitted with all the blocks its tokens need, or not at all. One
that then needs a block of a full pool preempts the youngest running request, or waits if that is itself; a preempted
request queues again and recomputes. So the oldest always advances.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from disagg.cache.paged import PagedCache, Table
from disagg.config.schema import DecodeConfig


class Phase(Enum):
    QUEUED = auto()
    AWAITING = auto()  # it holds blocks that a handoff may be writing, so it cannot be preempted
    RUNNING = auto()
    REMOVED = auto()


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    table: Table
    remote: bool  # whether a handoff is to fill its blocks when it is admitted
    phase: Phase = Phase.QUEUED
    preemptions: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.computed


R = TypeVar("R", bound=Request)


@dataclass(frozen=True)
class Step(Generic[R]):
    """The next `length` tokens of each request: one token of many, or a chunk of one."""

    requests: list[R]
    length: int

    def tokens(self) -> list[list[int]]:
        return [r.tokens[r.table.computed : r.table.computed + self.length] for r in self.requests]


class Scheduler(Generic[R]):
    def __init__(self, cache: PagedCache, config: DecodeConfig) -> None:
        self._cache, self._config = cache, config
        self.requests: list[R] = []
        self.preemptions = 0
        self._step: Step[R] | None = None
        self._chunk_is_due = False

    def admit(self) -> list[R]:
        """Give blocks to the queued requests that there is room for, and return them."""
        admitted = []
        holding = sum(request.phase is not Phase.QUEUED for request in self.requests)
        awaiting = len(self._in(Phase.AWAITING))
        for request in self._in(Phase.QUEUED):
            if request.remote and awaiting >= self._config.max_awaiting:
                continue
            length = len(request.tokens)
            if holding >= self._config.max_requests or not self._cache.claim(request.table, length - 1, length):
                break
            request.phase = Phase.AWAITING if request.remote else Phase.RUNNING
            holding, awaiting = holding + 1, awaiting + request.remote
            admitted.append(request)
        return admitted

    def start(self, request: R, received: int) -> None:
        """Its handoff is over, and has committed `received` tokens: none, if it failed."""
        if received:
            self._cache.advance(request.table, request.tokens, received)
        request.phase, request.remote = Phase.RUNNING, False

    def remove(self, request: R) -> None:
        """Its handoff must be done. If a step is using its blocks, they are freed when that ends."""
        if request.phase is not Phase.REMOVED:
            request.phase = Phase.REMOVED
            self.requests.remove(request)
            if self._step is None or request not in self._step.requests:
                self._cache.release(request.table)

    def begin_step(self) -> Step[R] | None:
        """Decode batches and prompt chunks take turns, so that neither starves the other."""
        turns = (self._chunk, self._batch) if self._chunk_is_due else (self._batch, self._chunk)
        self._step = turns[0]() or turns[1]()
        return self._step

    def end_step(self, step: Step[R]) -> None:
        self._step = None
        for request in step.requests:
            if request.phase is Phase.REMOVED:
                self._cache.release(request.table)
            else:
                self._cache.advance(request.table, request.tokens, request.table.computed + step.length)

    def _in(self, phase: Phase) -> list[R]:
        return [request for request in self.requests if request.phase is phase]

    def _batch(self) -> Step[R] | None:
        self._chunk_is_due = True
        requests = [request for request in self._in(Phase.RUNNING) if request.pending == 1 and self._grow(request, 1)]
        return Step(requests, 1) if requests else None

    def _chunk(self) -> Step[R] | None:
        self._chunk_is_due = False
        for request in self._in(Phase.RUNNING):
            if request.pending > 1 and self._grow(request, length := min(request.pending, self._config.chunk_tokens)):
                return Step([request], length)
        return None

    def _grow(self, request: R, length: int) -> bool:
        while request.phase is Phase.RUNNING:
            if self._cache.claim(request.table, request.table.computed, request.table.computed + length):
                return True
            if (youngest := self._in(Phase.RUNNING)[-1]) is request:
                break
            self._cache.release(youngest.table)
            youngest.phase = Phase.QUEUED
            youngest.preemptions += 1
            self.preemptions += 1
        return False
