"""A digest of files' bytes, which a machine works out once.

It is recorded under a name made from the files' identities. Writing to a file moves its change time, which no program
can set back, so a record is never found for other bytes. The record is also the lock on which the other ranks and
workers wait while one reads the files.
"""

import contextlib
import fcntl
import functools
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from disagg.config.schema import cache_folder

log = logging.getLogger(__name__)
_DIGEST = re.compile(rb"[0-9a-f]{32}\n")
_READ_BYTES = 4 * 2**20
_SAMPLES = 4  # of each file
_SAMPLE_BYTES = 4096
_FINE_TICK = 0.05  # seconds within which a file system may give two writes one time
_COARSE_TICK = 2.0


def digest_files(paths: Sequence[Path]) -> str:
    """XXH3-128 of their bytes, end to end. The store's keys include it, so it must stay as it is."""
    identity = _identify(paths)
    with _locked_record(identity) as record:
        if record is None:
            return _read_whole(paths)
        recorded = _read_record(record)
        if recorded:
            return recorded
        _wait_one_tick(paths)
        digest = _read_whole(paths)
        if _identify(paths) == identity:
            try:
                os.pwrite(record, f"{digest}\n".encode(), 0)
            except OSError as error:
                _warn_unrecorded(error)
        return digest


def _read_whole(paths: Sequence[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            for piece in iter(functools.partial(file.read, _READ_BYTES), b""):
                digest.update(piece)
    return digest.hexdigest()


def _identify(paths: Sequence[Path]) -> str:
    """It has a few of their bytes too, as two read-only images may give their files the same inodes and times."""
    identity = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            facts = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            identity.update(repr(facts).encode())
            for sample in range(1, _SAMPLES + 1):
                identity.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * sample // (_SAMPLES + 1)))
    return identity.hexdigest()


def _wait_one_tick(paths: Sequence[Path]) -> None:
    """After this, any write gives a file a later change time than it had."""
    has_whole_seconds = any(path.stat().st_ctime_ns % 10**9 == 0 for path in paths)
    time.sleep(_COARSE_TICK if has_whole_seconds else _FINE_TICK)


@contextlib.contextmanager
def _locked_record(identity: str) -> Iterator[int | None]:
    """Its descriptor, or None if there can be no record."""
    try:
        record = _open_record(cache_folder() / "weight-digests-v1" / identity)
    except (OSError, RuntimeError) as error:  # the latter for a user with no home folder
        _warn_unrecorded(error)
        record = None
    if record is None:
        yield None
        return
    try:
        with contextlib.suppress(OSError):  # on a file system with no locks, each process reads for itself
            fcntl.flock(record, fcntl.LOCK_EX)
        yield record
    finally:
        os.close(record)


def _open_record(path: Path) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    except OSError:
        if not os.path.exists(path):
            raise
    return os.open(path, os.O_RDONLY)


def _read_record(record: int) -> str | None:
    """None unless it was written whole."""
    content = os.pread(record, 33, 0)
    return content.decode().strip() if _DIGEST.fullmatch(content) else None


def _warn_unrecorded(error: Exception) -> None:
    remedy = "Set XDG_CACHE_HOME to a folder that can be written, or name them with model.weights."
    log.warning("the weights are hashed at every start, as their digest cannot be kept (%s). %s", error, remedy)
