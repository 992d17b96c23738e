"""Binding ports, and saying how others reach them."""

import ipaddress
import socket

from disagg.config.schema import SecurityConfig
from disagg.config.values import host_of, join_address, split_address, split_advertised
from disagg.errors import SettingError

_WILDCARDS = ("0.0.0.0", "::")


def bind(address: str, key: str) -> socket.socket:
    """A socket listening on `address`, or a SettingError about `key` that says why there can be none."""
    try:
        host, port = split_address(address)
        family = min(entry[0] for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if it has
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except ValueError as error:
        raise SettingError(key, str(error)) from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SettingError(key, f"cannot listen on {address}: {reason}. Choose another address or port.") from None


def reachable(bound: str, advertise: str | None) -> str:
    host, port = split_address(bound)
    if advertise:
        host, forwarded = split_advertised(advertise)
        port = forwarded or port
    return join_address(socket.gethostname() if host in _WILDCARDS else host, port)


def is_wildcard(address: str) -> bool:
    return host_of(address) in _WILDCARDS


def is_loopback(address: str) -> bool:
    """False for a name that this machine cannot look up."""
    try:
        found = socket.getaddrinfo(host_of(address), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def check_exposure(address: str, key: str, security: SecurityConfig, guard: tuple[str, object] | None = None) -> None:
    """Refuse a port that other machines could use freely. `guard` is the setting that protects it, and its value."""
    remedy, is_guarded = guard or ("security.token or mutual TLS", security.authenticates)
    if not (is_guarded or security.allow_unauthenticated or is_loopback(address)):
        problem = f"{address} would be open to other machines, with no authentication."
        raise SettingError(key, f"{problem} Set {remedy}, or else security.allow_unauthenticated: true.")
