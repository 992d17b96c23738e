"""Real Mooncake on networks of its own. test_mooncake.py runs each scenario in a new network namespace.

python mooncake_scenarios.py SCENARIO FOLDER [ARGUMENT]
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.commands import write_config
from support.stores import await_mooncake, load, mooncake, save
from support.waiting import eventually

from disagg.config.schema import StoreConfig
from disagg.config.values import join_address
from disagg.net.children import stop_with_parent
from disagg.store.backend import MissError
from disagg.store.client import StoreClient
from disagg.store.mooncake import MooncakeBackend, find_master

CLONE_NEWNET = 0x40000000
PORT = 50051
PAYLOADS = {f"key{number}": bytes([number]) * 50_000 for number in range(8)}


def shell(commands):
    subprocess.run(["sh", "-ec", commands], check=True)


def store_on(folder, host):
    config = write_config(folder, store={"size": "64MiB"}, security={"allow_unauthenticated": True})
    return mooncake(config, join_address(host, PORT))


@contextlib.contextmanager
def client_of(host):
    config = StoreConfig(backend="mooncake", address=join_address(host, PORT), timeout=20)
    with contextlib.closing(StoreClient(config)) as client:
        yield client


def listening(folder, host):
    """A socket's address is fixed when it is bound, so one that is narrow now has never been wider."""
    shell("ip address add 10.0.0.1/24 dev lo; ip address add 10.0.0.2/24 dev lo")
    with store_on(folder, host) as store, client_of(host) as client:
        eventually(lambda: client.is_up)
        save(client, PAYLOADS)
        assert load(client, PAYLOADS) == PAYLOADS
        holder = next(child for child in store.children() if child.name() != "mooncake_master")
        listeners = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        assert len(listeners) == 8, "two each for the master, the holder, and the client's loads and saves"
        for listener in listeners:
            address = listener.laddr.ip.removeprefix("::ffff:")
            if listener.pid == holder.pid or listener.laddr.port == PORT:
                assert address == host, listener
            else:
                assert address in ("127.0.0.1", "::1"), listener
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("10.0.0.1", listener.laddr.port))


def cut_off(folder):
    """A second machine, whose firewall at times lets only the master's port through."""
    os.environ["MC_TCP_ENABLE_CONNECTION_POOL"] = "0"  # an open connection would go silent, which is `slow`
    firewall = f"ip rule $1 priority 1 dport {PORT} lookup main; ip rule $1 priority 2 to 10.0.0.1 prohibit"
    shell("ip link add name near type veth peer name far; ip address add 10.0.0.1/24 dev near; ip link set near up")
    with store_on(folder, "10.0.0.1") as store, client_of("10.0.0.1") as near:
        eventually(lambda: near.is_up)
        save(near, PAYLOADS)
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0  # this thread, and what it starts from now on
        shell(f"nsenter --target {store.pid} --net ip link set far netns {os.getpid()}")
        shell("ip link set lo up; ip address add 10.0.0.2/24 dev far; ip link set far up")

        with client_of("10.0.0.1") as far:
            eventually(lambda: far.is_up)
            assert load(far, PAYLOADS) == PAYLOADS
            shell(f"set add; {firewall}")
            with pytest.raises(MissError) as miss:
                load(far, PAYLOADS)
            far.flush(60)
            assert near.exists(list(PAYLOADS)) == [True] * len(PAYLOADS)
            assert str(miss.value) == "down"
            assert not far.is_up

            with client_of("10.0.0.1") as started_late:
                assert not started_late.is_up
                assert "its master answers" in str(started_late._loads.fault)
                assert not far.is_up
                assert load(near, PAYLOADS) == PAYLOADS
                shell(f"set delete; {firewall}")
                eventually(lambda: far.is_up and started_late.is_up)
                assert load(far, PAYLOADS) == load(started_late, PAYLOADS) == PAYLOADS


def lease_expired(_):
    address = join_address("127.0.0.1", PORT)
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={PORT}", "--metrics_host=127.0.0.1", "--metrics_port=0"]
    with contextlib.ExitStack() as stack:
        command = [find_master(), *flags, "--default_kv_lease_ttl=0"]
        master = stack.enter_context(subprocess.Popen(command, preexec_fn=stop_with_parent()))
        stack.callback(master.kill)
        eventually(lambda: any(each.laddr.port == PORT for each in psutil.net_connections()))
        holder = stack.enter_context(contextlib.closing(MooncakeBackend(address, "tcp", 20, memory=2**26)))
        holder.exists(["so that it connects"])
        await_mooncake(address)
        client = stack.enter_context(client_of("127.0.0.1"))
        eventually(lambda: client.is_up)
        save(client, PAYLOADS)
        with pytest.raises(MissError) as miss:
            load(client, PAYLOADS)
        client.flush(60)
        assert holder.exists(list(PAYLOADS)) == [True] * len(PAYLOADS)
        assert str(miss.value) == "down"


if __name__ == "__main__":
    shell("ip link set lo up")
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
