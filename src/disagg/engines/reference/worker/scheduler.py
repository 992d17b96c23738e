"""Decides which of a decode worker's requests hold blocks, and which run next. It does no I/O and runs no model.

Older requests come first throughout. A request is admitted with all the blocks its tokens need, or not at all. One
that then needs a block of a full pool preempts the youngest running request, or waits if that is itself; a preempted
request queues again and recomputes what is no longer cached. So the oldest always advances. Drafts never preempt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from disagg.config.schema import DecodeConfig
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.worker.drafter import NgramDrafter


class Phase(Enum):
    QUEUED = auto()
    AWAITING = auto()  # it holds blocks that a handoff may be writing, so it cannot be preempted
    RUNNING = auto()
    REMOVED = auto()


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    table: BlockTable
    remote: bool  # whether a handoff is to fill its blocks when it is admitted
    max_length: int  # of the prompt and the output together
    phase: Phase = Phase.QUEUED
    preemptions: int = 0
    drafter: NgramDrafter | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.computed


R = TypeVar("R", bound=Request)


@dataclass(frozen=True)
class ScheduledStep(Generic[R]):
    """The next token of many requests, each followed by its drafts if `drafted`, or a chunk of one."""

    requests: list[R]
    tokens: list[list[int]]
    drafted: bool = False


class Scheduler(Generic[R]):
    def __init__(self, cache: PagedCache, config: DecodeConfig) -> None:
        self._cache, self._config = cache, config
        self.requests: list[R] = []
        self.preemptions = 0
        self._step: ScheduledStep[R] | None = None
        self._chunk_is_due = False

    def add(self, request: R) -> None:
        if speculative := self._config.speculative:
            request.drafter = NgramDrafter(speculative.min_match)
        self.requests.append(request)

    def admit(self) -> list[R]:
        """Give blocks to the queued requests that there is room for, and return them."""
        admitted = []
        holding = sum(request.phase is not Phase.QUEUED for request in self.requests)
        awaiting = len(self._in(Phase.AWAITING))
        for request in self._in(Phase.QUEUED):
            if request.remote and awaiting >= self._config.max_awaiting:
                continue
            length, table = len(request.tokens), request.table
            stop = length + self._most_drafts(request) * request.remote
            if holding >= self._config.max_requests:
                break
            if not self._cache.admit(table, request.tokens, length - 1, stop, receiving=request.remote):
                break
            request.phase = Phase.AWAITING if request.remote else Phase.RUNNING
            holding, awaiting = holding + 1, awaiting + request.remote
            admitted.append(request)
        return admitted

    def start(self, request: R, received: int) -> None:
        """Its handoff is over, and has committed `received` tokens. If none, it queues to compute them itself."""
        if received:
            self._cache.commit(request.table, request.tokens, received)
        else:
            self._cache.release(request.table)
        request.phase, request.remote = Phase.RUNNING if received else Phase.QUEUED, False

    def remove(self, request: R) -> None:
        """Its handoff must be done. If a step is using its blocks, they are freed when that ends."""
        if request.phase is not Phase.REMOVED:
            request.phase = Phase.REMOVED
            self.requests.remove(request)
            if self._step is None or request not in self._step.requests:
                self._cache.release(request.table)

    def begin_step(self) -> ScheduledStep[R] | None:
        """Decode batches and prompt chunks take turns, so that neither starves the other."""
        turns = (self._chunk, self._batch) if self._chunk_is_due else (self._batch, self._chunk)
        self._step = turns[0]() or turns[1]()
        return self._step

    def end_step(self, step: ScheduledStep[R], outputs: Sequence[list[int] | None]) -> None:
        """Each request's new tokens, all but the last of them accepted drafts. None if it failed, which removes it."""
        self._step = None
        for request, row, new in zip(step.requests, step.tokens, outputs, strict=True):
            if request.phase is Phase.REMOVED:
                self._cache.release(request.table)
            elif new is None:
                self.remove(request)
            else:
                request.tokens += new
                computed = request.table.computed + len(new if step.drafted else row)
                self._cache.advance(request.table, request.tokens, computed, drafted=step.drafted)

    def _in(self, phase: Phase) -> list[R]:
        return [request for request in self.requests if request.phase is phase]

    def _most_drafts(self, request: R) -> int:
        return max(0, min(self._config.drafts, request.max_length - len(request.tokens) - 1))

    def _batch(self) -> ScheduledStep[R] | None:
        self._chunk_is_due = True
        requests = [r for r in self._in(Phase.RUNNING) if r.pending == 1 and self._grow(r, len(r.tokens))]
        rows = [request.tokens[-1:] + self._drafts(request) for request in requests]
        return ScheduledStep(requests, rows, self._config.drafts > 0) if requests else None

    def _drafts(self, request: R) -> list[int]:
        drafts = request.drafter.propose(request.tokens, self._most_drafts(request)) if request.drafter else []
        length = len(request.tokens)
        return drafts if drafts and self._cache.claim(request.table, length - 1, length + len(drafts)) else []

    def _chunk(self) -> ScheduledStep[R] | None:
        self._chunk_is_due = False
        for request in (request for request in self._in(Phase.RUNNING) if request.pending > 1):
            stop = self._cache.chunk_end(request.table, len(request.tokens), self._config.chunk_tokens)
            if self._grow(request, stop):
                return ScheduledStep([request], [request.tokens[request.table.computed : stop]])
        return None

    def _grow(self, request: R, stop: int) -> bool:
        while request.phase is Phase.RUNNING:
            if self._cache.claim(request.table, request.table.computed, stop):
                return True
            if (youngest := self._in(Phase.RUNNING)[-1]) is request:
                break
            self._cache.release(youngest.table)
            youngest.phase = Phase.QUEUED
            youngest.preemptions += 1
            self.preemptions += 1
        return False
