"""What an engine holds of a handoff. Its methods only leave work for the control loop, or read the result."""

import asyncio
import functools
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self

from disagg.contract.slices import Ticket
from disagg.errors import ContractError, HandoffCancelledError, HandoffError, PeerLostError
from disagg.transfer.handoff_state import HandoffState
from disagg.transfer.result import HandoffResult, detached
from disagg.transfer.result import Receipt as Receipt


def blame(error: BaseException) -> int:
    """Of several ranks' errors, the one with the least is the cause. A cancel is usually only another's echo."""
    if isinstance(error, ContractError):
        return 0
    if isinstance(error, HandoffCancelledError):
        return 2
    return 1


class Handoff:
    """One side of one attempt. Its blocks belong to it until `done()`, whatever else happens.

    `wait()` or `await` gives its Receipt, or raises a HandoffError. Leaving a `with` block cancels it if it is still
    going, and waits until it is done. From then on it keeps no link or tensor alive.
    """

    def __init__(self, ticket: Ticket, result: HandoffResult) -> None:
        self.ticket = ticket
        self._result = result
        self._pid = os.getpid()

    def done(self) -> bool:
        return self._result.value is not None

    def wait(self, timeout: float | None = None) -> Receipt:
        """If `timeout` seconds pass first it raises the built-in TimeoutError, and the handoff goes on."""
        if self._is_inherited() and not self.done():
            raise PeerLostError(
                f"handoff {self.ticket.handoff_id} belongs to process {self._pid}, which forked this one"
            )
        value = self._result.wait(timeout)
        if value is None:
            raise TimeoutError(f"handoff {self.ticket.handoff_id} is still going")
        if isinstance(value, HandoffError):
            raise detached(value)
        return value

    def cancel(self, reason: str = "") -> bool:
        """True if it will now end in HandoffCancelledError; False if its outcome was settled already."""
        message = f"handoff {self.ticket.handoff_id} was cancelled" + (f": {reason}" if reason else "")
        error = HandoffCancelledError(message, reason)
        if self._is_inherited() or self._result.decide(error) is not error:
            return False
        self._enqueue(HandoffState.fail, error)
        return True

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """`callback` runs on one of the agent's threads, or at once if this is done.

        It may block or call any agent, and delays only this handoff's later callbacks.
        """
        self._result.add_callback(functools.partial(callback, self))

    def __await__(self) -> Generator[Any, None, Receipt]:
        ended = Future[None]()
        ended.set_running_or_notify_cancel()  # or a cancelled `await` would cancel it
        self.add_done_callback(lambda _: ended.set_result(None))
        yield from asyncio.wrap_future(ended).__await__()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_inherited():
            self.cancel()
            self._result.wait()

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, in which the agent's threads do not run."""
        return os.getpid() != self._pid

    def _enqueue(self, step: Callable[..., None], *arguments: object) -> None:
        if not self._is_inherited():
            self._result.enqueue(step, *arguments)
