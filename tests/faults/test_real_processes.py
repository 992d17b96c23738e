"""Whole clusters of real processes, harmed from outside."""

import contextlib
import json
import os
import shutil
import threading

import httpx
import pytest
from support.commands import run, started, write_config
from support.local import greedy
from support.namespaces import HOSTS, Cable
from support.oracle import assert_as_generate, prompt_of
from support.waiting import eventually

pytestmark = pytest.mark.soak


@pytest.mark.timeout(3600)
def test_chaos(kimi, tmp_path):
    pool = {"cache_size": "8MiB", "chunk_tokens": 40}
    config = write_config(tmp_path, model={"name": kimi}, prefill=pool, decode=pool)
    result = run("verify", config, "--chaos", "--requests", 5000, "--faults", 100, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(json.loads(result.stdout)["events"][name] for name in ("retries", "resumes", "handoffs"))


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="network namespaces need root and iproute2")
def test_two_machines_survive_packet_loss_and_partitions_in_mid_transfer(llama, tmp_path):
    front, back = HOSTS.values()
    config = write_config(
        tmp_path,
        model={"name": llama},
        coordinator={"address": f"{front}:50051"},
        gateway={"address": "127.0.0.1:8000"},
        prefill={"address": f"{back}:0", "cache_size": "16MiB"},
        decode={"address": f"{front}:0", "cache_size": "16MiB"},
        transfer={"path": "tcp", "message_size": "32KiB", "stall_timeout": "6s"},
        security={"token": "sesame"},
        debug={"audit": True},
    )
    with Cable() as cable, contextlib.ExitStack() as stack:
        for command in ("coordinator", "gateway", "decode", "prefill"):
            stack.enter_context(
                started(command, config, prefix=cable.prefix("back" if command == "prefill" else "front"))
            )
        http = stack.enter_context(httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False))

        def is_well():
            with contextlib.suppress(httpx.TransportError, KeyError):
                status = cable.within("front", lambda: http.get("/status")).json()
                workers = [(w["state"], w["blocks_in_use"], w["transports"]) for w in status["workers"]]
                return workers == [("ready", 0, ["tcp"])] * 2 and not status["unreachable"]

        def ask(seed):
            prompt, before = prompt_of(1500, seed), cable.dropped
            response = cable.within("front", lambda: http.post("/v1/completions", json=greedy(prompt, 8)))
            return assert_as_generate(llama, prompt, response) | {"dropped": cable.dropped - before}

        eventually(is_well, 120)
        half = ask(0)["kv_bytes"] // 2

        cable.loss = 0.03
        for report in map(ask, (1, 2, 3)):
            assert (report["transport"], report["fallback"], report["dropped"] > 0) == ("tcp", None, True)

        cable.loss, cable.cut_after = 0, half
        mending = threading.Thread(target=lambda: eventually(lambda: cable.cut_after < 0) and mend.start())
        mend = threading.Timer(1, setattr, (cable, "cut_after", float("inf")))
        mending.start()
        report = ask(4)
        assert (report["transport"], report["fallback"], report["dropped"] > 0) == ("tcp", None, True)

        cable.cut_after = half
        report = ask(5)
        assert (report["transport"], report["recomputed_tokens"]) == (None, 1500)
        assert "lost" in report["fallback"]
        assert ask(6)["fallback"]

        cable.cut_after = float("inf")
        eventually(is_well)
        assert ask(7)["transport"] == "tcp"
        eventually(is_well)
