"""Binding ports, and saying how others reach them."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from disagg.config.schema import SecurityConfig
from disagg.config.values import host_of, join_address, split_address, split_advertised
from disagg.errors import SettingError

_WILDCARDS = ("0.0.0.0", "::")


def bind(address: str, key: str) -> socket.socket:
    """A socket listening on `address`, or a SettingError about `key` that says why there can be none."""
    with _explained(address, key):
        host, port = split_address(address)
        return socket.create_server((host, port), family=_family(host, port), dualstack_ipv6=host == "::")


@contextlib.contextmanager
def reserve(address: str, key: str) -> Iterator[str]:
    """Keep a port for a server that starts later, or starts again. This gives `address` with port 0 filled in.

    A port that is merely found free may next be given to any listener on port 0, or to any outgoing connection. Linux
    gives neither a port that is bound. This socket never listens, so a server with SO_REUSEADDR can bind beside it.
    """
    with contextlib.ExitStack() as stack:
        with _explained(address, key):
            host, port = split_address(address)
            holder = stack.enter_context(socket.socket(_family(host, port)))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if host == "::":
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            holder.bind((host, port))
        yield join_address(host, holder.getsockname()[1])


def numeric(address: str, key: str) -> str:
    """`address` with its host as the IP address that `bind` would take."""
    with _explained(address, key):
        host, port = split_address(address)
        found = socket.getaddrinfo(host, port, _family(host, port), socket.SOCK_STREAM)
    return join_address(_ip_addresses(found)[0], port)


def _family(host: str, port: int) -> socket.AddressFamily:
    """A name that has both kinds of address gets IPv4."""
    return min(family for family, *_ in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))


def _ip_addresses(found: Sequence[tuple[Any, ...]]) -> list[str]:
    """From the result of `getaddrinfo`."""
    return [str(socket_address[0]) for *_, socket_address in found]


@contextlib.contextmanager
def _explained(address: str, key: str) -> Iterator[None]:
    """Turn a bad address, or a failure to bind it, into a SettingError about `key`."""
    try:
        yield
    except ValueError as error:
        raise SettingError(key, str(error)) from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SettingError(key, f"cannot listen on {address}: {reason}. Choose another address or port.") from None


def reachable(bound: str, advertise: str | None) -> str:
    """The address that other machines use for a server that is bound to `bound`."""
    host, port = split_address(bound)
    if advertise:
        host, forwarded = split_advertised(advertise)
        port = forwarded or port
    if host in _WILDCARDS:
        host = socket.gethostname()
    return join_address(host, port)


def is_wildcard(address: str) -> bool:
    return host_of(address) in _WILDCARDS


def is_loopback(address: str) -> bool:
    """False for a name that this machine cannot look up."""
    try:
        found = socket.getaddrinfo(host_of(address), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(ip).is_loopback for ip in _ip_addresses(found))


def check_exposure(address: str, key: str, security: SecurityConfig, guard: tuple[str, object] | None = None) -> None:
    """Refuse a port that other machines could use freely. `guard` is the setting that protects it, and its value."""
    with _explained(address, key):
        split_address(address)
    remedy, is_guarded = guard or ("security.token or mutual TLS", security.authenticates)
    if not (is_guarded or security.allow_unauthenticated or is_loopback(address)):
        problem = f"{address} would be open to other machines, with no authentication."
        raise SettingError(key, f"{problem} Set {remedy}, or else security.allow_unauthenticated: true.")
