"""Keeps a set of named processes running."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from disagg.launch.child import Process

STOP_SECONDS = 8.0  # from SIGINT to SIGKILL
_FIRST_PAUSE, _STEADY_SECONDS = 0.5, 60.0


@dataclass
class Backoff:
    """The pause before a restart doubles each time, until a process has stayed up for a minute."""

    started_at: float
    longest: float
    pause: float = 0.0
    restart_at: float | None = None

    def note_exit(self, now: float) -> None:
        earlier = self.pause if now - self.started_at < _STEADY_SECONDS else 0.0
        self.pause = min(self.longest, max(_FIRST_PAUSE, 2 * earlier))
        self.restart_at = now + self.pause


class Supervisor:
    """One thread uses it."""

    def __init__(self, spawn: Callable[[str], Process], say: Callable[[str], None], longest_pause: float) -> None:
        self._spawn, self._say, self._longest_pause = spawn, say, longest_pause
        self.children: dict[str, Process] = {}
        self._backoffs: dict[str, Backoff] = {}
        self._leaving: dict[str, float] = {}  # when each is to be killed

    def add(self, name: str) -> None:
        self.children[name], self._backoffs[name] = self._spawn(name), Backoff(time.monotonic(), self._longest_pause)

    def retire(self, name: str, drain_timeout: float) -> None:
        """It drains, and leaves `children` once it has exited."""
        self.children[name].signal(signal.SIGTERM)
        self._leaving[name] = time.monotonic() + drain_timeout + STOP_SECONDS

    def poll(self) -> None:
        """Notice processes that have exited, and start again those whose pause is over. Call it often."""
        for name, child in list(self.children.items()):
            now, backoff, ending = time.monotonic(), self._backoffs[name], child.exit_error()
            if name in self._leaving:
                if ending or now > self._leaving[name]:
                    del self._leaving[name], self._backoffs[name]
                    self.children.pop(name).close()
                    self._say(f"{name} has left")
            elif ending and backoff.restart_at is None:
                backoff.note_exit(now)
                self._say(f"{ending} Restarting {name} in {backoff.pause:g} s.")
            elif backoff.restart_at is not None and now >= backoff.restart_at:
                child.close()
                self.children[name], backoff.started_at, backoff.restart_at = self._spawn(name), now, None

    def close(self) -> None:
        for child in self.children.values():
            child.signal(signal.SIGINT)
            child.signal(signal.SIGCONT)
        deadline = time.monotonic() + STOP_SECONDS
        for child in self.children.values():
            child.close(deadline)
