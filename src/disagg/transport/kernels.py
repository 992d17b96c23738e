"""How a message is gathered from a pool, scattered into one and summed, for host memory and as a model for devices."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from disagg.transport.channel import CudaEvent, Region


class Kernels(Protocol):
    """Work may be queued, and is then done by `finish`. All but `record_event` is called on one thread."""

    on_device: bool

    def record_event(self) -> CudaEvent | None: ...
    def adopt_thread(self) -> None: ...
    def allocate(self, size: int) -> tuple[int, object]:
        """An address, and what keeps it valid."""

    def prepare(self, region: Region) -> Any:
        """What `copy` needs to know of a region."""

    def copy(self, prepared: Any, start: int, length: int, buffer: int, *, gather: bool) -> None: ...
    def checksum(self, buffer: int, start: int, length: int) -> Callable[[], int]:
        """Of a message that stands `start` bytes into its stream. Call the result after `finish`."""

    def finish(self) -> None: ...


class Locator:
    """Finds a byte of a region."""

    def __init__(self, region: Region) -> None:
        self.runs, self.units = (np.ascontiguousarray(table).view(np.int64) for table in (region.runs, region.units))
        if len(self.units) and (self.units[:, 0] + self.units[:, 1]).max() > len(self.runs):
            raise ValueError("a unit names runs that do not exist")
        self.run_starts = np.concatenate([[0], np.cumsum(self.runs[:, 3])])
        sizes = self.run_starts[self.units[:, 0] + self.units[:, 1]] - self.run_starts[self.units[:, 0]]
        self.unit_starts = np.concatenate([[0], np.cumsum(sizes)])
        self.size = int(self.unit_starts[-1])

    def find(self, position: int) -> tuple[int, int, int]:
        """Its unit, its run, and its place in that run."""
        unit = int(np.searchsorted(self.unit_starts, position, "right")) - 1
        among_runs = position - self.unit_starts[unit] + self.run_starts[self.units[unit, 0]]
        run = int(np.searchsorted(self.run_starts, among_runs, "right")) - 1
        return unit, run, int(among_runs - self.run_starts[run])

    def address_if_whole(self, start: int, length: int) -> int | None:
        """Where these bytes lie, if they lie together: within one run, or in adjacent blocks that are one run each."""
        (first, run, offset), (last, last_run, _) = self.find(start), self.find(start + length - 1)
        units, (address, block_stride, token_stride, size) = self.units[first : last + 1], self.runs[run]
        starts = address + units[:, 2] * block_stride + units[:, 3] * token_stride
        together = first == last or ((units[:, :2] == (run, 1)).all() and (np.diff(starts) == size).all())
        return int(starts[0] + offset) if run == last_run and together else None


class HostKernels:
    on_device = False

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def record_event(self) -> None:
        return None

    def adopt_thread(self) -> None:
        """Any thread will do."""

    def allocate(self, size: int) -> tuple[int, object]:
        memory = np.empty(size, np.uint8)
        return memory.ctypes.data, memory

    def prepare(self, region: Region) -> Locator:
        return Locator(region)

    def copy(self, prepared: Locator, start: int, length: int, buffer: int, *, gather: bool) -> None:
        unit, run, offset = prepared.find(start)
        place = unit, run - int(prepared.units[unit, 0]), offset
        self._loop.copy_region(prepared.runs, prepared.units, place, buffer, length, gather)

    def checksum(self, buffer: int, start: int, length: int) -> Callable[[], int]:
        total = self._loop.checksum(buffer, length, start)
        return lambda: total

    def finish(self) -> None:
        """Nothing is queued."""
