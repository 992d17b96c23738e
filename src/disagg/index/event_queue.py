"""Drains a SUB socket as messages come, whatever its reader is busy with."""

import asyncio
import contextlib
from collections import deque

import zmq

from disagg.index import sockets
from disagg.index.sockets import Endpoints

MAX_BYTES = 256 * 2**20  # waiting to be read. Past that the oldest are dropped, which the reader sees as a gap
_BURST = 256  # messages, after which the rest of the loop gets a turn


class EventQueue:
    """Each item is a message's frames, or None where a connection was made. It must be made in an event loop."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._items: deque[list[bytes] | None] = deque()
        self._size = 0  # bytes
        self._filled = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(sockets.make(zmq.SUB, endpoints.events, endpoints.secret))
            self._monitor = stack.enter_context(self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED))
            stack.callback(self._socket.disable_monitor)
            self._socket.rcvhwm = 0  # libzmq has been seen to abort when a queue fills
            self._socket.subscribe(b"")
            self._socket.connect(endpoints.events)
            for descriptor in (self._socket.fileno(), self._monitor.fileno()):
                self._loop.add_reader(descriptor, self._drain)
                stack.callback(self._loop.remove_reader, descriptor)
            self._resources = stack.pop_all()
        self._drain()

    @property
    def is_empty(self) -> bool:
        return not self._items

    async def wait(self) -> None:
        await self._filled.wait()

    def take(self) -> list[bytes] | None:
        frames = self._items.popleft()
        self._size -= sum(map(len, frames or ()))
        if not self._items:
            self._filled.clear()
        return frames

    def close(self) -> None:
        self._resources.close()

    def _drain(self) -> None:
        """ZMQ signals its descriptor only when something changes, so it is read until it has nothing."""
        if self._socket.closed:
            return
        while self._monitor.get(zmq.EVENTS) & zmq.POLLIN:
            self._monitor.recv_multipart()
            self._add(None)
        for _ in range(_BURST):
            if not self._socket.get(zmq.EVENTS) & zmq.POLLIN:
                return
            self._add(self._socket.recv_multipart())
        self._loop.call_soon(self._drain)

    def _add(self, frames: list[bytes] | None) -> None:
        self._items.append(frames)
        self._size += sum(map(len, frames or ()))
        self._filled.set()
        while self._size > MAX_BYTES and len(self._items) > 1:
            self.take()
