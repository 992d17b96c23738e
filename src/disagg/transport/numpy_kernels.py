"""The compiled module's copy and checksum functions, for when it is absent."""

import ctypes

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def copy_region(
    runs: NDArray[np.int64],
    units: NDArray[np.int64],
    place: tuple[int, int, int],
    buffer: int,
    length: int,
    gather: bool,
) -> None:
    unit, run, offset = place
    while length:
        first, count, block, token = units[unit].tolist()
        rows = runs[first + run : first + count]
        addresses = rows[:, 0] + block * rows[:, 1] + token * rows[:, 2]
        for address, size in zip(addresses.tolist(), rows[:, 3].tolist(), strict=True):
            taken, ends = min(length, size - offset), (buffer, address + offset)
            ctypes.memmove(ends[not gather], ends[gather], taken)
            buffer, length, offset = buffer + taken, length - taken, 0
            if not length:
                break
        unit, run = unit + 1, 0


def checksum(address: int, length: int, position: int) -> int:
    words = np.zeros(-(-length // 8), np.uint64)
    ctypes.memmove(words.ctypes.data, address, length)
    mixed = words ^ np.arange(position // 8 + 1, position // 8 + 1 + len(words), dtype=np.uint64) * _GOLDEN
    return int(((mixed & np.uint64(0xFFFFFFFF)) * (mixed >> np.uint64(32)) + words).sum())


def copy_pieces(pieces: NDArray[np.uint64]) -> None:
    for target, source, length in pieces.tolist():
        ctypes.memmove(target, source, length)
