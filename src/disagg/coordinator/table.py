"""What routing reads of each ready worker, as arrays, so that a pick among thousands takes microseconds."""

import heapq
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from disagg.index.prefixes import Match
from disagg.v1 import coordinator_pb2 as pb

Mask = NDArray[np.bool_]


class WorkerTable:
    """A worker keeps its row for as long as it is ready. That is also its bit in the index."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._free: list[int] = []
        self.size = 0
        self._hold(np.zeros((9, 0)))

    def add(self, worker: pb.Worker) -> int:
        if not self._free:
            self._free, self.size = list(range(self.size, 2 * self.size + 8)), 2 * self.size + 8
            self._hold(np.pad(self._columns, ((0, 0), (0, len(self._free)))))
        row, peers = heapq.heappop(self._free), self.taking == worker.role
        names = (
            self._names.setdefault(n, len(self._names)) for n in (worker.model.config_digest, worker.layout.weights)
        )
        self._columns[:, row] = 0
        self.max_tokens[row], self.capacity[row] = worker.max_tokens, max(0, worker.capacity) or np.inf
        self.model[row], self.weights[row] = names
        self.recent[row] = self.recent[peers].mean() if peers.any() else 0  # or a newcomer would be sent everything
        return row

    def update(self, row: int, role: int, load: pb.Load) -> None:
        self.taking[row], self.requests[row], self.queued[row] = (
            role * (not load.draining),
            load.requests,
            load.queued_tokens,
        )

    def remove(self, row: int) -> None:
        self.taking[row] = 0
        heapq.heappush(self._free, row)

    def named(self, column: NDArray[np.float64], name: str) -> Mask | bool:
        """Which rows have this model or these weights. An empty name is any."""
        return not name or column == self._names.get(name, -1)

    def spread(self, matches: Iterable[Match], most: int) -> NDArray[np.float64]:
        """Each row's matched tokens."""
        cached, every = np.zeros(self.size), (1 << self.size) - 1
        for tokens, ranks in matches:
            bits = np.frombuffer((ranks & every).to_bytes(self.size // 8, "little"), np.uint8)
            cached[np.unpackbits(bits, bitorder="little").view(bool)] = min(tokens, most)
        return cached

    def _hold(self, columns: NDArray[np.float64]) -> None:
        self._columns = columns
        self.taking = columns[0]  # its role, or 0 if it takes no requests
        self.max_tokens, self.capacity, self.model, self.weights = columns[1:5]
        self.requests, self.queued = columns[5:7]  # estimates, between heartbeats
        self.picked_at = columns[7]  # the number of the last pairing that it was in
        self.recent = columns[8]  # prefill: the tokens that it was lately given to compute, fading
