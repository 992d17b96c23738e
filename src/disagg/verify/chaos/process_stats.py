"""What processes hold, read from /proc."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path


def process_tree(pid: int) -> list[int]:
    """A process and all that descend from it."""
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parents[int(entry.name)] = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
    found = [pid]
    for member in found:
        found += (child for child, parent in parents.items() if parent == member)
    return found


def private_bytes(pid: int) -> int:
    """Its RSS, less files and shared memory: that moves as peers' pools are mapped, and is counted as segments."""
    return sum(int(size) * 1024 for size in re.findall(r"RssAnon:\s+(\d+)", _read(pid, "status")))


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def segments(pid: int) -> int:
    """Distinct shared-memory objects that it maps."""
    return len(set(re.findall(r"\d+\s+/(?:memfd:|SYSV|dev/shm/).*", _read(pid, "maps"))))


def named_segments(pid: int) -> set[str]:
    """Those with a name, which could outlast it."""
    return set(re.findall(r"/dev/shm/\S+$", _read(pid, "maps"), re.MULTILINE))


def segments_left(pids: Collection[int], names: Collection[str]) -> int:
    """How many still exist of those that these processes made."""
    makers = [int(line.split()[4]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return sum(maker in pids for maker in makers) + sum(map(os.path.exists, names))


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:  # it has exited
        return ""
