"""The process behind a MooncakeBackend. It answers each message on standard input with a list, or an error."""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

_AT_ONCE = 256  # values; its transport refuses what its queue cannot hold
_RPC_FAILURES = range(-999, -899)  # any other negative code is about one key


class Client:
    def __init__(self, host: str, master: str, protocol: str, memory: int) -> None:
        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        self._buffer: ctypes.Array[ctypes.c_char] | None = None
        if code := self._store.setup(host, "P2PHANDSHAKE", memory, 0, protocol, "", master):
            raise OSError(f"it refused a client, with code {code}")
        if ipaddress.ip_address(host).is_loopback:
            _keep_to_loopback()

    def exists(self, keys: list[str]) -> list[int]:
        return _checked(self._store.batch_is_exist(keys))

    def get(self, sizes: dict[str, int]) -> list[bytes | None]:
        places = self._places(list(sizes.values()))
        lengths = _in_turns(self._store.batch_get_into, list(sizes), places, list(sizes.values()))
        return [
            None if length < 0 else ctypes.string_at(at, length) for at, length in zip(places, lengths, strict=True)
        ]

    def put(self, values: dict[str, bytes]) -> list[int]:
        places = self._places(sizes := list(map(len, values.values())))
        for place, value in zip(places, values.values(), strict=True):
            ctypes.memmove(place, value, len(value))
        return _in_turns(self._store.batch_put_from, list(values), places, sizes)

    def remove(self, keys: list[str]) -> list[int]:
        return _checked(self._store.batch_remove(keys, True))

    def _places(self, sizes: list[int]) -> list[int]:
        if self._buffer is None or len(self._buffer) < sum(sizes):
            if self._buffer is not None:
                self._store.unregister_buffer(ctypes.addressof(self._buffer))
            self._buffer = ctypes.create_string_buffer(sum(sizes))
            _checked([self._store.register_buffer(ctypes.addressof(self._buffer), sum(sizes))])
        return list(itertools.accumulate(sizes[:-1], initial=ctypes.addressof(self._buffer)))


def _in_turns(move: Callable[..., list[int]], *columns: list[Any]) -> list[int]:
    parts = ([column[first : first + _AT_ONCE] for column in columns] for first in range(0, len(columns[0]), _AT_ONCE))
    return [code for part in parts for code in _checked(move(*part))]


def _checked(codes: list[int]) -> list[int]:
    if codes and min(codes) < 0 and (failure := next((code for code in codes if code in _RPC_FAILURES), None)):
        raise OSError(f"its master did not answer, with code {failure}")
    return codes


def _keep_to_loopback() -> None:
    """It listens on every interface, whatever it is told."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                copy.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _serve(pipe: Connection) -> None:
    client = None
    while True:
        message = msgspec.msgpack.decode(pipe.recv_bytes())
        try:
            answer: Any = getattr(client, message[0])(message[1]) if client else []
            client = client or Client(*message)
        except (OSError, ImportError) as error:
            answer = str(error)
        pipe.send_bytes(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    if "MC_LOG_LEVEL" not in os.environ:  # it logs errors when all is well, and real ones come back as codes
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(0))
    os._exit(0)  # its own teardown waits for the master
