"""What a cluster on Ray must not show or leave behind. scripts/test-ray runs it."""

import contextlib
import json
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
from rich.console import Console
from support.commands import DISAGG, run, started, write_config
from support.hub import MODEL, Hub, files_of
from support.local import free_address, greedy
from support.oracle import assert_as_generate, prompt_of
from support.ray_nodes import ours
from support.waiting import eventually

from disagg import SecurityConfig
from disagg.config.loading import Loaded
from disagg.config.schema import Config
from disagg.engines.interface import api_key
from disagg.launch.cluster import Cluster

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
POOL = {"cache_size": "8MiB", "chunk_tokens": 40}
TOKEN = "t0ken-$HOME-5e5a3e"
KEY = "k3y-5e5a3e"
HF_TOKEN = "hf_5e5a3e"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Ask for it before `nodes`, which then know it too."""
    with Hub() as hub:
        hub.token = HF_TOKEN
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf/token").write_text(HF_TOKEN)
        yield hub


def state_of(nodes):
    """The GCS's tables and its key-value store, which are what Ray's state API reads."""
    ray = pytest.importorskip("ray")
    from ray.experimental import internal_kv

    with ray.init(nodes.address):
        gcs = ray._private.state.state._connect_and_get_accessor()
        tables = {
            "actors": gcs.get_actor_table(None, None),
            "tasks": gcs.get_task_events(),
            "jobs": gcs.get_job_table(),
            "workers": gcs.get_worker_table(),
            "placement groups": gcs.get_placement_group_table(),
        }
        for namespace in (None, "fun", "session", "cluster", "job", "dashboard"):
            keys = internal_kv._internal_kv_list(b"", namespace=namespace)
            tables[f"values in {namespace}"] = [internal_kv._internal_kv_get(key, namespace=namespace) for key in keys]
    return {name: b"".join(filter(None, rows)) for name, rows in tables.items()}


def places_that_show(secrets, nodes):
    session = Path(nodes.head_node.get_session_dir_path())
    places = state_of(nodes) | {str(path): path.read_bytes() for path in session.rglob("*") if path.is_file()}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            places[f"command line {process.pid}"] = " ".join(process.cmdline()).encode()
    return [place for place, content in places.items() if any(secret.encode() in content for secret in secrets)]


def test_no_call_through_ray_carries_a_secret(nodes, llama, monkeypatch):
    ray = pytest.importorskip("ray")
    calls = []
    call = ray.actor.ActorHandle._actor_method_call

    def record(handle, method, args=None, kwargs=None, **options):
        calls.append(repr((method, args, kwargs)))
        return call(handle, method, args=args, kwargs=kwargs, **options)

    monkeypatch.setattr(ray.actor.ActorHandle, "_actor_method_call", record)
    monkeypatch.setenv("DISAGG_TOKEN", TOKEN)
    any_port = {"address": "127.0.0.1:0"}
    sections = {"coordinator": any_port, "gateway": any_port | {"api_key": KEY}, "prefill": POOL, "decode": POOL}
    with Cluster(Loaded(config=Config(model={"name": str(llama)}, **sections)), Console(), nodes.address):
        assert sum(call.startswith("('run'") for call in calls) == 2
    assert [call for call in calls if TOKEN in call or KEY in call] == []


def test_no_secret_shows_in_ray_and_every_worker_loads_one_commit(hub, nodes, random_model, tmp_path, monkeypatch):
    first = random_model("llama")
    hub.push(files_of(first))
    sections = {"coordinator": {"address": free_address()}, "prefill": POOL, "decode": POOL}
    gateway = {"address": free_address(), "api_key": KEY}
    config = write_config(tmp_path, model={"name": MODEL}, gateway=gateway, **sections)
    monkeypatch.setenv("DISAGG_TOKEN", TOKEN)  # the nodes, which have started, do not have it
    secrets = [TOKEN, KEY, HF_TOKEN, api_key(SecurityConfig())]

    with started("up", config, "--ray", nodes.address) as launcher:
        assert launcher.stdout.readline().startswith("Serving")
        hub.push(files_of(random_model("llama", seed=1)))
        assert run("resize", config, "--decode", 2).returncode == 0
        status = json.loads(run("status", config, "--json").stdout)
        response = httpx.post(
            f"http://{gateway['address']}/v1/completions",
            json=greedy(prompt_of(21), 8),
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=240,
            trust_env=False,
        )
        assert {"actors", "tasks", "values in fun"} <= set(places_that_show(["WorkerActor"], nodes))  # the search works
        assert places_that_show(secrets, nodes) == []
    assert launcher.returncode == 0
    assert places_that_show(secrets, nodes) == []
    assert [worker["state"] for worker in status["workers"]] == ["ready"] * 3
    assert assert_as_generate(first, prompt_of(21), response)["fallback"] is None
    assert not any(hub.main in path for path in hub.requests)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_verify_leaves_no_stored_block_on_any_node(nodes, llama, tmp_path, ending):
    def folders():
        """By name, as another `verify` may be running on this machine."""
        return [folder for folder in (Path(tempfile.gettempdir(), name), other / name) if folder.exists()]

    other = tmp_path / "other-node"
    pools = {"prefill": POOL | {"workers": 3}, "decode": POOL}  # so one is on the other node
    config = write_config(tmp_path, model={"name": llama}, store={"backend": "embedded"}, **pools)
    with subprocess.Popen([*DISAGG, "verify", config, "--ray", nodes.address]) as verify:
        eventually(lambda: list(other.rglob("*.kv")), 240)
        (name,) = (folder.name for folder in other.glob("disagg-*-*"))
        assert len(folders()) == 2
        if ending:
            verify.send_signal(ending)
    if ending == signal.SIGKILL:
        eventually(lambda: not folders())
    assert (verify.returncode == 0) == (ending is None)
    assert not folders()
    eventually(lambda: not ours())
