"""What sending and receiving share: a walk through the state table that ends in one result.

Theory of operation. All that is known of a handoff is in its `HandoffState`, which only the agent's control loop
touches, so nothing here takes a lock. Engines' calls, links' events and timers reach it as steps. A step never blocks:
what may, such as a pin or the coordinator, runs aside, and its outcome is another step.

A cancel alone must be answered without the loop. So before it seals or commits, the loop decides the result, and gives
way if a cancel has decided it first.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from disagg.contract.slices import Ticket
from disagg.contract.states import TRANSITIONS, Event, State
from disagg.errors import HandoffError
from disagg.transfer.link import Stream, StreamOwner
from disagg.transfer.result import HandoffResult, Receipt, detached
from disagg.transfer.runtime import Runtime

log = logging.getLogger(__name__)


class HandoffState(StreamOwner, ABC):
    def __init__(self, ticket: Ticket, result: HandoffResult, runtime: Runtime) -> None:
        self.ticket = ticket
        self.state = State.WAITING
        self.error: HandoffError | None = None
        self.streams: list[Stream] = []  # those that may still touch the blocks
        self._runtime = runtime
        self._result = result
        result.apply = self.apply

    @property
    def is_live(self) -> bool:
        """Whether it has neither failed nor ended."""
        return (self.state, Event.FAIL) in TRANSITIONS

    def apply(self, step: Callable[..., None], *arguments: object) -> None:
        """Call `step`, a method of this, if it is live. Any error becomes the result, so that nobody waits for ever."""
        if self.is_live:
            try:
                step(self, *arguments)
            except Exception as error:
                self.fail(as_handoff_error(self.ticket, error))

    def fail(self, error: HandoffError) -> None:
        if not self.is_live:
            return
        self._move(Event.FAIL)
        error = detached(error)
        self.error = self._result.decide(error) or error
        for stream in self.streams:
            self._stop(stream, self.error)
        self._abort_if_fenced()

    def on_lost(self, stream: Stream, error: HandoffError) -> None:
        self.streams.remove(stream)
        self.fail(error)
        self._abort_if_fenced()

    @abstractmethod
    def _stop(self, stream: Stream, error: HandoffError) -> None:
        """Make an open stream finish."""

    @abstractmethod
    def _end(self, value: Receipt | HandoffError) -> None:
        """Give up what it holds, and publish the result."""

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]

    def _decide_success(self) -> None:
        """Raises the error of a cancel that came first. No later one is accepted."""
        cancel = self._result.decide(None)
        if cancel is not None:
            raise detached(cancel)

    def _abort_if_fenced(self) -> None:
        if self.state is State.DRAINING and not self.streams:
            assert self.error is not None
            self._move(Event.FENCE)
            self._end(self.error)

    def _call_aside(self, work: Callable[[], object], then: Callable[..., None]) -> None:
        """Do `work`, which may block, off the loop. Unless it raises, `then` is the step that follows."""

        def job() -> None:
            try:
                work()
            except BaseException as error:
                self._runtime.call_soon(self.fail, as_handoff_error(self.ticket, error))
            else:
                self._runtime.call_soon(self.apply, then)

        self._runtime.call_aside(job)


def as_handoff_error(ticket: Ticket, error: BaseException) -> HandoffError:
    if isinstance(error, HandoffError):
        return error
    log.error("handoff %r failed", ticket.handoff_id, exc_info=error)
    return HandoffError(f"{type(error).__name__}: {error}")
