"""ZMQ sockets, and how a shared secret guards them.

With CURVE a caller must know the server's public key before it is heard. That key is derived from the secret and never
sent, so it admits only those who have the secret, and the traffic is encrypted.
"""

import functools
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from disagg.errors import ConfigError
from disagg.net.open_files import raise_open_file_limit

MAX_BATCH_BYTES = 256 * 2**20
_MAX_REQUEST_BYTES = 4096  # of what a publisher is sent
_IPC = re.compile(r"ipc://[ -~]{1,100}")
_HTTP = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", re.ASCII)
_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoints:
    events: str
    replay: str | None = None
    recover: str | None = None  # the URL of a server that has /kv_recover
    secret: str | None = field(default=None, repr=False)

    def check(self) -> None:
        for endpoint in (self.events, self.replay):
            if endpoint is not None and not _is_zmq_endpoint(endpoint):
                raise ConfigError(f"invalid ZMQ endpoint `{endpoint}`: write it like tcp://10.0.0.5:5557")
        if self.recover is not None and not _HTTP.fullmatch(self.recover):
            raise ConfigError(f"invalid recover endpoint `{self.recover}`: write it like http://10.0.0.5:5757")


def http_key(secret: str | None) -> str | None:
    """For /kv_recover, which is not encrypted and so must not show the secret."""
    return secret and hashlib.sha256(b"http" + secret.encode()).hexdigest()


@functools.cache
def context() -> "zmq.Context[Any]":
    """It raises the limit on open files, as a subscription takes five and an indexer may have thousands of those."""
    raise_open_file_limit()
    shared: zmq.Context[Any] = zmq.Context()
    shared.set(zmq.MAX_SOCKETS, shared.get(zmq.SOCKET_LIMIT))
    return shared


def make(kind: int, endpoint: str, secret: str | None, *, serving: bool = False) -> Any:
    socket = context().socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in endpoint
    socket.maxmsgsize = _MAX_REQUEST_BYTES if serving else MAX_BATCH_BYTES
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 30  # seconds, as is the next
    socket.tcp_keepalive_intvl = 10
    if not secret:
        return socket
    server_private_key = z85.encode(hashlib.sha256(b"zmq" + secret.encode()).digest())
    if serving:
        socket.curve_server = True
        socket.curve_secretkey = server_private_key
    else:
        socket.curve_serverkey = zmq.curve_public(server_private_key)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    return socket


def _is_zmq_endpoint(endpoint: str) -> bool:
    tcp = _TCP.fullmatch(endpoint)
    if tcp:
        return 0 < int(tcp[2]) < 65536
    return _IPC.fullmatch(endpoint) is not None
