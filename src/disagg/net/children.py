"""Starting processes that must not outlive this one."""

import ctypes
import functools
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

_SET_PARENT_DEATH_SIGNAL = 1


def spawn(
    *arguments: str, environment: Mapping[str, str] | None = None
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run `python -m` with a socket as its standard input. It is to exit when the other end, given here, closes."""
    ours, theirs = socket.socketpair()
    with theirs:  # in a session of its own, since Ctrl-C is for its parent
        command = [sys.executable, "-P", "-m", *arguments]
        return subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, env=environment, start_new_session=True), ours


def stop_with_parent() -> Callable[[], object]:
    """A `preexec_fn` for a program that watches no socket. It must be started from the main thread."""
    return functools.partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM))
