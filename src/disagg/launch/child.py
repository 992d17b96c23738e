"""One of the processes of `disagg up`, on this machine. launch/process.py is its other end."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Protocol

from disagg.config.loading import Loaded
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.launch.scratch import Scratch


class Process(Protocol):
    """Only `close` waits."""

    def signal(self, number: int) -> None: ...
    def exit_error(self) -> DisaggError | None:
        """Why it exited, if it has."""

    def close(self, deadline: float = 0.0) -> None:
        """Kill it, unless it exits by that time on the monotonic clock."""


def in_scratch(loaded: Loaded, scratch: Scratch) -> Loaded:
    return loaded.override({"store.path": str(scratch.folder / "store")}, "disagg verify")


class ChildProcess:
    """`name` is a command's, and for a worker also has its number. With `scratch`, it keeps its files there."""

    def __init__(self, name: str, loaded: Loaded, flags: Sequence[str] = (), scratch: Scratch | None = None) -> None:
        command, _, index = name.partition("-")
        self._name = name
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        environment = dict(os.environ)
        if scratch:
            environment["TMPDIR"] = str(scratch.folder)
            loaded = in_scratch(loaded, scratch)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "disagg", command, *(["--id", name] if index else []), *flags, "--launched"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._last_words,
            env=environment,
            pass_fds=[scratch.lock] if scratch else [],
            start_new_session=True,  # Ctrl-C is for the launcher, which stops them in its own time
        )
        self.pid = self._process.pid
        if self._process.stdin:  # not an argument, as it holds secrets
            self._process.stdin.write(loaded.model_dump_json().encode() + b"\n")

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def exit_error(self) -> DisaggError | None:
        if (code := self._process.poll()) is None:
            return None
        self._last_words.seek(0)
        message = self._last_words.read().decode(errors="replace").strip()
        if code == 2 and message:
            return ConfigError(message)
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}" if code else "stopped"
        return UnavailableError(f"{self._name} {ending}" + (f": {message}" if message else "."))

    def close(self, deadline: float = 0.0) -> None:
        with contextlib.suppress(BrokenPipeError), self._last_words, self._process:
            try:
                self._process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                self._process.kill()
