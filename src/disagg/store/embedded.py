"""A store in a folder, which the workers of one machine share: a file for each value, and its use as the file's time.

Readers take no lock, as a file is renamed into place whole. Writers take turns by a lock on the ledger, which has the
bytes in use. That is raised before a write, so a crash can only leave it too high, and each eviction counts it afresh.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from disagg.store.backend import StoreError

_PAGE = 4096
_KEPT = 0.9  # of its size, by an eviction
_OURS = re.compile(r"[0-9a-f]{40}\.kv")  # nothing else in the folder is counted or removed


class EmbeddedBackend:
    def __init__(self, folder: Path, size: int, timeout: float) -> None:
        self._folder, self._size, self._timeout = folder, size, timeout

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Later keys are marked as older, so that a prefix's end is evicted before its start."""
        now, found = time.time_ns(), []
        for place, key in enumerate(keys):
            try:
                os.utime(self._path(key), ns=(now, now - place))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        def read(key: str, size: int) -> bytes | None:
            with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb") as file:
                return file.read(size + 1)
            return None

        return list(map(read, sizes, sizes.values()))

    def put(self, values: Mapping[str, bytes]) -> int:
        taken, draft = 0, self._folder / "draft.tmp"
        with self._ledger() as ledger:
            used = int.from_bytes(record) if len(record := os.pread(ledger, 8, 0)) == 8 else self._evict(self._size)
            for key, value in values.items():
                if (cost := _cost(len(value))) > self._size or os.path.exists(path := self._path(key)):
                    continue
                if used + cost > self._size:
                    used = self._evict(min(int(self._size * _KEPT), self._size - cost))
                os.pwrite(ledger, (used := used + cost).to_bytes(8), 0)
                with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(value)
                draft.rename(path)
                taken += 1
        return taken

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            Path(self._path(key)).unlink(missing_ok=True)

    def close(self) -> None:
        """It holds nothing between calls."""

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()[:40]}.kv"

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        ledger, give_up_at = (
            os.open(self._folder / "ledger", os.O_RDWR | os.O_CREAT, 0o600),
            time.monotonic() + self._timeout,
        )
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > give_up_at:
                    raise StoreError(f"another process has {self._folder} locked")
                time.sleep(0.002)
            yield ledger
        finally:
            os.close(ledger)

    def _evict(self, most: int) -> int:
        """The bytes that are left."""
        files = []
        for entry in (entry for entry in os.scandir(self._folder) if _OURS.fullmatch(entry.name)):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, _cost(entry.stat().st_size), entry.path))
        used = sum(cost for _, cost, _ in files)
        for _, cost, path in sorted(files):
            if used <= most:
                break
            Path(path).unlink(missing_ok=True)
            used -= cost
        return used


def _cost(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
