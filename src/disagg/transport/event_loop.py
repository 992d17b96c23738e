"""The one place where a fabric's channels are heard, and where other threads leave work to be done between events."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)
Handler = Callable[[int, int, int, int, bytes], None]  # takes an event, its stream, value, checksum and note
_LONGEST_WAIT_SECONDS = 1.0


class EventLoop:
    """It has no thread of its own. One thread at a time runs it, and any may use `call_soon` and `listen`."""

    def __init__(self, data_loop: Any) -> None:
        self.hub = data_loop.create_hub()
        self.channel_numbers = itertools.count()
        self._data_loop = data_loop
        self._handlers: dict[int, Handler] = {}  # by channel number
        self._actions: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._is_retired = False
        self._leftovers_lock = threading.Lock()

    def listen(self, channel_number: int, handler: Handler) -> None:
        self._handlers[channel_number] = handler

    def forget(self, channel_number: int) -> None:
        self._handlers.pop(channel_number, None)

    def call_soon(self, action: Callable[..., object], *arguments: object) -> None:
        """Actions run in the order in which they were given. They must not block."""
        self._actions.append((action, arguments))
        self._data_loop.wake(self.hub)
        if self._is_retired:
            self._run_leftovers()

    def run_once(self, seconds: float) -> None:
        """Wait up to that long for something to do, and do all that there is."""
        events = self._data_loop.next_events(self.hub, seconds)
        for _ in range(len(self._actions)):
            action, arguments = self._actions.popleft()
            try:
                action(*arguments)
            except Exception:
                log.exception("an action of the control loop failed")
        for channel_number, kind, stream, value, checksum, note in events:
            self._handlers[channel_number](kind, stream, value, checksum, note)

    def run_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.run_once(_LONGEST_WAIT_SECONDS)

    def retire(self) -> None:
        """Its thread is done with it. An action that comes later is run by whoever gives it, so that none is lost."""
        self._is_retired = True
        self._run_leftovers()

    def _run_leftovers(self) -> None:
        while self._actions and self._leftovers_lock.acquire(blocking=False):
            try:
                self.run_until(lambda: not self._actions and not self._handlers)
            finally:
                self._leftovers_lock.release()
