"""Memory that another process on this machine can map, so that a handoff takes one copy rather than two.

A segment is a sealed memfd. It takes no room in /dev/shm, cannot shrink under a reader, and is gone with the last
process that maps it. Peers map it read-only, through /proc, which works for the same user in the same PID namespace.
Where Linux allows (6.1 and later) it has huge pages, which speeds up a scattered copy by about a quarter.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_PREFIX = "disagg-pool-"
_HUGE_PAGE = 2 * 2**20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

# Python's own mmap cannot choose its address, and huge pages need an aligned one.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
Bytes = ctypes.Array[ctypes.c_char]


@dataclass(frozen=True)
class MemorySegment:
    pid: int
    descriptor: int
    name: str  # random, so that it tells this segment from whatever has the same numbers on another machine
    address: int  # in its owner
    size: int


_live: dict[str, MemorySegment] = {}


def create(size: int) -> Bytes:
    """`size` zero bytes, all resident. Raises OSError if they are not to be had."""
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        raise OSError(errno.ENOMEM, "it is more memory than this machine has")
    name = secrets.token_hex(16)
    descriptor = os.memfd_create(_PREFIX + name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        memory = _map_aligned(descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE, 0)
    except OSError:
        os.close(descriptor)
        raise
    view = np.frombuffer(memoryview(memory), np.uint8)
    view[::_HUGE_PAGE] = 0  # a range with no page at all is not collapsed
    _libc.madvise(memory, size, _MADV_COLLAPSE)
    view[:: mmap.PAGESIZE] = 0
    _live[name] = MemorySegment(os.getpid(), descriptor, name, ctypes.addressof(memory), size)
    weakref.finalize(memory, lambda: os.close(_live.pop(name).descriptor))
    return memory


def holding(addresses: Iterable[int]) -> list[MemorySegment]:
    """This process's segments that hold `addresses`, or none unless they hold them all."""
    live = list(_live.values())
    found = [next((s for s in live if 0 <= address - s.address < s.size), None) for address in addresses]
    return [] if None in found else list(dict.fromkeys(filter(None, found)))


class Mapping:
    """A peer's segments, mapped for as long as this lives. Raises OSError if one cannot be."""

    def __init__(self, segments: Iterable[MemorySegment]) -> None:
        self._memory = {segment: _map_peers(segment) for segment in segments}
        rows = [(segment.address, ctypes.addressof(memory), segment.size) for segment, memory in self._memory.items()]
        self.table: NDArray[np.uint64] = np.array(rows, np.uint64)  # rows of (theirs, ours, size)


def _map_peers(segment: MemorySegment) -> Bytes:
    # The peer chose the path. O_PATH names the file without opening it, so that nothing but a segment is ever opened.
    handle = os.open(f"/proc/{segment.pid}/fd/{segment.descriptor}", os.O_PATH)
    try:
        if os.readlink(path := f"/proc/self/fd/{handle}") != f"/memfd:{_PREFIX}{segment.name} (deleted)":
            raise OSError(errno.ENOENT, f"process {segment.pid} here is not the one that has the pool")
        with open(path, "rb", buffering=0) as file:
            if not fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise OSError(errno.EINVAL, "the pool is not sealed")
            if not 0 < segment.size <= os.fstat(file.fileno()).st_size:
                raise OSError(errno.EINVAL, "the pool does not have the size declared")
            return _map_aligned(file.fileno(), segment.size, mmap.PROT_READ, mmap.MAP_POPULATE)
    finally:
        os.close(handle)


def _map_aligned(descriptor: int, size: int, protection: int, flags: int) -> Bytes:
    room = _libc.mmap(None, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    start = room + -room % _HUGE_PAGE
    if room == -1 or _libc.mmap(start, size, protection, mmap.MAP_SHARED | _MAP_FIXED | flags, descriptor, 0) == -1:
        code = ctypes.get_errno()
        _libc.munmap(room, size + _HUGE_PAGE)
        raise OSError(code, os.strerror(code))
    memory = (ctypes.c_char * size).from_address(start)
    weakref.finalize(memory, _libc.munmap, room, size + _HUGE_PAGE).atexit = False  # threads may still be copying
    return memory
