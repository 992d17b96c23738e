"""A folder on each machine for all that a trial cluster writes, which is gone with the cluster however that ends.

Stored blocks give prompts away. Every process that may write there holds a shared lock on the folder, and the last to
close it removes it. In case that one is killed, a sweeper process waits for the lock too. If the sweeper dies with the
others, as when a machine loses power, the next trial on that machine removes what was left.
"""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from disagg.errors import UnavailableError

_ID_DIGITS = 12  # few, as sockets' paths are limited to 107 bytes
_ANY_ID = _ID_DIGITS * "[0-9a-f]"  # as a glob
_STRAGGLER_SECONDS = 1.0


def new_scratch_id() -> str:
    return secrets.token_hex(_ID_DIGITS // 2)


class Scratch:
    """A process that inherits the descriptor `lock` keeps the folder in place as this object does."""

    def __init__(self, scratch_id: str) -> None:
        host_digest = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]
        prefix = f"disagg-{host_digest}-"  # machines may share a temporary directory, but not its locks
        temporary = Path(tempfile.gettempdir())
        for abandoned in temporary.glob(prefix + _ANY_ID):
            _remove(abandoned, wait=False)
        self.folder = temporary / f"{prefix}{scratch_id}"
        try:
            self.lock = _make_locked(self.folder)
        except OSError as error:
            raise UnavailableError(f"cannot make {self.folder}: {error.strerror}. TMPDIR moves it.") from None
        _start_sweeper(self.folder)

    def close(self) -> None:
        """Call it once the processes that inherited the lock have exited."""
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self.lock)


def _open_own(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_uid != os.getuid():
        os.close(descriptor)
        raise PermissionError(0, "another user owns it")
    return descriptor


def _is_in_place(folder: Path, descriptor: int) -> bool:
    """Whether `descriptor` is still `folder`, which may have been removed and made again during a wait for its lock."""
    try:
        return os.path.samestat(folder.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _make_locked(folder: Path) -> int:
    """Make the folder if need be, and return a descriptor that holds a shared lock on it."""
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        with contextlib.suppress(FileNotFoundError):
            lock = _open_own(folder)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if _is_in_place(folder, lock):
                return lock
            os.close(lock)
        if not folder.parent.is_dir():
            raise FileNotFoundError(0, "its parent is gone")


def _remove(folder: Path, *, wait: bool) -> None:
    """Remove the folder if no process holds its lock. With `wait`, wait for that."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        lock = _open_own(folder)
        stack.callback(os.close, lock)
        blocking_flag = 0 if wait else fcntl.LOCK_NB
        fcntl.flock(lock, fcntl.LOCK_EX | blocking_flag)
        if _is_in_place(folder, lock):
            shutil.rmtree(folder, ignore_errors=True)


def _start_sweeper(folder: Path) -> None:
    """Unlike the processes of net/children.py, the sweeper has to outlive this one."""
    subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(folder)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )


def _sweep(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to a whole job
    is_parent = os.fork() != 0  # the sweeper becomes an orphan, because Ray kills an actor's children
    if is_parent:
        return
    _remove(folder, wait=True)
    time.sleep(_STRAGGLER_SECONDS)  # a killed worker's other ranks hold no lock, and may finish a write
    _remove(folder, wait=True)


if __name__ == "__main__":
    _sweep(Path(sys.argv[1]))
