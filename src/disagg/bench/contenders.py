"""Ways of moving a workload. Each is made on both ends at once, and its `move` returns when its end is done.

What a way may do once for a pool, such as registering it, is outside the time. What it must do for each request, such
as turning block ids into descriptors, is inside.
"""

import os
import socket
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from disagg.bench.workload import BenchPool
from disagg.config.schema import SecurityConfig, TransferConfig
from disagg.contract.slices import Slice, Ticket
from disagg.transfer.agent import Agent
from disagg.transfer.pool import Pool
from disagg.transport import library

Json = dict[str, Any]
Swap = Callable[[Any], Any]  # gives the other end a value, and returns the other end's
_IOV_MAX = 1024


class Contender(Protocol):
    def move(self) -> Json | None:
        """Anything worth reporting."""

    def close(self) -> None: ...


class Disagg:
    """The whole handoff, through the public API: slicing, planning, validation, the seal and the commit."""

    def __init__(self, side: BenchPool, source: bool, swap: Swap, config: TransferConfig, **where: Any) -> None:
        self._side, self._is_source, self._count = side, source, 0
        security = SecurityConfig(**where.pop("security", {}))
        self._agent = Agent(Pool(side.workload.layout, side.tensors()), config, security=security, **where)
        self._peer = swap(self._agent.address)

    def move(self) -> Json:
        side, self._count = self._side, self._count + 1
        ticket = Ticket(f"bench-{self._count}", side.workload.cut)
        piece = Slice.of(side.workload.layout, side.tokens, side.tables, cut=ticket.cut)
        handoff = self._agent.send(ticket, piece) if self._is_source else self._agent.receive(ticket, piece, self._peer)
        receipt = handoff.wait()
        return {"transport": receipt.transport, "mapped": receipt.mapped, "messages": receipt.messages}

    def close(self) -> None:
        self._agent.close()


class Memcpy:
    """Within the destination's process, from its own copy of the source's pool."""

    def __init__(self, side: BenchPool, original: BenchPool | None) -> None:
        self._pieces = None
        if original:
            mine, theirs = side.catalog[side.chosen], original.catalog[original.chosen]
            self._pieces, self._copy = (
                np.column_stack([mine[:, 0], theirs]).astype(np.uint64),
                library.loop().copy_pieces,
            )

    def move(self) -> None:
        if self._pieces is not None:
            self._copy(self._pieces)

    def close(self) -> None:
        """It holds nothing."""


class RawSocket:
    """One TCP connection, with vectored reads and writes straight between the pools."""

    def __init__(self, side: BenchPool, source: bool, swap: Swap) -> None:
        self._side, self._is_source = side, source
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = swap(listener.getsockname()[1])
            self._socket = listener.accept()[0] if source else socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def move(self) -> None:
        side, memory = self._side, self._side.memory.numpy().data
        pieces = side.catalog[side.chosen] - [side.memory.data_ptr(), 0]
        for first in range(0, len(pieces), _IOV_MAX):
            views = [memory[start : start + length] for start, length in pieces[first : first + _IOV_MAX].tolist()]
            while views:
                done = (
                    os.writev(self._socket.fileno(), views)
                    if self._is_source
                    else self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]
                )
                if not done:
                    raise ConnectionError("the other end closed the socket")
                while views and done >= len(views[0]):
                    done -= len(views.pop(0))
                views[:1] = [view[done:] for view in views[:1]]

    def close(self) -> None:
        self._socket.close()
