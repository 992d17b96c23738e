"""A Mooncake Store, through a client in a process of its own.

Mooncake's client holds the GIL while it connects, for 90 s if the master has died. A process can be killed. It can also
be started with `bind.c` preloaded, without which the client would listen on every interface.
"""

import ctypes.util
import importlib.util
import os
import socket
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.msgpack import Decoder

from disagg.config.values import split_address
from disagg.errors import SettingError
from disagg.net.children import spawn
from disagg.net.pipe import Pipe
from disagg.store import mooncake_messages as messages
from disagg.store.backend import StoreError

_START_SECONDS = 30.0
R = TypeVar("R")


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
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Pipe[messages.Reply] | None = None

    def check_loads(self) -> None:
        """The master has only the keys. To reach the memory that has the values, one must be moved."""
        reply = self._call(messages.TryTransfer(f"disagg-check@{uuid.uuid4().hex}"), messages.TransferTried)
        if reply.problem:  # the master has answered, so the client is kept
            raise self._error(reply.problem)

    def check_saves(self) -> None:
        self.check_loads()

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._call(messages.FindKeys(list(keys)), messages.KeysFound).exists

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        return self._call(messages.GetValues(dict(sizes)), messages.ValuesRead).values

    def put(self, values: Mapping[str, bytes]) -> int:
        return self._call(messages.PutValues(dict(values)), messages.ValuesWritten).count

    def remove(self, keys: Sequence[str]) -> None:
        self._call(messages.RemoveKeys(list(keys)), messages.CallDone)

    def close(self) -> None:
        process = self._process
        pipe = self._pipe
        self._process = None
        self._pipe = None
        if process is not None:
            process.kill()
            process.wait()
        if pipe is not None:
            pipe.close()

    def _call(self, request: messages.Request, expected: type[R]) -> R:
        try:
            return _exchange(self._pipe or self._connect(), request, expected, self._timeout)
        except (StoreError, OSError) as error:
            self.close()  # or a failed transfer could still write the buffer that the next one uses
            raise self._error(str(error)) from None

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"the Mooncake store at {self._master}: {problem}")

    def _connect(self) -> Pipe[messages.Reply]:
        with socket.create_connection(split_address(self._master), self._timeout) as trial:
            host = self._host or trial.getsockname()[0]
        self._process, connection = spawn("disagg.store.mooncake_client", environment=self._environment(host))
        connection.settimeout(self._timeout + 1)  # for a client that stops in the middle of a message
        pipe: Pipe[messages.Reply] = Pipe(connection, Decoder(messages.Reply))
        self._pipe = pipe
        request = messages.ConnectClient(host, self._master, self._protocol, self._memory)
        _exchange(pipe, request, messages.CallDone, _START_SECONDS)
        return pipe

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


def _exchange(pipe: Pipe[messages.Reply], request: messages.Request, expected: type[R], timeout: float) -> R:
    try:
        pipe.send(request)
        reply = pipe.receive(timeout)
    except TimeoutError:
        raise StoreError(f"it did not answer within {timeout:g} s") from None
    except EOFError:
        raise StoreError("its client has exited") from None
    if isinstance(reply, messages.CallFailed):
        raise StoreError(reply.problem)
    assert isinstance(reply, expected)
    return reply
