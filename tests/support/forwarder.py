"""A TCP forwarder on loopback, which can be frozen as a machine can."""

import contextlib
import socket
import threading

from disagg.config.values import split_address


class Forwarder:
    def __init__(self, target):
        self._target, self._listener, self._sockets = split_address(target), socket.create_server(("127.0.0.1", 0)), []
        self.address, self.flowing, self.forwarded = (
            f"127.0.0.1:{self._listener.getsockname()[1]}",
            threading.Event(),
            0,
        )
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.flowing.set()
        for connection in (self._listener, *self._sockets):
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets += (ends := (self._listener.accept()[0], socket.create_connection(self._target)))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                target.sendall(data)
                self.forwarded += len(data)
            target.shutdown(socket.SHUT_WR)
