"""The two processes of a benchmark. Each takes JSON commands on a socket, and all their talk passes through it."""

import contextlib
import json
import os
import select
import socket
import threading
import time
from typing import Any

import torch

from disagg.bench.contenders import Contender, Disagg, Json, Memcpy, RawSocket
from disagg.bench.nixl import Nixl
from disagg.bench.workload import BenchPool, Workload
from disagg.config.schema import TransferConfig
from disagg.errors import DisaggError, PeerLostError
from disagg.net import wire
from disagg.v1.contract_pb2 import Layout

MAX_LINE_BYTES = 64 * 2**20
TUNABLE = ("path", "message_size", "in_flight", "checksum", "map_pools", "backend")  # all that a command may set


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._reader = connection, connection.makefile("rb")

    def send(self, message: Json) -> None:
        try:
            self.socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            raise PeerLostError("the benchmark's other process has gone") from None

    def receive(self) -> Json:
        try:
            return dict(json.loads(self._reader.readline(MAX_LINE_BYTES)))
        except (OSError, ValueError, TypeError):
            raise PeerLostError("the benchmark's other process has gone") from None

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


def encode_workload(workload: Workload) -> Json:
    return {**vars(workload), "layout": wire.encode_layout(workload.layout).SerializeToString().hex()}


class BenchProcess:
    """`where` has the Agent's address, and the like."""

    def __init__(self, line: Line, source: bool, transfer: TransferConfig, **where: Any) -> None:
        self._line, self._is_source, self._transfer, self._where = line, source, transfer, where
        self._contenders: dict[str, Contender] = {}
        self._spinning = threading.Event()

    def serve(self) -> None:
        """Until the line closes."""
        torch.set_num_threads(1)
        actions = {"load": self._load, "open": self._open, "close": self._close, "move": self._move, "spin": self._spin}
        try:
            with contextlib.suppress(PeerLostError):
                while True:
                    command = self._line.receive()
                    try:
                        self._line.send(actions[command.pop("do")](**command) or {})  # type: ignore[operator]
                    except DisaggError as error:
                        self._line.send({"error": str(error), "is_setting": isinstance(error, ValueError)})
        finally:
            for name in list(self._contenders):
                self._close(name)

    def _load(self, workload: Json, core: int | None) -> Json:
        if core is not None:
            os.sched_setaffinity(0, {core})  # threads started from here on inherit it
        workload["layout"] = wire.decode_layout(Layout.FromString(bytes.fromhex(workload["layout"])))
        described = Workload(**workload)
        self._side = BenchPool(described, source=self._is_source)
        self._original = None if self._is_source else BenchPool(described, source=True)
        pieces = self._side.catalog[self._side.chosen]
        return {"pieces": len(pieces), "bytes": int(pieces[:, 1].sum())}

    def _open(self, name: str, kind: str, options: Json) -> None:
        side, source = self._side, self._is_source
        if kind == "disagg":
            changes = {key: options[key] for key in TUNABLE if key in options}
            config = TransferConfig(**self._transfer.model_dump() | changes)
            self._contenders[name] = Disagg(side, source, self._swap, config, **self._where)
        elif kind == "nixl":
            self._contenders[name] = Nixl(side, source, self._swap, options["errors"])
        else:
            self._contenders[name] = (
                Memcpy(side, self._original) if kind == "memcpy" else RawSocket(side, source, self._swap)
            )

    def _close(self, name: str) -> Json:
        if contender := self._contenders.pop(name, None):
            contender.close()
        return {"exact": self._is_source or self._side.is_clear()}

    def _move(self, name: str, start: float, mode: str | None) -> Json:
        """`start` is on this machine's monotonic clock, or 0 for at once."""
        if isinstance(contender := self._contenders[name], Nixl):
            contender.mode = str(mode)
        while time.monotonic() < start:
            os.sched_yield()
        start = start or time.monotonic()
        details = contender.move() or {}
        elapsed = time.monotonic() - start
        self._line.send({"swap": None})
        while isinstance(contender, Nixl) and not select.select([self._line.socket], [], [], 0)[0]:
            contender.linger()
        self._line.receive()
        return {"ms": elapsed * 1e3, "exact": not self._original or self._side.take(self._original), **details}

    def _spin(self, core: int | None) -> None:
        """Keep a Python thread busy on `core`, or stop it."""

        def spin(going: threading.Event) -> None:
            os.sched_setaffinity(0, {core or 0})
            while going.is_set():
                pass

        self._spinning.clear()
        if core is not None:
            self._spinning = threading.Event()
            self._spinning.set()
            threading.Thread(target=spin, args=(self._spinning,), daemon=True).start()

    def _swap(self, value: Any) -> Any:
        self._line.send({"swap": value})
        if "swap" not in (answer := self._line.receive()):
            raise PeerLostError("the other end could not start")
        return answer["swap"]
