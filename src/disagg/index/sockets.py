"""ZMQ sockets, and how a shared secret guards them.

With CURVE a caller must know the server's public key before it is heard. That key is derived from the secret and never
sent, so it admits only those who have the secret, and the traffic is encrypted.
"""

import functools
import hashlib
import re
import resource
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from disagg.errors import ConfigError

MAX_BATCH_BYTES = 256 * 2**20
_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoints:
    events: str
    replay: str | None = None
    recover: str | None = None  # the URL of a server that has /kv_recover
    secret: str | None = field(default=None, repr=False)

    def check(self) -> None:
        for endpoint in filter(lambda endpoint: endpoint is not None, (self.events, self.replay)):
            tcp = _TCP.fullmatch(str(endpoint))
            if not (0 < int(tcp[2]) < 65536 if tcp else re.fullmatch(r"ipc://[ -~]{1,100}", str(endpoint))):
                raise ConfigError(f"invalid ZMQ endpoint `{endpoint}`: write it like tcp://10.0.0.5:5557")
        if self.recover is not None and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", self.recover, re.ASCII):
            raise ConfigError(f"invalid recover endpoint `{self.recover}`: write it like http://10.0.0.5:5757")


def http_key(secret: str | None) -> str | None:
    """For /kv_recover, which is not encrypted and so must not show the secret."""
    return secret and hashlib.sha256(b"http" + secret.encode()).hexdigest()


@functools.cache
def context() -> "zmq.Context[Any]":
    """A subscription takes five descriptors, and a fleet has thousands."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    shared: zmq.Context[Any] = zmq.Context()
    shared.set(zmq.MAX_SOCKETS, shared.get(zmq.SOCKET_LIMIT))
    return shared


def make(kind: int, endpoint: str, secret: str | None, *, serving: bool = False) -> Any:
    socket = context().socket(kind)
    socket.linger, socket.ipv6, socket.maxmsgsize = 0, "[" in endpoint, 4096 if serving else MAX_BATCH_BYTES
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 30, 10
    private = secret and z85.encode(hashlib.sha256(b"zmq" + secret.encode()).digest())
    if private and serving:
        socket.curve_server, socket.curve_secretkey = True, private
    elif private:
        socket.curve_serverkey = zmq.curve_public(private)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    return socket
