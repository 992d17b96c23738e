"""Takes a worker's config, which holds the cluster's token, to its node without passing it through Ray.

Ray keeps a call's arguments in its object store and its task records, and sends them in the clear. So the node opens a
ZMQ socket with a new CURVE key pair, and only its address and public key go through Ray. The launcher then sends the
config encrypted to that key. A caller that does not know the public key is refused.
"""

from dataclasses import dataclass

import zmq

from disagg.config.values import host_of, join_address


@dataclass(frozen=True)
class Recipient:
    address: str
    public_key: bytes


class ConfigReceiver:
    def __init__(self, host: str) -> None:
        public_key, private_key = zmq.curve_keypair()
        self._socket = _new_socket(zmq.PULL, host)
        self._socket.curve_server = True
        self._socket.curve_secretkey = private_key
        self._socket.bind(f"tcp://{join_address(host, 0)}")
        address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
        self.recipient = Recipient(address, public_key)

    def receive(self, seconds: float) -> bytes | None:
        if not self._socket.poll(int(seconds * 1000)):
            return None
        return self._socket.recv()

    def close(self) -> None:
        self._socket.close()


class ConfigSender:
    """It never waits, and goes on trying until it is closed."""

    def __init__(self, recipient: Recipient, config: bytes) -> None:
        public_key, private_key = zmq.curve_keypair()
        self._socket = _new_socket(zmq.PUSH, host_of(recipient.address))
        self._socket.curve_serverkey = recipient.public_key
        self._socket.curve_publickey = public_key
        self._socket.curve_secretkey = private_key
        self._socket.connect(f"tcp://{recipient.address}")
        self._socket.send(config, zmq.DONTWAIT)

    def close(self) -> None:
        self._socket.close()


def _new_socket(kind: int, host: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in host
    return socket
