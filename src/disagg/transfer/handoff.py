"""What sending and receiving share: a walk through the state table that ends in one result."""

import asyncio
import itertools
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from disagg.contract.manifest import Manifest
from disagg.contract.slices import Ticket
from disagg.contract.states import TRANSITIONS, Event, State
from disagg.errors import ContractError, HandoffCancelledError, HandoffError, PeerLostError
from disagg.transfer.link import Link, Stream

log = logging.getLogger(__name__)
E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True)
class Receipt:
    """What one rank sent or received."""

    transport: str  # "shm", "tcp" or "rdma"; joined by "+" if its links differ
    kv_bytes: int
    state_bytes: int
    messages: int
    waited: float  # seconds from the destination's request until the source had computed everything
    elapsed: float  # seconds from then until the seal, or on the destination until the commit
    mapped: bool  # whether every byte was copied once, from the source's mapped pool

    @classmethod
    def _of(cls, manifest: Manifest, links: Sequence[Link], waited: float, elapsed: float) -> Self:
        is_state = [group.is_state for group in manifest.route.destination.groups]
        paths, total, state, messages = set(), 0, 0, 0
        for link in links:
            sizes = manifest.group_bytes(link.lane)
            paths.add(link.path.result())
            total, state = total + sum(sizes), state + sum(itertools.compress(sizes, is_state))
            messages += -(-sum(sizes) // link.framing.message_size)
        mapped = all(link.channel.mapped for link in links)
        return cls("+".join(sorted(paths)), total - state, state, messages, waited, max(0.0, elapsed), mapped)


def blame(error: BaseException) -> int:
    """Of several ranks' errors, the one with the least is the cause. A cancel is usually only another's echo."""
    return 0 if isinstance(error, ContractError) else 2 if isinstance(error, HandoffCancelledError) else 1


def _detached(error: E) -> E:
    """A copy with no traceback or cause, whose frames would keep links and tensors alive for as long as it is kept."""
    copy = type(error).__new__(type(error), *error.args)
    vars(copy).update(vars(error))
    return copy


class Handoff(ABC):
    """One side of one attempt. Its blocks belong to it until `done()`, whatever else happens.

    `wait()` or `await` gives its Receipt, or raises a HandoffError. Leaving a `with` block cancels it if it is still
    going, and waits until it is done. From then on it keeps no link or tensor alive.
    """

    def __init__(self, ticket: Ticket, lock: threading.RLock) -> None:
        self.ticket = ticket
        self._lock = lock
        self._pid = os.getpid()
        self._state = State.WAITING
        self._streams: set[Stream] = set()  # those that may still touch the blocks
        self._error: HandoffError | None = None
        self._result: Future[Receipt] = Future()
        self._result.set_running_or_notify_cancel()  # or a cancelled `await` would mark it done ahead of the fence
        self._result.add_done_callback(lambda _: self._let_go())

    def done(self) -> bool:
        return self._result.done()

    def wait(self, timeout: float | None = None) -> Receipt:
        """If `timeout` seconds pass first it raises the built-in TimeoutError, and the handoff goes on."""
        if self._is_inherited() and not self.done():
            raise PeerLostError(
                f"handoff {self.ticket.handoff_id} belongs to process {self._pid}, which forked this one"
            )
        error = self._result.exception(timeout)
        if error is not None:
            raise _detached(error)
        return self._result.result()

    def cancel(self, reason: str = "") -> bool:
        """True if it will now end in HandoffCancelledError; False if its outcome was settled already."""
        message = f"handoff {self.ticket.handoff_id} was cancelled" + (f": {reason}" if reason else "")
        if self._is_inherited():
            return False
        with self._lock:
            return self._fail(HandoffCancelledError(message, reason))

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """`callback` may run on one of the agent's threads, and must not block."""
        pending = [callback]  # a Future keeps its callbacks for ever, and with them all that they refer to
        self._result.add_done_callback(lambda _: pending.pop()(self))

    def __await__(self) -> Generator[Any, None, Receipt]:
        ended = Future[None]()
        ended.set_running_or_notify_cancel()
        self.add_done_callback(lambda _: ended.set_result(None))
        yield from asyncio.wrap_future(ended).__await__()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_inherited():
            self.cancel()
            self._result.exception()

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, in which the agent's threads do not run."""
        return os.getpid() != self._pid

    # All that follows runs with the agent's lock held.

    @abstractmethod
    def _stop(self, stream: Stream, error: HandoffError) -> None:
        """Make an open stream finish."""

    @abstractmethod
    def _let_go(self) -> None:
        """It is done. Drop what refers to links or to the engine, since the caller may keep this for ever."""

    def _move(self, event: Event) -> None:
        self._state = TRANSITIONS[self._state, event]

    def _fail(self, error: HandoffError) -> bool:
        if (self._state, Event.FAIL) not in TRANSITIONS:
            return False
        self._move(Event.FAIL)
        self._error = _detached(error)
        for stream in self._streams:
            self._stop(stream, error)
        self._abort_if_fenced()
        return True

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Turn any error into this handoff's result, so that nobody waits for ever."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, HandoffError):
                log.exception("handoff %r failed", self.ticket.handoff_id)
            with self._lock:
                self._fail(
                    error if isinstance(error, HandoffError) else HandoffError(f"{type(error).__name__}: {error}")
                )

    def _abort_if_fenced(self) -> None:
        if self._state is State.DRAINING and not self._streams:
            self._move(Event.FENCE)
            self._result.set_exception(self._error)

    def _on_lost(self, stream: Stream, error: HandoffError) -> None:
        self._streams.discard(stream)
        self._fail(error)
        self._abort_if_fenced()

    def _on_read(self, stream: Stream, size: int, checksum: int) -> None:
        raise PeerLostError("a stream was read that is not being sent")
