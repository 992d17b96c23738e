"""NIXL, driven as vLLM drives it: descriptor lists prepared over the whole pool, and indices for each request."""

import base64
import importlib
import importlib.util
import os
from typing import Any

import numpy as np

from disagg.bench.contenders import Json, Swap
from disagg.bench.workload import BenchPool
from disagg.transport import library

MODULES = ("nixl_cu12", "nixl_cu13", "nixl")
MODES = ("read", "write", "staged")  # the last gathers, writes large messages and scatters
_CHUNK, _DEPTH = 2 * 2**20, 4


def installed() -> str | None:
    return next((name for name in MODULES if importlib.util.find_spec(name)), None)


class Nixl:
    """Both ends poll, which beats its progress thread when each end has one core."""

    def __init__(self, side: BenchPool, source: bool, swap: Swap, errors: str) -> None:
        nixl: Any = importlib.import_module(str(installed()))
        self._side, self._is_source, self._notes, self.mode = side, source, 0, MODES[0]
        self._agent = agent = nixl.nixl_agent(
            str(source), nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        )
        agent.create_backend("UCX", {"ucx_error_handling_mode": errors})
        memory, device = side.memory, side.memory.device.index or 0
        kind, chunk = "VRAM" if memory.is_cuda else "DRAM", max(_CHUNK, int(side.catalog[:, 1].max()))
        self._ring = memory.new_zeros(_DEPTH, chunk)
        agent.register_memory([(t.data_ptr(), t.nbytes, device, "") for t in (memory, self._ring)], kind)

        self._per_chunk = chunk // int(side.catalog[:, 1].max())
        ring = np.array([(row.data_ptr(), chunk) for row in self._ring])
        lists = {"pool": side.catalog.tolist(), "ring": ring.tolist(), "chosen": side.chosen.tolist()}
        theirs = swap({"agent": base64.b64encode(agent.get_agent_metadata()).decode(), **lists})
        self._peer, self._their_chosen = (
            agent.add_remote_agent(base64.b64decode(theirs["agent"])),
            np.array(theirs["chosen"]),
        )

        def prepare(owner: str, pieces: list[list[int]]) -> Any:
            return agent.prep_xfer_dlist(owner, np.array([(*piece, device) for piece in pieces], np.uint64), kind)

        self._lists = {
            n: (prepare("NIXL_INIT_AGENT", lists[n]), prepare(self._peer, theirs[n])) for n in ("pool", "ring")
        }

    def move(self) -> Json:
        if self.mode == "staged":
            self._move_staged()
        elif self._is_source == (self.mode == "write"):
            self._finish(self._post("pool", self._side.chosen, self._their_chosen))
        else:
            self._await_note()
        return {"mode": self.mode}

    def linger(self) -> None:
        """Keep answering, outside the time, since the other end may need that to see its own transfer complete."""
        self._notes += sum(map(len, self._agent.get_new_notifs().values()))

    def close(self) -> None:
        """Its process exits."""

    def _post(self, name: str, mine: Any, theirs: Any) -> Any:
        (local, remote), operation = self._lists[name], "READ" if self.mode == "read" else "WRITE"
        indices = np.asarray(mine, np.int32), np.asarray(theirs, np.int32)
        handle = self._agent.make_prepped_xfer(operation, local, indices[0], remote, indices[1], b"done")
        self._agent.transfer(handle)
        return handle

    def _finish(self, handle: Any) -> None:
        while (state := self._agent.check_xfer_state(handle)) == "PROC":
            os.sched_yield()
        if state != "DONE":
            raise ConnectionError(f"NIXL's transfer ended as {state}")
        handle.release()

    def _await_note(self) -> None:
        while not self._notes:
            self.linger()
            os.sched_yield()
        self._notes -= 1

    def _move_staged(self) -> None:
        handles: list[Any] = []
        pieces, copy = self._side.catalog[self._side.chosen], library.loop().copy_pieces
        for number, first in enumerate(range(0, len(pieces), self._per_chunk)):
            (pool, lengths), slot = pieces[first : first + self._per_chunk].T, number % _DEPTH
            ring = self._ring[slot].data_ptr() + np.cumsum(lengths) - lengths
            if not self._is_source:
                self._await_note()
                copy(np.column_stack([pool, ring, lengths]).astype(np.uint64))
                self._agent.send_notif(self._peer, b"free")
                continue
            if number >= _DEPTH:
                self._finish(handles.pop(0))
                self._await_note()
            copy(np.column_stack([ring, pool, lengths]).astype(np.uint64))
            handles.append(self._post("ring", [slot], [slot]))
        for handle in handles:
            self._finish(handle)
            self._await_note()
