"""One client's HTTP connection: uvicorn's protocol, with the limits that it lacks on time and on the size of headers.

A connection has one timer. Headers must arrive whole within `stall` seconds of the connection's opening, or of their
first byte on one that was kept alive. A body may take any time, but may not pause for longer than `stall`. Nothing is
timed while the client waits for its reply.
"""

import asyncio
import enum
import time
from dataclasses import dataclass

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

MAX_HEADER_BYTES = 64 * 2**10


@dataclass(frozen=True)
class ClientTimeouts:
    """In seconds."""

    stall: float = 30.0
    idle: float = 75.0  # load balancers reuse a connection for up to 60 s


class _Reading(enum.Enum):
    NOTHING = enum.auto()
    HEADERS = enum.auto()
    BODY = enum.auto()


class HttpConnection(HttpToolsProtocol):
    def __init__(self, config: uvicorn.Config, state: ServerState, timeouts: ClientTimeouts) -> None:
        super().__init__(config, state, app_state={})
        self._timeouts = timeouts
        self._timer: asyncio.TimerHandle | None = None
        self._reading = _Reading.HEADERS
        self._header_bytes = 0  # in a row, so that the trailers of a chunked body count too
        self._idle_since: float | None = None

    def close_if_idle_for(self, seconds: float) -> None:
        if self._idle_since is not None and time.monotonic() - self._idle_since >= seconds:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer(self._timeouts.stall)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._idle_since is not None:
            self._idle_since = None
            self._reading = _Reading.HEADERS
            self._set_timer(self._timeouts.stall)
        while data and not self.transport.is_closing():
            room = MAX_HEADER_BYTES - self._header_bytes
            data = self._parse(data[:room]) + data[room:]
            if self._header_bytes >= MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")
        if self._reading is _Reading.BODY and self._is_replying():
            self._set_timer(self._timeouts.stall)

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP request.")
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade() + data[upgrade.args[0] :]
        return b""

    def _decline_upgrade(self) -> bytes:
        """Start the request again without its offer, as httptools skips the body of one that has it.

        Java's HTTP client offers HTTP/2 in this way by default.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":  # which is an upgrade whatever its headers
            self.send_400_response("This server is not a proxy.")
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._header_bytes = 0
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._idle_since = None
        if self._reading is not _Reading.HEADERS:
            self._reading = _Reading.HEADERS
            self._set_timer(self._timeouts.stall)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._reading = _Reading.BODY
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._reading is not _Reading.BODY:  # an upgrade, which is about to be declined
            return
        self._reading = _Reading.NOTHING
        self._header_bytes = 0
        super().on_message_complete()
        self._await_client()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_client()

    def timeout_keep_alive_handler(self) -> None:
        """uvicorn's own timer is not used, since any byte ends it for good."""

    def _await_client(self) -> None:
        """A request or its reply has ended. They may do so in either order."""
        if self._reading is not _Reading.NOTHING:
            self._set_timer(self._timeouts.stall)
        elif self._is_replying():
            self._cancel_timer()
        else:
            self._idle_since = time.monotonic()
            self._set_timer(self._timeouts.idle)

    def _is_replying(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_waiting_for_server(self) -> bool:
        if not self._is_replying():
            return False
        if self._reading is _Reading.BODY:
            return self.flow.read_paused or self.cycle.waiting_for_100_continue
        return True

    def _time_out(self) -> None:
        if self._idle_since is not None:
            self.transport.close()
        elif self._is_waiting_for_server():
            self._set_timer(self._timeouts.stall)
        else:
            self.transport.abort()

    def _set_timer(self, seconds: float) -> None:
        self._cancel_timer()
        if not self.transport.is_closing():
            self._timer = self.loop.call_later(seconds, self._time_out)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
