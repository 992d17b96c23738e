"""Starting processes that must not outlive this one. Parent and child talk over a `Pipe`, on the child's stdin."""

import ctypes
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping

_SET_PARENT_DEATH_SIGNAL = 1


def spawn(
    *arguments: str, environment: Mapping[str, str] | None = None, pass_fds: Collection[int] = ()
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run `python -m` with a socket as its standard input. It is to exit when the other end, given here, closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            stdin=theirs.fileno(),
            stdout=2,
            env=environment,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C is for its parent, which stops it in its own time
        )
    return process, ours


def parent_socket() -> socket.socket:
    """In a process that `spawn` started, its end of the socket."""
    return socket.socket(fileno=os.dup(0))


def on_parent_exit(action: Callable[[], object]) -> None:
    """In a process that `spawn` started, have a thread call `action` when the parent exits or closes its end."""

    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(0, select.POLLRDHUP)
        hang_up.poll()
        action()

    threading.Thread(target=watch, name="disagg-parent", daemon=True).start()


def stop_with_parent() -> Callable[[], object]:
    """A `preexec_fn` for a program that watches no socket. It must be started from the main thread."""
    return functools.partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM))
