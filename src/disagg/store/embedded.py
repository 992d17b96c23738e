"""A store in a folder, which the workers of one machine share: a file for each value, and its use as the file's time.

Readers take no lock, as a file is renamed into place whole. Writers take turns by a lock on the ledger, which has the
bytes in use. That is raised before a write, so a crash can only leave it too high, and each eviction counts it afresh.

The disk limits the store too. What the store uses and what is free add up to a figure that its own writes and evictions
do not change, so every writer derives the same limit from it (`_share`), for bytes and for inodes. A quota shows in
neither: there a write fails, and is tried again after an eviction.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from disagg.store.backend import UnwritableError

_PAGE = 4096
_KEPT = 0.9  # of its limit, by an eviction
_SPARED = 0.05  # of the disk is left free, up to these:
_SPARED_BYTES = 2**30
_SPARED_INODES = 1024
_FULL = (errno.ENOSPC, errno.EDQUOT)
_OURS = re.compile(r"[0-9a-f]{40}\.kv")  # nothing else in the folder is counted or removed


class _File(NamedTuple):
    used_at: int
    cost: int
    path: str


class EmbeddedBackend:
    def __init__(self, folder: Path, size: int, timeout: float) -> None:
        self._folder = folder
        self._draft = folder / "draft.tmp"
        self._size = size
        self._timeout = timeout
        self._unwritten = 0  # the size of the value that last failed to be written, until one is

    def check_loads(self) -> None:
        self.get({"is it there": 0})

    def check_saves(self) -> None:
        """It evicts nothing."""
        size = max(1, self._unwritten)
        with self._writing():
            try:
                with self._ledger():
                    if self._unwritten:
                        self._check_fits(_cost(size), self._files())
                    self._write_draft(bytes(size))
                    self._draft.unlink()
            except OSError as error:
                if error.errno not in _FULL or not self._files():  # else a save will make room
                    raise

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Later keys are marked as older, so that a prefix's end is evicted before its start."""
        now = time.time_ns()
        return [_touch(self._path(key), now - place) for place, key in enumerate(keys)]

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        return [_read(self._path(key), size + 1) for key, size in sizes.items()]

    def put(self, values: Mapping[str, bytes]) -> int:
        with self._writing():
            waiting = deque(
                (self._path(key), value)
                for key, value in values.items()
                if _cost(len(value)) <= self._size and not os.path.exists(self._path(key))
            )
            count = len(waiting)
            kept = _KEPT
            while waiting:
                before = len(waiting)
                try:
                    self._write_all(waiting)
                except OSError as error:
                    if error.errno not in _FULL:
                        raise
                    kept = _KEPT if len(waiting) < before else kept * kept
                    if not self._shrink(kept):
                        raise
            return count

    def remove(self, keys: Sequence[str]) -> None:
        with self._writing():
            for key in keys:
                Path(self._path(key)).unlink(missing_ok=True)

    def close(self) -> None:
        """It holds nothing between calls."""

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()[:40]}.kv"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnwritableError(f"{self._folder} cannot be written: {error.strerror}") from None

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        ledger = os.open(self._folder / "ledger", os.O_RDWR | os.O_CREAT, 0o600)
        give_up_at = time.monotonic() + self._timeout
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > give_up_at:
                    raise UnwritableError(f"another process has {self._folder} locked")
                time.sleep(0.002)
            yield ledger
        finally:
            os.close(ledger)

    def _write_all(self, waiting: deque[tuple[str, bytes]]) -> None:
        """Each path and value leaves `waiting` once it is in the store."""
        with self._ledger() as ledger:
            record = os.pread(ledger, 8, 0)
            used = int.from_bytes(record) if len(record) == 8 else _total(self._files())
            while waiting:
                path, value = waiting[0]
                if not os.path.exists(path):  # another writer may have had the lock first
                    self._unwritten = len(value)
                    cost = _cost(len(value))
                    if not self._has_room(used, cost):
                        used = self._make_room(cost)
                    used += cost
                    os.pwrite(ledger, used.to_bytes(8), 0)
                    self._write_draft(value)
                    self._draft.rename(path)
                    self._unwritten = 0
                waiting.popleft()

    def _write_draft(self, value: bytes) -> None:
        try:
            with open(self._draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(value)
        except OSError:
            self._draft.unlink(missing_ok=True)
            raise

    def _has_room(self, used: int, cost: int) -> bool:
        """Without listing the folder. False only means that it must be listed."""
        disk = os.statvfs(self._folder)
        has_inodes = not disk.f_files or disk.f_favail > _SPARED_INODES
        return has_inodes and used + cost <= self._most_bytes(disk, used)

    def _most_bytes(self, disk: os.statvfs_result, used: int) -> int:
        free = disk.f_bavail * disk.f_frsize
        return min(self._size, _share(used, free, disk.f_blocks * disk.f_frsize, _SPARED_BYTES))

    def _check_fits(self, cost: int, files: list[_File]) -> None:
        disk = os.statvfs(self._folder)
        if cost > self._most_bytes(disk, _total(files)) or _most_files(disk, len(files)) < 1:
            raise UnwritableError(f"the disk that holds {self._folder} is full")

    def _make_room(self, cost: int) -> int:
        """For one more value. It returns the bytes that are left in use."""
        files = self._files()
        self._check_fits(cost, files)
        disk = os.statvfs(self._folder)
        used = _total(files)
        most_bytes = self._most_bytes(disk, used)
        most_files = _most_files(disk, len(files))
        if used + cost <= most_bytes and len(files) < most_files:
            return used
        return _evict(files, min(int(most_bytes * _KEPT), most_bytes - cost), int(most_files * _KEPT))

    def _shrink(self, kept: float) -> bool:
        """Whether there was anything to evict. It needs no lock, as it can only leave the ledger too high."""
        files = self._files()
        _evict(files, int(_total(files) * kept), len(files))
        return bool(files)

    def _files(self) -> list[_File]:
        files = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append(_File(status.st_mtime_ns, _cost(status.st_size), entry.path))
        return files


def _touch(path: str, used_at: int) -> bool:
    """Whether the file exists."""
    try:
        os.utime(path, ns=(used_at, used_at))
    except FileNotFoundError:
        return False
    except OSError:  # it is read-only, or another user's
        return Path(path).exists()
    return True


def _read(path: str, most: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(most)
    except FileNotFoundError:
        return None


def _share(used: int, free: int, total: int, most_spared: int) -> int:
    """The bytes or inodes that the store may have: all that others have left but a reserve, and at least half of it."""
    if not total:  # the file system does not count them
        return sys.maxsize
    left = used + free
    return max(left - min(int(total * _SPARED), most_spared), left // 2)


def _most_files(disk: os.statvfs_result, count: int) -> int:
    return _share(count, disk.f_favail, disk.f_files, _SPARED_INODES)


def _evict(files: list[_File], most_bytes: int, most_files: int) -> int:
    """The least recently used go first. It returns the bytes that are left."""
    used = _total(files)
    count = len(files)
    for file in sorted(files):
        if used <= most_bytes and count <= most_files:
            break
        Path(file.path).unlink(missing_ok=True)
        used -= file.cost
        count -= 1
    return used


def _total(files: list[_File]) -> int:
    return sum(file.cost for file in files)


def _cost(size: int) -> int:
    """Even an empty file counts, so that evicting bytes always evicts something."""
    return max(1, -(-size // _PAGE)) * _PAGE
