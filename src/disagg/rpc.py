"""What every gRPC server and client here has in common."""

import ipaddress
import socket
from typing import Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from disagg.config.values import join_address, split_address, split_advertised
from disagg.errors import SettingError

MAX_MESSAGE_BYTES = 256 * 2**20

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would share a busy port in silence
    ("grpc.enable_http_proxy", 0),  # a proxy in the environment is for the model hub, not for the cluster
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Server(Protocol):
    def add_insecure_port(self, address: str) -> int: ...


def bind(address: str, key: str) -> socket.socket:
    """A socket listening on `address`, or a SettingError about `key` that says why there can be none."""
    try:
        host, port = split_address(address)
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except ValueError as error:
        raise SettingError(key, str(error)) from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SettingError(key, f"cannot listen on {address}: {reason}. Choose another address or port.") from None


def listen(server: Server, address: str, key: str, advertise: str | None = None) -> str:
    """Bind a gRPC server, and return the address at which others can reach it."""
    bind(address, key).close()  # gRPC itself does not say why it failed
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise SettingError(key, f"cannot listen on {address}. Choose another address or port.") from None
    return reachable(join_address(split_address(address)[0], port), advertise)


def reachable(bound: str, advertise: str | None) -> str:
    host, port = split_address(bound)
    if advertise:
        host, forwarded = split_advertised(advertise)
        port = forwarded or port
    return join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)


def is_loopback(address: str) -> bool:
    found = socket.getaddrinfo(split_address(address)[0], None, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def describe(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


class Channels:
    """Asynchronous channels by address. Past `LIMIT` the least recently used is let go, to close when its calls end."""

    LIMIT = 4096

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}

    def to(self, address: str) -> grpc.aio.Channel:
        channel = self._channels.pop(address, None) or grpc.aio.insecure_channel(address, OPTIONS)
        self._channels[address] = channel
        if len(self._channels) > self.LIMIT:
            del self._channels[next(iter(self._channels))]
        return channel

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()


async def start(server: grpc.aio.Server, *services: str) -> None:
    """Start `server` with the standard health service, which answers for the whole of it and for `services`."""
    servicer = health.aio.HealthServicer()
    for name in ("", *services):
        await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    await server.start()
