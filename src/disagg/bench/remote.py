"""The connection between `disagg tune --listen` on a prefill machine and `disagg tune --peer` on a decode machine."""

import contextlib
import hmac
import secrets
import socket
from collections.abc import Callable

from disagg.bench.messages import AgentOptions
from disagg.bench.process import BenchProcess, pipe_to_driver
from disagg.config.schema import Config, Role
from disagg.config.values import host_of, join_address, split_address
from disagg.errors import ConfigError, PeerLostError
from disagg.net.addresses import bind, check_exposure

_CHALLENGE_BYTES = 32
_PROOF_BYTES = 32
_WELCOME = b"+"


def serve_source(config: Config, address: str, on_listening: Callable[[str], None]) -> None:
    """Be the source for one search. `on_listening` is given the address that the other machine must dial."""
    with bind(address, "--listen") as listener:
        check_exposure(address, "--listen", config.security, ("security.token", config.security.secret))
        host, port = listener.getsockname()[:2]
        on_listening(join_address(host, port))
        connection = _accept(config, listener)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    agent = agent_options(config, "prefill", connection)
    BenchProcess(pipe_to_driver(connection), config.transfer, agent, is_source=True).serve()


def dial_source(config: Config, peer: str) -> socket.socket:
    try:
        connection = socket.create_connection(split_address(peer), config.transfer.stall_timeout)
        connection.settimeout(None)  # it may still be starting
        challenge = connection.recv(_CHALLENGE_BYTES, socket.MSG_WAITALL)
        connection.sendall(_proof(config, challenge))
        is_welcome = connection.recv(1) == _WELCOME
    except ValueError as error:
        raise ConfigError(f"--peer: {error}") from None
    except OSError as error:
        raise PeerLostError(f"nothing answers at {peer} ({error}). Run `disagg tune --listen` there first.") from None
    if not is_welcome:
        raise ConfigError(f"--peer: {peer} has another security.token.")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def agent_options(config: Config, role: Role, connection: socket.socket) -> AgentOptions:
    """As that pool's first rank would have them, on the interface that reaches the other machine."""
    pool = config.pool(role)
    _, nic = pool.placement(0)
    return AgentOptions(
        address=join_address(connection.getsockname()[0], 0),
        advertise=pool.advertise and host_of(pool.advertise),
        nic=nic,
        security=config.security.model_dump(),
    )


def _accept(config: Config, listener: socket.socket) -> socket.socket:
    """The first caller that has the token."""
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError):
            connection.settimeout(config.transfer.stall_timeout)
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            connection.sendall(challenge)
            with connection.makefile("rb") as reader:  # the caller sends no more until it is welcome
                proof = reader.read(_PROOF_BYTES)
            if hmac.compare_digest(proof, _proof(config, challenge)):
                connection.sendall(_WELCOME)
                connection.settimeout(None)
                return connection
        connection.close()


def _proof(config: Config, challenge: bytes) -> bytes:
    """That the caller has the token, which itself must not cross an unencrypted connection."""
    derived = config.security.derive(f"tune {challenge.hex()}")
    return bytes.fromhex(derived) if derived else bytes(_PROOF_BYTES)
