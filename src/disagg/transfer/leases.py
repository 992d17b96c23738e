"""Keeps handoffs from timing out while an engine's thread is too busy to renew them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from disagg.contract.slices import Ticket
from disagg.errors import ConfigError, PeerLostError
from disagg.transfer.agent import Agent
from disagg.transfer.send import Send

_RENEWALS_PER_LEASE = 6
_SHORTEST_INTERVAL = 0.05  # seconds; a peer may name the duration


@dataclass
class _Lease:
    renew: Callable[[], None]
    interval: float
    due: float


class Leases:
    """Renews each lease from a thread of its own, until it is dropped. It is thread-safe.

    A lease's `duration` is the `queue_timeout` of the source's agent, in seconds.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._leases: dict[Ticket, _Lease] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="disagg-leases", daemon=True)
        self._thread.start()

    def keep(self, ticket: Ticket, source: str | Sequence[str], duration: float) -> None:
        """On a destination: have `source` hold this handoff until `drop`, which goes with `receive` or `decline`."""
        self._start(ticket, functools.partial(self._agent.renew, ticket, source), duration)

    def keep_send(self, send: Send, duration: float) -> None:
        """On a source: keep `send` from timing out until `drop`, or until it is done."""
        if not send.done():  # one that was refused has the ticket of another, whose lease must go on
            self._start(send.ticket, send.renew, duration)
            send.add_done_callback(lambda _: self.drop(send.ticket))

    def drop(self, ticket: Ticket) -> None:
        """Stop renewing, if it was being renewed. The lease then runs out from its last renewal."""
        with self._changed:
            self._leases.pop(ticket, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._leases.clear()
            self._changed.notify()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, ticket: Ticket, renew: Callable[[], None], duration: float) -> None:
        if not duration > 0:
            raise ConfigError(f"a lease's duration must be above 0 seconds, and is {duration}")
        renew()  # here, where the caller sees an error
        interval = max(_SHORTEST_INTERVAL, duration / _RENEWALS_PER_LEASE)
        with self._changed:
            self._leases[ticket] = _Lease(renew, interval, time.monotonic() + interval)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            due = self._wait_until_due()
            if not due:
                return
            for lease in due:
                with contextlib.suppress(PeerLostError):  # the agent has been closed
                    lease.renew()

    def _wait_until_due(self) -> list[_Lease]:
        """Empty once closed. They are renewed without the lock, which the agent takes under its own."""
        with self._changed:
            while not self._is_closed:
                now = time.monotonic()
                due = [lease for lease in self._leases.values() if lease.due <= now]
                for lease in due:
                    lease.due = now + lease.interval
                if due:
                    return due
                waits = [lease.due - now for lease in self._leases.values()]
                self._changed.wait(min([*waits, threading.TIMEOUT_MAX]))
        return []
