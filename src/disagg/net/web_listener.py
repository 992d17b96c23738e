"""Accepts HTTP clients while there are descriptors for them. The rest wait in the kernel's queue.

The event loops' own servers do badly when descriptors run out: asyncio logs a traceback for each place in the queue,
and uvloop closes every connection that is waiting.
"""

import asyncio
import contextlib
import logging
import math
import socket
import ssl
import time

import uvicorn
from uvicorn.server import ServerState

from disagg.net.open_files import open_file_limit
from disagg.net.web_connection import ClientTimeouts, HttpConnection

log = logging.getLogger(__name__)

_BACKLOG = 65535  # Linux lowers it to net.core.somaxconn
_ACCEPTS_AT_ONCE = 128  # before other work has its turn
_RETRY_SECONDS = 0.05
_WARNING_SECONDS = 60.0  # between two warnings
_IDLE_SECONDS_WHEN_FULL = 1.0


def max_clients() -> int:
    """How many connections a server accepts. The other half of the process's descriptors is for serving them."""
    return open_file_limit() // 2


class HttpListener:
    def __init__(
        self,
        listener: socket.socket,
        config: uvicorn.Config,
        state: ServerState,
        timeouts: ClientTimeouts,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._socket = listener
        self._config = config
        self._state = state
        self._timeouts = timeouts
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf
        self._is_closed = False
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; answers are small
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._resume()

    def close(self) -> None:
        """Connections that are open stay so."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for task in self._opening:
            task.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        clients = len(self._state.connections) + len(self._opening)
        room = max_clients() - clients
        if room <= 0:
            self._pause(f"{clients} are connected")
        for _ in range(min(room, _ACCEPTS_AT_ONCE)):
            try:
                client, _address = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._pause(str(error.strerror).lower())
                return
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        handshake_timeout = self._timeouts.stall if self._tls else None
        with contextlib.suppress(OSError):  # the client left, or failed its handshake
            await self._loop.connect_accepted_socket(
                self._new_connection, client, ssl=self._tls, ssl_handshake_timeout=handshake_timeout
            )

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(self._config, self._state, self._timeouts)

    def _pause(self, reason: str) -> None:
        """A client is waiting and there is no room, so idle connections give up theirs."""
        self._loop.remove_reader(self._socket.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._resume)
        for connection in list(self._state.connections):
            if isinstance(connection, HttpConnection):
                connection.close_if_idle_for(_IDLE_SECONDS_WHEN_FULL)
        if time.monotonic() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            message = "new clients must wait: %s, and this process may open %d files. Raise `ulimit -Hn`."
            log.warning(message, reason, open_file_limit())
