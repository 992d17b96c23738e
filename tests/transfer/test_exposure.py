"""Where an agent listens. Anything beyond loopback is in a network namespace whose one cable leads back into it."""

import os
import socket

import psutil
import pytest
from support.isolated import enter_namespaces, in_a_process
from support.pools import Worker, layout

from disagg import Agent, ConfigError, SecurityConfig, Ticket, TransferConfig
from disagg.net import rpc

REFUSAL = r"would be open to other machines.*security\.allow_unauthenticated: true"
GUARDS = [SecurityConfig(token="sesame"), SecurityConfig(allow_unauthenticated=True)]


def enter_network(folder):
    resolver = folder / "host.conf"
    resolver.write_text("multi on\n")
    os.environ["RESOLV_HOST_CONF"] = str(resolver)
    hosts = folder / "hosts"
    hosts.write_text("127.0.0.1 inner\n10.77.0.1 outer\n127.0.0.2 both\n10.77.0.2 both\n")
    enter_namespaces(
        "ip link add near type veth peer name far",
        "ip address add 10.77.0.1/24 dev near",
        "ip address add 10.77.0.2/24 dev near",
        "ip address add 177.0.0.1/32 dev near",
        "ip link set near up",
        "ip link set far up",
        f"mount --bind {hosts} /etc/hosts",
    )
    os.environ.pop("DISAGG_TOKEN", None)


def hosts_listened_on(settings=None, **options):
    """By gRPC and by UCX, once two such agents have moved a handoff."""
    source = Worker(layout())
    destination = Worker(layout())
    tables = source.tables(16)
    source.write(tables, range(16))
    config = TransferConfig(**settings or {})
    with (
        Agent(source.pools[0], config, **options) as sender,
        Agent(destination.pools[0], config, **options) as receiver,
    ):
        sender.send(Ticket("h", 16), source.slice(tables, 16))
        receiver.receive(Ticket("h", 16), destination.slice(tables, 16), sender.address).wait(60)
        assert destination.holds_only(tables, range(16))
        listeners = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
        return {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners}


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "[::]", "[::ffff:0.0.0.0]", "10.77.0.1", "[fd77::1]", "[fe80::1]"])
def test_an_unguarded_address_is_refused_before_anything_is_bound(host, monkeypatch):
    monkeypatch.delenv("DISAGG_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it was about to listen"))
    with pytest.raises(ConfigError, match=f"address: .*{REFUSAL}"):
        Agent(Worker(layout()).pools[0], address=f"{host}:0")
    with pytest.raises(ConfigError, match=f"key: .*{REFUSAL}"):
        rpc.Network(SecurityConfig(), 10).listen(None, f"{host}:0", "key")


def try_addresses(folder):
    enter_network(folder)
    for host in ("outer", "both"):
        with pytest.raises(ConfigError, match=REFUSAL):
            hosts_listened_on(address=f"{host}:0")
    assert hosts_listened_on(address="inner:0") == {"127.0.0.1"}
    assert hosts_listened_on(address="[::1]:0") == {"::1", "127.0.0.1"}
    assert hosts_listened_on(address="0177.0.0.1:0", advertise="127.0.0.1") == {"127.0.0.1"}
    for security in GUARDS:
        assert "10.77.0.1" in hosts_listened_on(address="outer:0", security=security)


def test_a_name_counts_as_all_its_addresses_and_a_guard_lets_an_agent_out(tmp_path):
    in_a_process(try_addresses, tmp_path)


def try_ucx_settings(folder):
    enter_network(folder)
    assert hosts_listened_on({"path": "shm", "ucx": {"TLS": "all"}}) == {"127.0.0.1"}
    for backend in ("native", "ucxx"):
        with pytest.raises(ConfigError, match=f"nic: UCX's ports on near {REFUSAL}"):
            hosts_listened_on({"backend": backend}, nic="near")
    with pytest.raises(ConfigError, match="Leave out NET_DEVICES"):
        hosts_listened_on({"ucx": {"NET_DEVICES": "all"}})
    for security in GUARDS:
        assert hosts_listened_on(nic="near", security=security) == {"127.0.0.1", "10.77.0.1"}

    os.environ["UCX_TLS"] = "all"
    assert hosts_listened_on({"path": "shm"}) == {"127.0.0.1"}
    with pytest.raises(ConfigError, match="Leave tcp out of UCX_TLS"):
        hosts_listened_on({"path": "rdma"})
    os.environ["UCX_NET_DEVICES"] = "all"
    with pytest.raises(ConfigError, match="Unset UCX_NET_DEVICES"):
        hosts_listened_on()


def test_ucx_keeps_to_loopback_with_an_unguarded_agent_or_is_refused(tmp_path):
    in_a_process(try_ucx_settings, tmp_path)
