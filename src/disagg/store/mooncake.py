"""A Mooncake Store, through a client in a process of its own.

Mooncake's client holds the GIL while it connects, for 90 s if the master has died. A process can be killed.
"""

import ctypes.util
import importlib.util
import os
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from disagg.children import spawn
from disagg.config.values import split_address
from disagg.errors import SettingError
from disagg.store.backend import StoreError

_START_SECONDS = 30.0


def find_master() -> Path:
    """Raises SettingError unless Mooncake is installed."""
    if not ((spec := importlib.util.find_spec("mooncake")) and spec.submodule_search_locations):
        raise SettingError("store.backend", "Mooncake is not installed. disagg's `mooncake` extra has it.")
    if not ctypes.util.find_library("ibverbs"):
        raise SettingError("store.backend", "Mooncake needs libibverbs, which Debian's package libibverbs1 has.")
    return Path(spec.submodule_search_locations[0], "mooncake_master")


class MooncakeBackend:
    """It connects at its first call, and again after any error. It lends the store `memory` bytes of its own."""

    def __init__(self, master: str, protocol: str, timeout: float, memory: int = 0) -> None:
        self._master, self._protocol, self._timeout, self._memory = master, protocol, timeout, memory
        self._client: tuple[subprocess.Popen[bytes], Connection] | None = None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [code == 1 for code in self._call("exists", keys)]

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        return list(self._call("get", sizes))

    def put(self, values: Mapping[str, bytes]) -> int:
        return int(self._call("put", values).count(0))

    def remove(self, keys: Sequence[str]) -> None:
        self._call("remove", keys)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client[0].kill()
            client[0].wait()
            client[1].close()

    def _call(self, operation: str, argument: object) -> Any:
        try:
            return _exchange((self._client or self._connect())[1], (operation, argument), self._timeout)
        except (StoreError, OSError, EOFError) as error:
            self.close()
            raise StoreError(f"the Mooncake store at {self._master}: {error or 'its client has exited'}") from None

    def _connect(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        with socket.create_connection(split_address(self._master), self._timeout) as trial:
            host = trial.getsockname()[0]  # the address by which the master's network knows this machine
        settings = {"MC_TCP_BIND_ADDRESS": host, "MC_TCP_ENABLE_CONNECTION_POOL": "1"}  # or each value dials anew
        settings |= {"MC_FORCE_TCP": "1"} if self._protocol == "tcp" else {}
        process, line = spawn("disagg.store.mooncake_client", environment=settings | dict(os.environ))
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(self._timeout) + 1, 0))
        self._client = process, Connection(line.detach())
        _exchange(self._client[1], (host, self._master, self._protocol, self._memory), _START_SECONDS)
        return self._client


def _exchange(pipe: Connection, message: object, timeout: float) -> Any:
    pipe.send_bytes(msgspec.msgpack.encode(message))
    if not pipe.poll(timeout):
        raise StoreError(f"it did not answer within {timeout:g} s")
    if isinstance(answer := msgspec.msgpack.decode(pipe.recv_bytes()), str):
        raise StoreError(answer)
    return answer
