"""A Mooncake Store, through a client in a process of its own.

Mooncake's client holds the GIL while it connects, for 90 s if the master has died. A process can be killed. It can also
be started with `bind.c` preloaded, without which the client would listen on every interface.
"""

import ctypes.util
import importlib.util
import os
import socket
import struct
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from disagg.config.values import split_address
from disagg.errors import SettingError
from disagg.net.children import spawn
from disagg.store.backend import StoreError
from disagg.store.mooncake_client import explain

_START_SECONDS = 30.0


def find_master() -> Path:
    """Raises SettingError unless Mooncake, and all that it needs, is installed."""
    spec = importlib.util.find_spec("mooncake")
    if not (spec and spec.submodule_search_locations):
        raise SettingError("store.backend", "Mooncake is not installed. disagg's `mooncake` extra has it.")
    if not ctypes.util.find_library("ibverbs"):
        raise SettingError("store.backend", "Mooncake needs libibverbs, which Debian's package libibverbs1 has.")
    _find_bind_library()
    return Path(spec.submodule_search_locations[0], "mooncake_master")


def _find_bind_library() -> Path:
    spec = importlib.util.find_spec("disagg.store._bind")
    if not (spec and spec.origin):
        problem = "Mooncake would listen on every interface, as the library that prevents it was not compiled."
        raise SettingError("store.backend", f"{problem} Install a C compiler, and then install disagg again.")
    return Path(spec.origin)


class MooncakeBackend:
    """It connects at its first call, and again after any error. The thread that makes that call must outlast its use.

    It lends the store `memory` bytes of its own, which others reach at `host`. That is by default the address from
    which this machine dials the master.
    """

    def __init__(self, master: str, protocol: str, timeout: float, memory: int = 0, host: str | None = None) -> None:
        self._master = master
        self._protocol = protocol
        self._timeout = timeout
        self._memory = memory
        self._host = host
        self._client: tuple[subprocess.Popen[bytes], Connection] | None = None

    def check_loads(self) -> None:
        """The master has only the keys. To reach the memory that has the values, one must be moved."""
        code = self._call("try_transfer", f"disagg-check@{uuid.uuid4().hex}")
        if code:  # the master has answered, so the client is kept
            raise StoreError(f"the Mooncake store at {self._master}: {explain(code)}")

    def check_saves(self) -> None:
        self.check_loads()

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(self._call("exists", keys))

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        return list(self._call("get", sizes))

    def put(self, values: Mapping[str, bytes]) -> int:
        return int(self._call("put", values))

    def remove(self, keys: Sequence[str]) -> None:
        self._call("remove", keys)

    def close(self) -> None:
        if self._client is None:
            return
        process, pipe = self._client
        self._client = None
        process.kill()
        process.wait()
        pipe.close()

    def _call(self, operation: str, argument: object) -> Any:
        try:
            _, pipe = self._client or self._connect()
            return _exchange(pipe, (operation, argument), self._timeout)
        except (StoreError, OSError, EOFError) as error:
            self.close()  # or a failed transfer could still write the buffer that the next one uses
            problem = str(error) or "its client has exited"
            raise StoreError(f"the Mooncake store at {self._master}: {problem}") from None

    def _connect(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        with socket.create_connection(split_address(self._master), self._timeout) as trial:
            host = self._host or trial.getsockname()[0]
        process, line = spawn("disagg.store.mooncake_client", environment=self._environment(host))
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(self._timeout) + 1, 0))
        pipe = Connection(line.detach())
        self._client = process, pipe
        _exchange(pipe, (host, self._master, self._protocol, self._memory), _START_SECONDS)
        return self._client

    def _environment(self, host: str) -> dict[str, str]:
        environment = dict(os.environ)
        environment.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")  # or each value dials anew
        environment["MC_TCP_BIND_ADDRESS"] = host  # which it only advertises
        if self._protocol == "tcp":
            environment["MC_FORCE_TCP"] = "1"
        if ":" in host:
            environment["MC_USE_IPV6"] = "1"
        library = _find_bind_library()  # by name and folder, as LD_PRELOAD cannot hold a path with a space
        for name, entry in (("LD_PRELOAD", library.name), ("LD_LIBRARY_PATH", str(library.parent))):
            environment[name] = f"{entry}:{environment[name]}" if environment.get(name) else entry
        return environment


def _exchange(pipe: Connection, message: object, timeout: float) -> Any:
    pipe.send_bytes(msgspec.msgpack.encode(message))
    if not pipe.poll(timeout):
        raise StoreError(f"it did not answer within {timeout:g} s")
    answer = msgspec.msgpack.decode(pipe.recv_bytes())
    if isinstance(answer, str):
        raise StoreError(answer)
    return answer
