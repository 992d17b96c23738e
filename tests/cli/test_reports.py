"""check, verify and bench."""

import json
import os
import textwrap

import pytest
from support.commands import ROOT, run, write_config

from disagg.cli.verify import prompt_lengths


def test_check_makes_the_shipped_random_model_and_prints_the_resolved_config(tmp_path):
    result = run(
        "check", ROOT / "configs" / "kimi-linear.yaml", "--json", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    config = json.loads(result.stdout)
    assert (config["transfer"]["message_size"], config["transfer"]["stall_timeout"]) == (2 * 2**20, 10.0)
    assert "RANDOM WEIGHTS" in next(tmp_path.rglob("kimi_linear/config.json")).read_text()


def test_verify_puts_the_cut_and_the_prompts_end_on_and_around_each_edge():
    assert prompt_lengths([16, 24], longest=25) == [1, 2, 15, 16, 17, 18, 23, 24, 25]


@pytest.fixture
def config(kimi, tmp_path):
    pools = {"prefill": {"chunk_tokens": 40}, "decode": {"block_size": 24}}
    return write_config(tmp_path, model={"name": kimi}, transfer={"path": "tcp"}, **pools)


def test_verify_passes_a_sound_cluster(config):
    result = run("verify", config, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (0, True)
    handoffs = [row for row in report["prompts"] if row["prompt_tokens"] > 1]
    assert {16, 17, 24, 25, 40, 41, 48, 49} <= {row["prompt_tokens"] for row in handoffs}
    assert {(row["transport"], row["bytes_equal"], row["tokens_equal"]) for row in handoffs} == {("tcp", True, True)}


def test_verify_exits_1_for_one_bit_that_no_token_would_show(config, tmp_path):
    """The bit is flipped in the decode worker's pool just after the commit."""
    sabotage = """
        import sys
        if "decode" in sys.orig_argv:
            import torch
            from disagg.engine.scheduler import Scheduler
            start = Scheduler.start
            def flip(self, request, received):
                if received == 16:
                    keys = self._cache.tensors["mla"]["keys"].view(torch.int32)
                    keys[0, request.table.blocks["mla"][0], 0, 0, 0] ^= 1
                start(self, request, received)
            Scheduler.start = flip
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sabotage))
    result = run("verify", config, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1
    (failed,) = (line.split() for line in result.stdout.splitlines() if line.rstrip().endswith("FAILED"))
    assert (failed[0], failed[4], failed[-2]) == ("17", "DIFFER", "equal")


def test_bench_moves_every_piece_exactly():
    result = run("bench", "--shape", "scattered", "--path", "shm", "--no-checksum", "--repeats", 1, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["pieces"], report["bytes"], report["exact"]) == (0, 16384, 2**29, True)
    assert (report["transport"], report["checksum"]) == ("shm", False)
    assert report["median_ms"] > 0
