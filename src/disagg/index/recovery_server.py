"""Serves a publisher's `/kv_recover` over HTTP, with a thread for each request."""

import http.server
import logging
import socket
import urllib.parse
from collections.abc import Callable

from disagg.net import bearer

log = logging.getLogger(__name__)
Recover = Callable[[int | None, int | None], list[bytes]]  # from a start and an end to JSON, in parts
_MAX_DIGITS = 20  # of a sequence number


class RecoveryServer(http.server.ThreadingHTTPServer):
    """Its owner calls `handle_request` whenever `listener` is readable, and closes `listener`."""

    timeout = 0

    def __init__(self, listener: socket.socket, key: str | None, recover: Recover) -> None:
        super().__init__(("", 0), _RecoveryHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.key = key
        self.recover = recover

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a /kv_recover request failed", exc_info=True)  # its caller has gone, and will ask again


class _RecoveryHandler(http.server.BaseHTTPRequestHandler):
    server: RecoveryServer
    timeout = 120  # seconds

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if not bearer.admits(self.server.key, self.headers.get("Authorization", "")):
            self.send_error(401)
        elif url.path != "/kv_recover":
            self.send_error(404)
        elif not all(value.isdecimal() and len(value) <= _MAX_DIGITS for value in query.values()):
            self.send_error(400, "start and end must be sequence numbers")
        else:
            numbers = {name: int(value) for name, value in query.items()}
            self._send_json(self.server.recover(numbers.get("start"), numbers.get("end")))

    def log_message(self, *_: object) -> None:
        """Requests are not logged."""

    def _send_json(self, parts: list[bytes]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(sum(len(part) for part in parts)))
        self.end_headers()
        self.wfile.writelines(part for part in parts if part)
