"""The process behind a MooncakeBackend. It answers each message on standard input with a result, or an error's text."""

import contextlib
import ctypes
import itertools
import os
import signal
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any

import msgspec

_AT_ONCE = 256  # values; its transport refuses what its queue cannot hold
_SET_PARENT_DEATH_SIGNAL = 1

# Mooncake's ErrorCode. Each call names the codes that are facts about one key; any other means that the call failed.
_NO_AVAILABLE_HANDLE = -200  # no room, until the master has evicted
_INVALID_PARAMS = -600  # among other things, a value that is longer than its buffer
_REPLICA_IS_NOT_READY = -703  # it is still being written
_OBJECT_NOT_FOUND = -704
_OBJECT_ALREADY_EXISTS = -705
_LEASE_EXPIRED = -707
_TRANSFER_FAIL = -800
_RPC_FAILURES = range(-999, -899)
_ABSENT = (_REPLICA_IS_NOT_READY, _OBJECT_NOT_FOUND)


def explain(code: int) -> str:
    if code in _RPC_FAILURES:
        return f"its master did not answer (code {code})"
    if code == _TRANSFER_FAIL:
        return f"its master answers, but the memory that holds its values cannot be reached (code {code})"
    if code == _LEASE_EXPIRED:
        return f"a read outlasted its lease (code {code})"
    if code == _NO_AVAILABLE_HANDLE:
        return f"its master has no memory for values (code {code})"
    return f"it failed with code {code}"


class MooncakeClient:
    def __init__(self, host: str, master: str, protocol: str, memory: int) -> None:
        if memory or protocol == "rdma":
            _listen_only_on(host)
        else:  # it only dials out
            _listen_only_on("::1" if ":" in host else "127.0.0.1")

        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        self._buffer: ctypes.Array[ctypes.c_char] | None = None
        code = self._store.setup(host, "P2PHANDSHAKE", memory, 0, protocol, "", master)
        if code:
            raise OSError(f"it refused a client, with code {code}")

    def try_transfer(self, unused_key: str) -> int:
        """Write a byte to the store, and take it out again. It returns 0, or why its memory was not reached."""
        (code,) = self._write({unused_key: b"?"}, allowed=(_NO_AVAILABLE_HANDLE, _TRANSFER_FAIL))
        if not code:
            self.remove([unused_key])
        return code

    def exists(self, keys: list[str]) -> list[bool]:
        return [code == 1 for code in _checked(self._store.batch_is_exist(keys), _ABSENT)]

    def get(self, sizes: dict[str, int]) -> list[bytes | None]:
        places = self._places(list(sizes.values()))
        allowed = (*_ABSENT, _INVALID_PARAMS)
        lengths = _in_turns(self._store.batch_get_into, allowed, list(sizes), places, list(sizes.values()))
        values: list[bytes | None] = []
        for key, place, length in zip(sizes, places, lengths, strict=True):
            if length >= 0:
                values.append(ctypes.string_at(place, length))
            elif length in _ABSENT:
                values.append(None)
            elif self._store.get_size(key) > sizes[key]:
                values.append(b"")
            else:
                raise OSError(explain(length))
        return values

    def put(self, values: dict[str, bytes]) -> int:
        return self._write(values, allowed=(_NO_AVAILABLE_HANDLE, _OBJECT_ALREADY_EXISTS)).count(0)

    def remove(self, keys: list[str]) -> None:
        """With force, as the read that found a value corrupt has leased it."""
        _checked(self._store.batch_remove(keys, True), _ABSENT)

    def _write(self, values: dict[str, bytes], allowed: Collection[int]) -> list[int]:
        sizes = [len(value) for value in values.values()]
        places = self._places(sizes)
        for place, value in zip(places, values.values(), strict=True):
            ctypes.memmove(place, value, len(value))
        return _in_turns(self._store.batch_put_from, allowed, list(values), places, sizes)

    def _places(self, sizes: list[int]) -> list[int]:
        if self._buffer is None or len(self._buffer) < sum(sizes):
            if self._buffer is not None:
                self._store.unregister_buffer(ctypes.addressof(self._buffer))
            self._buffer = ctypes.create_string_buffer(sum(sizes))
            _checked([self._store.register_buffer(ctypes.addressof(self._buffer), sum(sizes))], ())
        return list(itertools.accumulate(sizes[:-1], initial=ctypes.addressof(self._buffer)))


def _in_turns(move: Callable[..., list[int]], allowed: Collection[int], *columns: list[Any]) -> list[int]:
    codes = []
    for first in range(0, len(columns[0]), _AT_ONCE):
        part = [column[first : first + _AT_ONCE] for column in columns]
        codes += _checked(move(*part), allowed)
    return codes


def _checked(codes: list[int], allowed: Collection[int]) -> list[int]:
    for code in codes:
        if code < 0 and code not in allowed:
            raise OSError(explain(code))
    return codes


def _listen_only_on(host: str) -> None:
    """It raises unless `bind.c` is preloaded, so Mooncake never starts without it."""
    try:
        choose = ctypes.CDLL(None).disagg_listen_only_on
    except AttributeError:
        raise OSError("its client would listen on every interface, as LD_PRELOAD had no effect") from None
    address = host if ":" in host else f"::ffff:{host}"
    if choose(address.encode()):
        raise OSError(f"its client cannot listen on {host}")


def _serve(pipe: Connection) -> None:
    """The first message has the client's arguments, and each later one a method's name and its argument."""
    client = None
    while True:
        message = msgspec.msgpack.decode(pipe.recv_bytes())
        if pipe.poll():  # its parent waits for each answer, so this is the end of the file
            return
        answer = None
        try:
            if client is None:
                client = MooncakeClient(*message)
            else:
                answer = getattr(client, message[0])(message[1])
        except (OSError, ImportError) as error:
            answer = str(error)
        pipe.send_bytes(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))  # while it connects, it watches no socket
    if "MC_LOG_LEVEL" not in os.environ:  # it logs errors when all is well, and real ones come back as codes
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(0))
    os._exit(0)  # its own teardown waits for the master
