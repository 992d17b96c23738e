"""Every gRPC server and channel is made here, so that all have the same TLS, token, limits and patience."""

import functools
import hmac
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from disagg.config.schema import Config, SecurityConfig, TlsConfig
from disagg.config.values import host_of, join_address
from disagg.errors import SettingError
from disagg.net.addresses import bind, check_exposure, is_loopback, numeric, reachable
from disagg.v1.coordinator_pb2 import Peer

MAX_MESSAGE_BYTES = 256 * 2**20
_REFUSAL = grpc.StatusCode.UNAUTHENTICATED, "the call does not carry this cluster's security.token"


class Network:
    """A peer that does not answer a ping within about `patience` seconds is given up, with all its calls."""

    def __init__(self, security: SecurityConfig, patience: float) -> None:
        self._security = security
        self._token = security.secret and f"Bearer {security.secret}"
        self._credentials = security.tls and _credentials(security.tls)
        self._name = [("grpc.ssl_target_name_override", tls.name)] if (tls := security.tls) and tls.name else []
        milliseconds = max(400, min(int(patience * 1e3), 2**30))
        self._options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.enable_channelz", 0),  # it costs every call, and nothing reads it
            ("grpc.so_reuseport", 0),  # or a second server would share a busy port in silence
            ("grpc.enable_http_proxy", 0),  # a proxy in the environment is for the model hub, not for the cluster
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.min_reconnect_backoff_ms", milliseconds),  # despite its name, how long connecting may take
            ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's backoff
            ("grpc.keepalive_time_ms", milliseconds // 4),
            ("grpc.keepalive_timeout_ms", milliseconds),
            ("grpc.http2.ping_timeout_ms", milliseconds),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),
        ]

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.security, config.transfer.stall_timeout)

    def channel(self, address: str) -> grpc.Channel:
        return cast(grpc.Channel, self._channel(grpc, address))

    def async_channel(self, address: str) -> grpc.aio.Channel:
        return cast(grpc.aio.Channel, self._channel(grpc.aio, address))

    def server(self, threads: ThreadPoolExecutor) -> grpc.Server:
        return grpc.server(threads, options=self._options, interceptors=[_Guard(self._token)] if self._token else [])

    def async_server(self) -> grpc.aio.Server:
        return grpc.aio.server(options=self._options, interceptors=[_AsyncGuard(self._token)] if self._token else [])

    @property
    def may_leave_loopback(self) -> bool:
        """Whether the security settings let this process listen where other machines can reach it."""
        return self._security.authenticates or self._security.allow_unauthenticated

    def check_address(self, address: str, key: str) -> None:
        """Raise a SettingError about `key` unless a server may listen on `address`, and can."""
        check_exposure(address, key, self._security)
        bind(address, key).close()  # gRPC itself does not say why it failed

    def listen(
        self, server: grpc.Server | grpc.aio.Server, address: str, key: str, advertise: str | None = None
    ) -> str:
        """Bind a server, and return the address at which others can reach it."""
        self.check_address(address, key)
        target = address
        if is_loopback(address):
            target = numeric(address, key)  # gRPC's own resolver may disagree: it reads 0177.0.0.1 as 177.0.0.1
        try:
            credentials = self._credentials
            port = server.add_secure_port(target, credentials[0]) if credentials else server.add_insecure_port(target)
        except RuntimeError:
            raise SettingError(key, f"cannot listen on {address}. Choose another address or port.") from None
        return reachable(join_address(host_of(address), port), advertise)

    def _channel(self, api: Any, address: str) -> object:
        options = self._options
        target = f"dns:///{address}"  # or a host called `unix` would name a socket file
        if self._credentials:
            channel = api.secure_channel(target, self._credentials[1], options + self._name)
        else:
            channel = api.insecure_channel(target, options)
        return _Bearer(channel, self._token) if self._token else channel


class Channels:
    """Asynchronous channels to workers. One that is let go closes when its calls end."""

    LIMIT = 4096  # past which the least recently used is let go

    def __init__(self, network: Network) -> None:
        self._network = network
        self._channels: dict[str, tuple[tuple[str, str], grpc.aio.Channel]] = {}

    def to(self, peer: Peer) -> grpc.aio.Channel:
        """A restarted worker gets a new channel, since the old one would be backing off."""
        run, known = (peer.address, peer.incarnation), self._channels.pop(peer.id, None)
        channel = known[1] if known and known[0] == run else self._network.async_channel(peer.address)
        self._channels[peer.id] = run, channel
        if len(self._channels) > self.LIMIT:
            del self._channels[next(iter(self._channels))]
        return channel

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1][1].close()


def describe(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


async def start(server: grpc.aio.Server, *services: str) -> None:
    """Start `server` with the standard health service, which answers for the whole of it and for `services`."""
    servicer = health.aio.HealthServicer()
    for name in ("", *services):
        await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    await server.start()


def _credentials(tls: TlsConfig) -> tuple[grpc.ServerCredentials, grpc.ChannelCredentials]:
    given = {"certificate": tls.certificate, "key": tls.key, "authority": tls.authority or tls.certificate}
    paths, contents = {name: Path(path).expanduser() for name, path in given.items()}, []
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # gRPC would only fail to bind, or to connect
    for name, path in paths.items():
        try:
            contents.append(path.read_bytes())
            if name == "key":
                trial.load_cert_chain(paths["certificate"], path, password="")
            else:
                trial.load_verify_locations(path)
        except ssl.SSLError:
            wanted = "the certificate's unencrypted key" if name == "key" else "a certificate"
            raise SettingError(f"security.tls.{name}", f"{path} is not {wanted} in PEM format.") from None
        except OSError as error:
            raise SettingError(f"security.tls.{name}", f"cannot read {path}: {error.strerror}.") from None
    certificate, key, authority = contents
    return (
        grpc.ssl_server_credentials([(key, certificate)], authority if tls.mutual else None, tls.mutual),
        grpc.ssl_channel_credentials(authority, key, certificate),
    )


class _Bearer:
    """A channel whose calls carry the token. gRPC's own call credentials work only over TLS."""

    def __init__(self, channel: Any, token: str) -> None:
        self._channel, self._metadata, self.close = channel, (("authorization", token),), channel.close

    def __getattr__(self, kind: str) -> Callable[..., object]:
        method = getattr(self._channel, kind)  # unary_unary and its like, which is all that a stub asks for
        return lambda *args, **options: functools.partial(method(*args, **options), metadata=self._metadata)


def _admits(token: str, call: Any) -> bool:
    shown = str(dict(call.invocation_metadata or ()).get("authorization", ""))
    return call.method.startswith("/grpc.health.v1.") or hmac.compare_digest(shown.encode(), token.encode())


class _Guard(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    def intercept_service(self, continuation: Any, call: Any) -> Any:
        refuse: Any = grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(*_REFUSAL))
        return continuation(call) if _admits(self._token, call) else refuse


class _AsyncGuard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Any, call: Any) -> Any:
        async def refuse(_: object, context: Any) -> None:
            await context.abort(*_REFUSAL)

        return await continuation(call) if _admits(self._token, call) else grpc.stream_stream_rpc_method_handler(refuse)
