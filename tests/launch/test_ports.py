"""A port is chosen before its server starts, and must still be there then."""

import contextlib
import errno
import socket

import pytest

from disagg.config.values import split_address
from disagg.errors import SettingError
from disagg.net.addresses import bind, reserve


def is_taken(address):
    """For a socket that will not share, which is how the kernel treats those that ask for any port."""
    with socket.socket() as other:
        try:
            other.bind(split_address(address))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_reserved_port_refuses_callers_and_is_kept_across_its_servers_restarts(host):
    with reserve(f"{host}:0", "key") as address:
        for _ in range(2):
            assert is_taken(address)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(split_address(address))
            with bind(address, "key"):
                assert is_taken(address)
    assert not is_taken(address)


def test_the_kernel_gives_reserved_ports_to_no_one_else():
    with contextlib.ExitStack() as held:
        ports = {split_address(held.enter_context(reserve("127.0.0.1:0", "key")))[1] for _ in range(100)}
        assert len(ports) == 100
        for _ in range(3000):
            with bind("127.0.0.1:0", "key") as listener:
                assert listener.getsockname()[1] not in ports


def test_a_port_that_is_served_cannot_be_reserved():
    with bind("127.0.0.1:0", "key") as busy, pytest.raises(SettingError, match=r"key: .*already in use"):
        reserve(f"127.0.0.1:{busy.getsockname()[1]}", "key").__enter__()
