"""The process behind a MooncakeBackend. It holds Mooncake's own client, and answers its parent's requests."""

import contextlib
import ctypes
import itertools
import os
import signal
from collections.abc import Callable, Collection
from typing import Any

from msgspec.msgpack import Decoder

from disagg.net.children import parent_socket
from disagg.net.pipe import Pipe
from disagg.store import mooncake_messages as messages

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


def _explain(code: int) -> str:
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

    def try_transfer(self, unused_key: str) -> str | None:
        """Write a byte to the store, and take it out again. If its memory is not reached, this says why."""
        (code,) = self._write({unused_key: b"?"}, allowed=(_NO_AVAILABLE_HANDLE, _TRANSFER_FAIL))
        if code:
            return _explain(code)
        self.remove([unused_key])
        return None

    def exists(self, keys: list[str]) -> list[bool]:
        return [code == 1 for code in _checked(self._store.batch_is_exist(keys), _ABSENT)]

    def get(self, sizes: dict[str, int]) -> list[bytes | None]:
        addresses = self._addresses(list(sizes.values()))
        allowed = (*_ABSENT, _INVALID_PARAMS)
        lengths = _in_turns(self._store.batch_get_into, allowed, list(sizes), addresses, list(sizes.values()))
        values: list[bytes | None] = []
        for key, address, length in zip(sizes, addresses, lengths, strict=True):
            if length >= 0:
                values.append(ctypes.string_at(address, length))
            elif length in _ABSENT:
                values.append(None)
            elif self._store.get_size(key) > sizes[key]:
                values.append(b"")
            else:
                raise OSError(_explain(length))
        return values

    def put(self, values: dict[str, bytes]) -> int:
        return self._write(values, allowed=(_NO_AVAILABLE_HANDLE, _OBJECT_ALREADY_EXISTS)).count(0)

    def remove(self, keys: list[str]) -> None:
        """With force, as the read that found a value corrupt has leased it."""
        _checked(self._store.batch_remove(keys, True), _ABSENT)

    def _write(self, values: dict[str, bytes], allowed: Collection[int]) -> list[int]:
        sizes = [len(value) for value in values.values()]
        addresses = self._addresses(sizes)
        for address, value in zip(addresses, values.values(), strict=True):
            ctypes.memmove(address, value, len(value))
        return _in_turns(self._store.batch_put_from, allowed, list(values), addresses, sizes)

    def _addresses(self, sizes: list[int]) -> list[int]:
        """The address of each value in a registered buffer, which grows as needed."""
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
            raise OSError(_explain(code))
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


def _answer(client: MooncakeClient, request: messages.Request) -> messages.Reply:
    match request:
        case messages.TryTransfer(unused_key):
            return messages.TransferTried(client.try_transfer(unused_key))
        case messages.FindKeys(keys):
            return messages.KeysFound(client.exists(keys))
        case messages.GetValues(sizes):
            return messages.ValuesRead(client.get(sizes))
        case messages.PutValues(values):
            return messages.ValuesWritten(client.put(values))
        case messages.RemoveKeys(keys):
            client.remove(keys)
    return messages.CallDone()


def _serve(pipe: Pipe[messages.Request]) -> None:
    client = None
    while True:
        request = pipe.receive()
        if pipe.poll():  # its parent waits for each reply, so this is the end of the file
            return
        try:
            if isinstance(request, messages.ConnectClient):
                client = MooncakeClient(request.host, request.master, request.protocol, request.memory)
            assert client is not None
            reply = _answer(client, request)
        except (OSError, ImportError) as error:
            reply = messages.CallFailed(str(error))
        pipe.send(reply)


if __name__ == "__main__":
    # Mooncake holds the GIL while it connects, so no thread could notice that the parent has gone.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    if "MC_LOG_LEVEL" not in os.environ:  # it logs errors when all is well, and real ones come back as codes
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(EOFError):
        _serve(Pipe(parent_socket(), Decoder(messages.Request)))
    os._exit(0)  # its own teardown waits for the master
