"""Publishes a worker's KV events as vLLM does, with ZMQ replay and `/kv_recover`."""

import contextlib
import http.server
import itertools
import logging
import secrets
import socket
import tempfile
import threading
import urllib.parse
from collections import deque
from collections.abc import Iterator

import msgspec
import zmq

from disagg.config.schema import PoolConfig, SecurityConfig
from disagg.config.values import host_of, join_address
from disagg.index import dumps, sockets
from disagg.index.changes import Change
from disagg.index.events import END_OF_REPLAY, MalformedError, decode_batch
from disagg.index.mirror import CacheMirror
from disagg.index.prefixes import PrefixIndex
from disagg.index.sockets import Endpoints
from disagg.net import bearer
from disagg.net.addresses import bind, reachable
from disagg.v1.coordinator_pb2 import EventSource

log = logging.getLogger(__name__)
BUFFERED = 1000  # batches. A subscriber that is further behind takes a dump


def secret_for(security: SecurityConfig) -> str | None:
    """Events hold prompts, so they are guarded whenever gRPC is. With no token, only the coordinator learns how."""
    return security.secret or (secrets.token_hex(16) if security.authenticates else None)


def describe_events(endpoints: Endpoints, block_size: int) -> EventSource:
    return EventSource(**vars(endpoints), block_size=block_size)


class Publisher:
    """It is thread-safe."""

    def __init__(self, pool: PoolConfig, role: str, secret: str | None) -> None:
        self._lock, self._key, self._next = threading.Lock(), sockets.http_key(secret), 0
        self._buffer: deque[tuple[int, bytes, list[Change]]] = deque(maxlen=BUFFERED)
        self._mirror = CacheMirror(PrefixIndex(pool.block_size), lambda *_: None)
        host, advertised = host_of(pool.address), pool.advertise and host_of(pool.advertise)
        with contextlib.ExitStack() as stack:
            ports = pool.events.model_dump()
            held = [stack.enter_context(bind(join_address(host, ports[key]), f"{role}.events.{key}")) for key in ports]
            bound = [join_address(*listener.getsockname()[:2]) for listener in held]
            self._live, self._replay = (
                stack.enter_context(sockets.make(kind, bound[0], secret, serving=True))
                for kind in (zmq.PUB, zmq.ROUTER)
            )
            for made, listener, address in zip((self._live, self._replay), held, bound, strict=False):
                made.sndhwm = 10 * BUFFERED
                listener.setblocking(False)
                made.setsockopt(zmq.USE_FD, listener.detach())  # so that nothing else can take the port meanwhile
                made.bind(f"tcp://{address}")
            self._http = _HttpServer(held[2], self)
            self._stop, self._stopping = map(stack.enter_context, socket.socketpair())
            self._close = stack.pop_all().close
        events, replay, recover = (reachable(address, advertised) for address in bound)
        self.endpoints = Endpoints(f"tcp://{events}", f"tcp://{replay}", f"http://{recover}", secret)
        self._thread = threading.Thread(target=self._answer, name="disagg-kv-events", daemon=True)
        self._thread.start()

    def publish(self, payload: bytes) -> None:
        with self._lock:
            try:
                events = decode_batch(payload).events
                changes = self._mirror.apply_events(events)
                if (
                    size := self._mirror.translator.oversized_block
                ):  # vLLM raises the block size of a model that has state
                    self._mirror = CacheMirror(PrefixIndex(size), lambda *_: None)
                    changes = self._mirror.apply_events(events)
            except MalformedError:
                changes = []  # subscribers count it
            if not self._live.closed:
                self._live.send_multipart([b"", self._next.to_bytes(8), payload])
            self._buffer.append((self._next, payload, changes))
            self._next += 1

    @contextlib.contextmanager
    def relaying(self) -> Iterator[str]:
        """An endpoint that only this user can reach. What an engine publishes there is published again here."""

        def relay() -> None:
            while (frames := inbound.recv_multipart()) != [b""]:
                self.publish(frames[-1])

        with (
            tempfile.TemporaryDirectory(prefix="disagg-") as folder,
            sockets.make(zmq.SUB, "", None) as inbound,
            sockets.make(zmq.XPUB, "", None) as stop,
        ):
            stop.bind(signal := f"inproc://{folder}")
            inbound.rcvhwm = 0
            inbound.subscribe(b"")
            for source in (signal, endpoint := f"ipc://{folder}/events"):
                inbound.connect(source)
            (thread := threading.Thread(target=relay, name="disagg-kv-relay", daemon=True)).start()
            stop.recv()
            try:
                yield endpoint
            finally:
                stop.send(b"")
                thread.join()

    def recover(self, start: int | None, end: int | None) -> list[bytes]:
        """JSON, in parts. One call that encoded a whole dump would keep the worker's other threads waiting."""
        if start is not None and end is not None and end < start:
            return [msgspec.json.encode({"InvalidRange": {"start_id": start, "end_id": end}})]
        with self._lock:
            newest = self._next - 1
            buffered = list(self._buffer)
            needs_dump = start is None or (start <= newest and start < buffered[0][0])
            dump = self._mirror.blocks.dump() if needs_dump else iter(())
        if start is None or needs_dump:
            pieces = (dumps.RankChanges(0, 0, changes) for changes in dump)
            return [b'{"TreeDump":', *dumps.encode_dump(pieces, last_event_id=newest), b"}"]
        if start > newest:
            answer = {"requested_start": start, "requested_end": end, "newest_available": max(0, newest)}
            return [msgspec.json.encode({"TooNew": answer})]
        history = ((number, change) for number, _, changes in buffered if number >= start for change in changes)
        return [msgspec.json.encode({"Events": dumps.encode_history(history) | {"last_event_id": newest}})]

    def admits(self, authorization: str) -> bool:
        return bearer.admits(self._key, authorization)

    def close(self) -> None:
        self._stop.shutdown(socket.SHUT_WR)
        self._thread.join()
        with self._lock:
            self._close()

    def _answer(self) -> None:
        poller = zmq.Poller()
        for source in (self._replay, self._http.fileno(), self._stopping.fileno()):
            poller.register(source, zmq.POLLIN)
        while self._stopping.fileno() not in (ready := dict(poller.poll())):
            if self._replay in ready and len(frames := self._replay.recv_multipart()) == 3 and len(frames[2]) == 8:
                with self._lock:
                    batches = [(number.to_bytes(8), payload) for number, payload, _ in self._buffer]
                for batch in itertools.chain((b for b in batches if b[0] >= frames[2]), [(END_OF_REPLAY, b"")]):
                    self._replay.send_multipart([frames[0], b"", b"", *batch])
            if self._http.fileno() in ready:
                self._http.handle_request()


class _HttpServer(http.server.ThreadingHTTPServer):
    timeout = 0

    def __init__(self, listener: socket.socket, publisher: Publisher) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.publisher = listener, publisher

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a /kv_recover request failed", exc_info=True)  # its caller has gone, and will ask again


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _HttpServer
    timeout = 120

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if not self.server.publisher.admits(self.headers.get("Authorization", "")):
            return self.send_error(401)
        if url.path != "/kv_recover":
            return self.send_error(404)
        if not all(value.isdecimal() and len(value) <= 20 for value in query.values()):
            return self.send_error(400, "start and end must be sequence numbers")
        start, end = (int(query[name]) if name in query else None for name in ("start", "end"))
        parts = self.server.publisher.recover(start, end)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        self.wfile.writelines(filter(None, parts))
        return None

    def log_message(self, *_: object) -> None:
        pass
