"""Stand-ins for engines that publish KV events, and a real indexer to follow them."""

import asyncio
import contextlib
import http.server
import json
import random
import socket
import threading
import urllib.parse

import httpx
import msgspec
import zmq
from support.local import free_address, is_healthy
from support.waiting import eventually

from disagg.config.schema import Config
from disagg.index import sockets
from disagg.index.server import serve_indexer
from disagg.index.tokens import content_hashes, pack, seed_of

B = 4


def blocks(*values):
    """A block of equal tokens for each value."""
    return [value for value in values for _ in range(B)]


def stored(hashes, tokens=None, parent=None, **fields):
    """Unless given, each block's tokens are its hash."""
    event = {
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": blocks(*hashes) if tokens is None else tokens,
    }
    return {"type": "BlockStored", **event, "block_size": B, "medium": "GPU"} | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def dumped(hashes, parent=None):
    """As /kv_recover gives `stored(hashes)`, from a worker that calls itself something else."""
    pairs = zip(hashes, content_hashes(pack(blocks(*hashes)), B, seed_of()), strict=True)
    data = {
        "parent_hash": parent,
        "blocks": [{"block_hash": block, "tokens_hash": content} for block, content in pairs],
    }
    return {"worker_id": 99, "storage_tier": "device", "event": {"event_id": 0, "dp_rank": 9, "data": {"stored": data}}}


def free_ports(count):
    """The first of that many in a row, below the range that the kernel hands out."""
    for first in range(20000 + random.SystemRandom().randrange(9000), 32000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("there are no free ports")


class FakeEngine:
    """One rank. `recover` answers /kv_recover from its query, and `buffer` is what it replays."""

    def __init__(self, port=0, replay=None, recover=None, recover_port=0):
        self.port, self.buffer, self.sequence, self.asked, self._closed = port, [], 0, [], threading.Event()
        self._live = self._bind(zmq.XPUB, port)
        self.endpoints, self._threads, self._http = {"endpoint": self._live.last_endpoint.decode()}, [], None
        if replay:
            self.endpoints["replay_endpoint"] = (router := self._bind(zmq.ROUTER, 0)).last_endpoint.decode()
            self._start(self._replay, router, [b""] * (replay == "new"))
        if recover:
            self._http = http.server.ThreadingHTTPServer(("127.0.0.1", recover_port), self._handler(recover))
            self.endpoints["recover_endpoint"] = f"http://127.0.0.1:{self._http.server_port}"
            self._start(self._http.serve_forever, 0.02)

    def await_subscriber(self):
        assert self._live.poll(60_000)
        self._live.recv()
        return self

    def publish(self, *events, rank=None, lost=False, payload=None):
        payload = msgspec.msgpack.encode([1.0, events, rank]) if payload is None else payload
        self.buffer.append([self.sequence.to_bytes(8), payload])
        self.sequence += 1
        if not lost:
            self.send(b"", *self.buffer[-1])

    def send(self, *frames):
        self._live.send_multipart(frames)

    def restart(self):
        self._live.close()
        self.buffer, self.sequence, port = [], 0, int(self.endpoints["endpoint"].rpartition(":")[2])

        def bound():
            with contextlib.suppress(zmq.ZMQError):
                return self._bind(zmq.XPUB, port)

        self._live = eventually(bound)
        self.await_subscriber()

    def close(self):
        self._closed.set()
        self._live.close()
        if self._http:
            threading.Thread(target=lambda: self._http.shutdown() or self._http.server_close()).start()

    def _bind(self, kind, port):
        made = sockets.make(kind, "", None)
        made.bind(f"tcp://127.0.0.1:{port}" if port else f"tcp://{free_address()}")  # which a restart finds again
        return made

    def _start(self, target, *arguments):
        threading.Thread(target=target, args=arguments, daemon=True).start()

    def _replay(self, router, topic):
        with router:
            while not self._closed.is_set():
                if router.poll(20):
                    caller, _, start = router.recv_multipart()
                    for batch in [*(batch for batch in self.buffer if batch[0] >= start), [b"\xff" * 8, b""]]:
                        router.send_multipart([caller, b"", *topic, *batch])

    def _handler(engine, recover):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                engine.asked.append(query := dict(urllib.parse.parse_qsl(self.path.partition("/kv_recover?")[2])))
                answer = recover(query)
                with contextlib.suppress(OSError):
                    self.send_response(500 if answer is None else 200)
                    self.end_headers()
                    self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        return Handler


class Indexer:
    def __init__(self, security=None, **settings):
        settings = {"address": free_address(), "block_size": B, "retry_wait": "10ms", "model_name": "m"} | settings
        self._config, self._engines, self._loop = (
            Config(index=settings, security=security),
            [],
            asyncio.new_event_loop(),
        )
        self.http = httpx.Client(base_url=f"http://{settings['address']}", timeout=60, trust_env=False)
        self.http.headers.update({"Authorization": "Bearer key"} if security else {})

    def __enter__(self):
        async def serve():
            with contextlib.suppress(asyncio.CancelledError):
                await serve_indexer(self._config)

        self._task = self._loop.create_task(serve())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._task,), daemon=True)
        self._thread.start()
        eventually(lambda: is_healthy(self.http))
        return self

    def __exit__(self, *_):
        self.http.close()
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._task.result()
        for engine in self._engines:
            engine.close()

    def post(self, path, **body):
        return self.http.post(path, json={"model_name": "m"} | body)

    def engine(self, **options):
        self._engines.append(engine := FakeEngine(**options))
        return engine

    def follow(self, instance=1, rank=0, **options):
        engine = self.engine(**options)
        assert self.post("/register", instance_id=instance, dp_rank=rank, **engine.endpoints).status_code == 201
        return engine.await_subscriber()

    def scores(self, tokens, **options):
        return self.post("/query", token_ids=tokens, **options).json().get("scores")

    def hit(self, *values, **options):
        """Of instance 1, in blocks."""
        return self.scores(blocks(*values), **options).get("1", {}).get("0", 0) // B

    def settle(self, engine):
        """Wait until all that it has published has been applied."""
        engine.publish(stored([mark := 10**6 + id(engine) % 10**6 * 1000 + engine.sequence], group_idx=0))
        eventually(
            lambda: mark in [b["block_hash"] for e in self.dump() for b in e["event"]["data"]["stored"]["blocks"]]
        )

    def dump(self):
        return self.http.get("/dump").json()["m:default"]["events"]

    def statuses(self):
        return {worker["instance_id"]: worker["status"] for worker in self.http.get("/workers").json()}

    def settled(self):
        """The statuses once no recovery is under way. Its blocks show in queries a moment before it ends."""
        return eventually(lambda: "recovering" not in (found := self.statuses()).values() and found)

    def count(self, kind):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if f'kind="{kind}"' in line)
