"""A cluster whose model gets a new commit on the hub while it runs."""

import os
import signal

import httpx
import pytest
from support.commands import run, up, write_config
from support.hub import MODEL, Hub, files_of
from support.local import free_address, greedy
from support.oracle import assert_as_generate, prompt_of
from support.waiting import eventually


@pytest.mark.soak
def test_restarted_and_added_workers_load_the_commit_that_the_cluster_began_with(random_model, tmp_path, monkeypatch):
    first = random_model("llama")
    config = write_config(tmp_path, model={"name": MODEL}, coordinator={"address": free_address()})

    def pids():
        workers = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
        return {worker["pid"] for worker in workers if worker["state"] == "ready"}

    with Hub() as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        hub.push(files_of(first))
        with up(config) as (_, url):
            hub.push(files_of(random_model("llama", seed=1)))
            assert run("check", config).returncode == 0
            hub.requests.clear()
            before = pids()
            for pid in before:
                os.kill(pid, signal.SIGKILL)
            eventually(lambda: len(pids() - before) == 2, 90)
            assert run("resize", config, "--decode", 2).returncode == 0
            response = httpx.post(f"{url}/v1/completions", json=greedy(prompt_of(21), 8), timeout=240, trust_env=False)
    assert assert_as_generate(first, prompt_of(21), response)["fallback"] is None
    assert hub.requests == []
