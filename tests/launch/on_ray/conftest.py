import socket

import psutil
import pytest


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    """A real Ray cluster of two nodes on this machine, each with its own loopback address."""
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        pytest.skip("Ray calls outside addresses, so it runs only where there is nothing but loopback")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as sink:
        for name, value in {
            "HOME": tmp_path,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.getsockname()[1]}",
            "RES_OPTIONS": "attempts:0",
        }.items():
            monkeypatch.setenv(name, str(value))
        cluster = pytest.importorskip("ray.cluster_utils").Cluster()
        try:
            cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", include_dashboard=False)
            with monkeypatch.context() as other_machine:
                (tmp_path / "other-node").mkdir()
                other_machine.setenv("TMPDIR", str(tmp_path / "other-node"))
                cluster.add_node(num_cpus=2, node_ip_address="127.0.0.2")
            yield cluster
        finally:
            cluster.shutdown()
