"""What processes hold. One that has exited holds nothing.

Shared memory is read from /proc, because psutil gives neither the inodes that tell segments of one name apart nor the
creators of System V segments.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

import psutil

_INODE_AND_SEGMENT = re.compile(r"\d+\s+/(?:memfd:|SYSV|dev/shm/).*")
_NAMED_SEGMENT = re.compile(r"/dev/shm/\S+$", re.MULTILINE)
_CREATOR_COLUMN = 4  # in /proc/sysvipc/shm


def process_tree(pid: int) -> list[int]:
    """A process, and then all that descend from it."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        descendants = []
    return [pid, *(process.pid for process in descendants)]


def private_bytes(pid: int) -> int:
    """Its RSS less files and shared memory, which moves as peers' pools are mapped, and is counted as segments."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - memory.shared


def descriptors(pid: int) -> int:
    try:
        return psutil.Process(pid).num_fds()
    except psutil.Error:
        return 0


def segments(pid: int) -> int:
    """How many distinct shared-memory objects it maps."""
    return len(set(_INODE_AND_SEGMENT.findall(_memory_maps(pid))))


def named_segments(pid: int) -> set[str]:
    """The paths of those that have one, since they could outlast it."""
    return set(_NAMED_SEGMENT.findall(_memory_maps(pid)))


def segments_left(pids: Collection[int], paths: Collection[str]) -> int:
    """How many still exist of the System V segments that these processes made, and of these named segments."""
    rows = Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
    system_v = [row for row in rows if int(row.split()[_CREATOR_COLUMN]) in pids]
    named = [path for path in paths if os.path.exists(path)]
    return len(system_v) + len(named)


def _memory_maps(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/maps").read_text(errors="replace")
    except OSError:
        return ""
