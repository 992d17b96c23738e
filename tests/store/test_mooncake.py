"""Where Mooncake listens, and what its failures may remove."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.stores import require_mooncake, require_namespace

from disagg.store.mooncake_client import MooncakeClient

HERE = Path(__file__).parent


def run_scenario(*arguments, needs="ip link set lo up", through=()):
    require_mooncake()
    command = [*require_namespace("net", needs), *through, sys.executable, HERE / "mooncake_scenarios.py", *arguments]
    modules = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": modules}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "10.0.0.2", pytest.param("::1", marks=pytest.mark.soak)])
def test_only_the_configured_address_and_loopback_are_listened_on(tmp_path, host):
    run_scenario("listening", tmp_path, host)


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_no_socket_is_bound_to_a_wildcard_even_for_a_moment(tmp_path):
    record = tmp_path / "calls"
    run_scenario("listening", tmp_path, "127.0.0.1", through=["strace", "-f", "-e", "trace=bind", "-o", record])
    bound = re.findall(r'sa_family=AF_INET.*?"(.*?)"', record.read_text())
    assert len(bound) >= 8
    assert set(bound) <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_the_library_that_narrows_ports_is_built_wherever_the_data_loop_is():
    """Or the other tests of Mooncake would be skipped."""
    assert bool(find_spec("disagg.store._bind")) == bool(find_spec("disagg.transport._native"))


def test_a_client_does_not_start_without_the_library_that_narrows_its_ports(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)  # so that it could not, either
    with pytest.raises(OSError, match="would listen on every interface"):
        MooncakeClient("127.0.0.1", "127.0.0.1:1", "tcp", 0)


def test_a_worker_that_reaches_only_the_master_is_down_and_removes_nothing(tmp_path):
    run_scenario("cut_off", tmp_path, needs="ip link add type veth && ip rule add dport 1 prohibit")


def test_a_read_that_outlasts_its_lease_removes_nothing(tmp_path):
    assert "code -707" in run_scenario("lease_expired", tmp_path)
