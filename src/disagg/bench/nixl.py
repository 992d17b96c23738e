"""NIXL, driven as vLLM drives it: descriptor lists prepared over the whole pool, and indices for each request."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from disagg.bench.contenders import ExchangeValue
from disagg.bench.messages import Json
from disagg.bench.workload import BenchPool
from disagg.contract.slices import Ints
from disagg.transport import library

MODULES = ("nixl_cu12", "nixl_cu13", "nixl")
DIRECT_MODES = ("read", "write")
STAGED_MODE = "staged"  # it gathers into a ring, writes large messages and scatters; for host memory only
_CHUNK_BYTES = 2 * 2**20
_RING_SLOTS = 4


def installed_module() -> str | None:
    return next((name for name in MODULES if importlib.util.find_spec(name)), None)


class Nixl:
    """Both processes poll, which beats NIXL's progress thread when each has one core."""

    def __init__(self, pool: BenchPool, exchange: ExchangeValue, error_handling: str) -> None:
        nixl: Any = importlib.import_module(str(installed_module()))
        self.mode = DIRECT_MODES[0]
        self._pool = pool
        self._notifications = 0
        self._agent = nixl.nixl_agent(
            str(pool.is_source), nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        )
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": error_handling})

        self._device = pool.memory.device.index or 0
        self._memory_kind = "VRAM" if pool.memory.is_cuda else "DRAM"
        longest_piece = int(pool.pieces[:, 1].max())
        chunk_bytes = max(_CHUNK_BYTES, longest_piece)
        self._pieces_per_chunk = chunk_bytes // longest_piece
        self._ring = pool.memory.new_zeros(_RING_SLOTS, chunk_bytes)
        regions = [(tensor.data_ptr(), tensor.nbytes, self._device, "") for tensor in (pool.memory, self._ring)]
        self._agent.register_memory(regions, self._memory_kind)

        ours = {
            "agent": self._agent.get_agent_metadata(),
            "pool": pool.pieces.tolist(),
            "ring": [[slot.data_ptr(), chunk_bytes] for slot in self._ring],
            "moved": pool.moved.tolist(),
        }
        theirs = exchange(ours)
        self._peer = self._agent.add_remote_agent(theirs["agent"])
        self._peer_moved = np.array(theirs["moved"])
        self._descriptors = {
            region: (self._prepare("NIXL_INIT_AGENT", ours[region]), self._prepare(self._peer, theirs[region]))
            for region in ("pool", "ring")
        }

    def move(self) -> Json:
        if self.mode == STAGED_MODE and self._pool.is_source:
            self._send_staged()
        elif self.mode == STAGED_MODE:
            self._receive_staged()
        elif self._pool.is_source == (self.mode == "write"):
            self._finish(self._post("pool", self._pool.moved, self._peer_moved))
        else:
            self._await_notification()
        return {"mode": self.mode}

    def poll_notifications(self) -> None:
        """This also makes progress, which the other process may need in order to see its own transfer complete."""
        self._notifications += sum(map(len, self._agent.get_new_notifs().values()))

    def close(self) -> None:
        """Its process exits."""

    def _prepare(self, owner: str, pieces: list[list[int]]) -> Any:
        descriptors = np.array([(address, length, self._device) for address, length in pieces], np.uint64)
        return self._agent.prep_xfer_dlist(owner, descriptors, self._memory_kind)

    def _post(self, region: str, local_indices: Any, remote_indices: Any) -> Any:
        local, remote = self._descriptors[region]
        operation = "READ" if self.mode == "read" else "WRITE"
        handle = self._agent.make_prepped_xfer(
            operation, local, np.asarray(local_indices, np.int32), remote, np.asarray(remote_indices, np.int32), b"done"
        )
        self._agent.transfer(handle)
        return handle

    def _finish(self, handle: Any) -> None:
        state = self._agent.check_xfer_state(handle)
        while state == "PROC":
            os.sched_yield()
            state = self._agent.check_xfer_state(handle)
        if state != "DONE":
            raise ConnectionError(f"NIXL's transfer ended as {state}")
        handle.release()

    def _await_notification(self) -> None:
        while not self._notifications:
            self.poll_notifications()
            os.sched_yield()
        self._notifications -= 1

    def _chunks(self) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """For each chunk: its slot, and its pieces' addresses in the pool, addresses in the ring, and lengths."""
        pieces = self._pool.moved_pieces()
        for number, first in enumerate(range(0, len(pieces), self._pieces_per_chunk)):
            slot = number % _RING_SLOTS
            in_pool, lengths = pieces[first : first + self._pieces_per_chunk].T
            in_ring = self._ring[slot].data_ptr() + np.cumsum(lengths) - lengths
            yield slot, in_pool, in_ring, lengths

    def _send_staged(self) -> None:
        copy_pieces = library.loop().copy_pieces
        in_flight: list[Any] = []
        for slot, in_pool, in_ring, lengths in self._chunks():
            if len(in_flight) == _RING_SLOTS:
                self._finish(in_flight.pop(0))
                self._await_notification()
            copy_pieces(np.column_stack([in_ring, in_pool, lengths]).astype(np.uint64))
            in_flight.append(self._post("ring", [slot], [slot]))
        for handle in in_flight:
            self._finish(handle)
            self._await_notification()

    def _receive_staged(self) -> None:
        copy_pieces = library.loop().copy_pieces
        for _, in_pool, in_ring, lengths in self._chunks():
            self._await_notification()
            copy_pieces(np.column_stack([in_pool, in_ring, lengths]).astype(np.uint64))
            self._agent.send_notif(self._peer, b"free")
