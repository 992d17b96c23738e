"""A real Ray cluster of two nodes on this machine, each with its own loopback address. scripts/test-ray runs it."""

import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.commands import run, up, write_config
from support.local import free_address, greedy
from support.oracle import assert_as_generate, prompt_of
from support.ray_nodes import ours
from support.waiting import eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
POOL = {"cache_size": "8MiB", "chunk_tokens": 40}


def test_verify_passes_and_a_lack_of_resources_is_named(nodes, kimi, tmp_path):
    def config(**decode):
        return write_config(tmp_path, model={"name": kimi}, prefill=POOL | {"workers": 2}, decode=POOL | decode)

    for decode, says in (
        ({"workers": 3}, "lacks CPU for 1 of"),
        ({"devices": "cuda"}, "lacks GPU for 1 of 1 new decode"),
    ):
        result = run("up", config(**decode), "--ray", nodes.address)
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr
    result = run("verify", config(workers=2), "--ray", nodes.address, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len({(row["prefill_worker"], row["decode_worker"]) for row in json.loads(result.stdout)["prompts"][1:]}) == 4
    eventually(lambda: not ours())


def test_answers_stay_right_through_resizes_and_the_loss_of_a_node(nodes, kimi, tmp_path, monkeypatch):
    sections = {"coordinator": {"address": free_address()}, "prefill": POOL, "decode": POOL}
    config, stop = write_config(tmp_path, model={"name": kimi}, **sections), threading.Event()
    monkeypatch.setenv("DISAGG_TOKEN", "sesame")  # the nodes, which have started, do not have it

    def hosts():
        workers = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
        return {worker["id"]: worker["address"].partition(":")[0] for worker in workers if worker["state"] == "ready"}

    def be_a_client(seed):
        reports, prompt = [], prompt_of(50, seed)
        for salt in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            body = greedy(prompt, 24) | {"cache_salt": str(salt)}
            response = httpx.post(f"{url}/v1/completions", json=body, timeout=240, trust_env=False)
            reports.append(assert_as_generate(kimi, prompt, response, 24))
        return reports

    with up(config, "--ray", nodes.address) as (launcher, url):
        clients = [ThreadPoolExecutor(1).submit(be_a_client, seed) for seed in range(4)]
        try:
            assert run("resize", config, "--prefill", 2, "--decode", 2).returncode == 0
            assert sorted(hosts().values()) == ["127.0.0.1"] * 2 + ["127.0.0.2"] * 2
            refused = run("resize", config, "--decode", 3)
            assert (refused.returncode, "lacks CPU" in refused.stderr) == (2, True)

            nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
            eventually(lambda: list(hosts().values()) == ["127.0.0.1"] * 2)
            nodes.add_node(num_cpus=2, node_ip_address="127.0.0.3")
            eventually(lambda: list(hosts().values()).count("127.0.0.3") == 2, 240)

            result = run("resize", config, "--prefill", 1, "--decode", 1, "--json")
            assert json.loads(result.stdout) == {"prefill": 1, "decode": 1}
            assert sorted(hosts()) == ["decode-0", "prefill-0"]
        finally:
            stop.set()
        reports = [report for client in clients for report in client.result()]
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait() == 0
    assert len({report[f"{role}_worker"] for report in reports for role in ("prefill", "decode")} - {None}) == 4
    print(
        f"{len(reports)} answers;",
        {key: sum(bool(r[key]) for r in reports) for key in ("retries", "resumes", "fallback")},
    )
    assert not ours()
