"""Typed messages between a process and its child, over a stream socket: MessagePack, each message after its length."""

import asyncio
import select
import socket
import struct
import threading
from typing import Generic, Self, TypeVar

from msgspec.msgpack import Decoder, Encoder

Incoming = TypeVar("Incoming")
MAX_MESSAGE_BYTES = 2**34  # far above any use; a stream that is out of step must not claim all memory
_LENGTH = struct.Struct("!Q")


class Pipe(Generic[Incoming]):
    """One end, which owns `connection`. Any thread may send, and one may receive.

    Both raise EOFError once the other end has gone. A message that is not an `Incoming` raises msgspec.DecodeError.
    """

    def __init__(
        self,
        connection: socket.socket,
        decoder: Decoder[Incoming],
        encoder: Encoder | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._connection = connection
        self._decoder = decoder
        self._encoder = encoder or Encoder()
        self._max_message_bytes = max_message_bytes
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """If the socket has a timeout, this raises TimeoutError when the other end does not read for that long."""
        with self._sending:
            try:
                self._connection.sendall(_frame(self._encoder, message))
            except TimeoutError:
                raise
            except OSError as error:
                raise EOFError(error.strerror) from None

    def poll(self, timeout: float | None = 0.0) -> bool:
        """Whether a message, or the end, has begun to arrive within `timeout` seconds."""
        watch = select.poll()
        watch.register(self._connection, select.POLLIN)
        return bool(watch.poll(None if timeout is None else timeout * 1e3))

    def receive(self, timeout: float | None = None) -> Incoming:
        """Raises TimeoutError if no message begins to arrive within `timeout` seconds."""
        if timeout is not None and not self.poll(timeout):
            raise TimeoutError(f"no message came within {timeout:g} s")
        size = _message_size(self._read(_LENGTH.size), self._max_message_bytes)
        return self._decoder.decode(self._read(size))

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            try:
                count = self._connection.recv_into(unfilled)
            except TimeoutError:
                raise
            except OSError as error:
                raise EOFError(error.strerror) from None
            if not count:
                raise EOFError
            unfilled = unfilled[count:]
        return data


class AsyncPipe(Generic[Incoming]):
    """As `Pipe`, on an event loop. Its other end may be either kind."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, decoder: Decoder[Incoming]) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = decoder
        self._encoder = Encoder()

    @classmethod
    async def open(cls, connection: socket.socket, decoder: Decoder[Incoming]) -> Self:
        reader, writer = await asyncio.open_connection(sock=connection)
        return cls(reader, writer, decoder)

    def send(self, message: object) -> None:
        """It only queues the message. `receive` is what notices that the other end has gone."""
        if not self._writer.is_closing():
            self._writer.write(_frame(self._encoder, message))

    async def receive(self) -> Incoming:
        try:
            size = _message_size(await self._reader.readexactly(_LENGTH.size), MAX_MESSAGE_BYTES)
            return self._decoder.decode(await self._reader.readexactly(size))
        except ConnectionError as error:
            raise EOFError(error.strerror) from None

    def close(self) -> None:
        self._writer.transport.abort()


def _frame(encoder: Encoder, message: object) -> bytearray:
    frame = bytearray(_LENGTH.size)
    encoder.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _message_size(header: bytes | bytearray, limit: int) -> int:
    size: int = _LENGTH.unpack(header)[0]
    if size > limit:
        raise EOFError(f"a message of {size} bytes is over the limit of {limit}")
    return size
